"""TVM's KV caches, as the lists of tensors that they have been given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
from tvm import relax, tirx

from .bounds import Bounded
from .registry import RULES, Kind, Site
from .rotary import rotated
from .steps import Perform, Step, inner_step

#: By name, what a function of TVM's runtime gives for its arguments.
PACKED: dict[str, Callable[..., Any]] = {}


_PACKED_CALLS = ("relax.call_pure_packed", "relax.call_inplace_packed", "relax.call_dps_packed")


def packed_call(call: relax.Call) -> tuple[str, list[Any]] | None:
    """The name and the arguments of a packed function, however it is called."""
    callee, args = call.op, list(call.args)
    if (op := getattr(callee, "name", None)) in _PACKED_CALLS:
        callee, args = args[0], list(args[1].fields) if op.endswith("dps_packed") else args[1:]
    return (str(callee.global_symbol), args) if isinstance(callee, relax.ExternFunc) else None


def _packed(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: PACKED.setdefault(f"vm.builtin.{name}", function)


def _op(perform: Perform, op: str, operands: Any, like: Bounded, shape: Any, **attrs: Any) -> Any:
    rule, site = RULES[op], Site(SimpleNamespace(**attrs), like.dtype)
    step = Step(
        op, "", "", site.attrs, rule.kind, operands, None, lambda xs: rule.compute(site, *xs)
    )
    return perform(step, tuple(shape))


def _joined(perform: Perform, parts: list[Bounded], axis: int) -> Bounded:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return _op(perform, "concat", (tuple(parts),), parts[0], shape, axis=axis)


def _moved(perform: Perform, op: str, x: Bounded, move: Callable[[Any], Any]) -> Bounded:
    """A view of `x`, which costs nothing to try."""
    return inner_step(perform, op, Kind.MOVE, lambda x: x.map(move), (x,), move(x.value).shape)


@dataclass
class Cache:
    """`nn.KVCache`: rows that are appended, and read all at once."""

    rows: list[Bounded]


@_packed("attention_kv_cache_create")
def _create(perform: Perform, first: Bounded, _: Any, filled: int) -> Cache:
    count = first.shape[0] if filled < 0 else filled
    return Cache([_moved(perform, "strided_slice", first, lambda v: v[:count])])


@_packed("attention_kv_cache_append")
def _append(_: Perform, cache: Cache, rows: Bounded) -> Cache:
    cache.rows = [*(each for each in cache.rows if each.shape[0]), rows]
    return cache


@_packed("attention_kv_cache_view")
def _view(perform: Perform, cache: Cache, shape: tuple[int, ...] | None = None) -> Bounded:
    held = _joined(perform, cache.rows, 0)
    if shape not in (None, held.shape):
        raise ValueError(f"the cache holds {held.shape}, but is viewed as {shape}")
    return held


@dataclass
class PagedCache:
    """A `PagedKVCache`. `history` has, for each sequence and layer, its keys and its values."""

    heads: int
    kv_heads: int
    split_rotary: tirx.PrimFunc | None
    lengths: dict[int, int] = field(default_factory=dict)
    history: dict[tuple[int, int], tuple[list[Bounded], list[Bounded]]] = field(
        default_factory=dict
    )
    #: The sequences of the forward pass that has begun, and how many tokens each gains.
    batch: dict[int, int] = field(default_factory=dict)


@_packed("paged_attention_kv_cache_create")
def _create_paged(_: Perform, config: Any, layers: Any, *rest: Any) -> PagedCache:
    heads, kv_heads, _, _, kinds, _, rope_mode = rest[:7]
    if any(kinds) or config[4]:
        raise ValueError("the reference knows neither sliding windows nor latent attention")
    if isinstance(rest[9], Bounded):
        raise ValueError("the reference does not know the factors of longrope")
    return PagedCache(heads, kv_heads, rest[-4] if rope_mode else None)


@_packed("kv_state_add_sequence")
def _add_sequence(_: Perform, cache: PagedCache, sequence: int) -> tuple[()]:
    cache.lengths[sequence] = 0
    return ()


@_packed("kv_state_begin_forward")
def _begin_forward(_: Perform, cache: PagedCache, sequences: Any, gains: Any) -> tuple[()]:
    if missing := set(sequences) - set(cache.lengths):
        raise ValueError(f"the cache has no sequence {min(missing)}")
    cache.batch = dict(zip(sequences, gains, strict=True))
    return ()


@_packed("kv_state_end_forward")
def _end_forward(_: Perform, cache: PagedCache) -> tuple[()]:
    for sequence, gain in cache.batch.items():
        cache.lengths[sequence] += gain
    cache.batch = {}
    return ()


@_packed("attention_kv_cache_attention_with_fused_qkv")
def _attend(perform: Perform, cache: PagedCache, layer: int, scale: float, qkv: Bounded) -> Bounded:
    """`qkv` is (token, head, feature): each sequence's tokens in turn, and q's heads, k's, v's."""
    if sum(cache.batch.values()) != qkv.shape[0] or not cache.batch:
        raise ValueError(f"{qkv.shape[0]} tokens are given to a forward pass of {cache.batch}")
    results, start = [], 0
    ends = np.cumsum([0, cache.heads, cache.kv_heads, cache.kv_heads])
    for sequence, gain in cache.batch.items():
        places = [np.s_[None, start : start + gain, a:b] for a, b in pairwise(ends)]
        q, k, v = (_moved(perform, "strided_slice", qkv, itemgetter(at)) for at in places)
        if cache.split_rotary is not None:
            layout = cache.split_rotary, cache.heads, cache.kv_heads
            q, k = (rotated(perform, x, cache.lengths[sequence], *layout) for x in (q, k))
        keys, values = cache.history.setdefault((sequence, layer), ([], []))
        keys.append(k)
        values.append(v)
        operands = q, _joined(perform, keys, 1), _joined(perform, values, 1)
        attrs = {"scale": tirx.FloatImm("float64", scale), "causal_mask": "BottomRight"}
        results.append(
            _op(perform, "nn.attention", operands, q, q.shape, window_size=None, **attrs)
        )
        start += gain
    joined = _joined(perform, results, 1)
    return _op(perform, "reshape", (joined, joined.shape[1:]), joined, joined.shape[1:])
