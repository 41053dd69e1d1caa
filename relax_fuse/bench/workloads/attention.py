"""Attention, spelled in plain ops. Its peers are PyTorch's own kernels and `flex_attention`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from .workload import Input, Workload, bind, trace

_CAP, _DOCUMENTS = 30.0, 8


@dataclass(frozen=True)
class _Library:
    """What a variant is written with, so that one formula serves Relax and PyTorch."""

    number: Callable[[float], Any]
    #: An element of one of `_tables`, by its name.
    read: Callable[..., Any]
    both: Callable[[Any, Any], Any]
    equal: Callable[[Any, Any], Any]
    tanh: Callable[[Any], Any]
    as_float: Callable[[Any], Any]


@dataclass(frozen=True)
class _Variant:
    """`score(library, e, head, i, j)`, and `sees(library, i, j)`."""

    sees: Callable[..., Any] = lambda _, i, j: j <= i
    score: Callable[..., Any] | None = None


def _tables(heads: int, length: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    return {
        "ids": (generator.random(length) < _DOCUMENTS / length).cumsum(),
        "slopes": np.exp2(-8 * np.arange(1, heads + 1) / heads).astype("float32"),
        "biases": generator.standard_normal((heads, 2 * length), "float32"),
    }


def _variant(name: str, length: int) -> _Variant:
    return {
        "causal": _Variant(),
        "window": _Variant(lambda x, i, j: x.both(j <= i, i - j < x.number(length // 8))),
        "documents": _Variant(
            lambda x, i, j: x.both(j <= i, x.equal(x.read("ids", i), x.read("ids", j)))
        ),
        "softcap": _Variant(score=lambda x, e, *_: x.tanh(e / x.number(_CAP)) * x.number(_CAP)),
        "alibi": _Variant(score=lambda x, e, h, i, j: e + x.read("slopes", h) * x.as_float(j - i)),
        "relative_table": _Variant(
            score=lambda x, e, h, i, j: e + x.read("biases", h, i - j + x.number(length))
        ),
    }[name]


def standard(
    dtype: str,
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    keys: int,
    width: int,
    causal: bool = False,
) -> Workload:
    """What `scaled_dot_product_attention` computes."""
    inputs = _operands(dtype, (batch, heads, queries, width), (batch, kv_heads, keys, width))

    def in_relax(q: relax.Var, k: relax.Var, v: relax.Var) -> relax.Expr:
        _, i, j = _places(heads, queries, keys)
        scores = _scores(q, _repeated(k, heads), "float32")
        return _mixed(_hidden(scores, j <= i) if causal else scores, _repeated(v, heads))

    flops = 4 * batch * heads * queries * keys * width // (1 + causal)
    return Workload(
        trace(in_relax, inputs), inputs, functools.partial(_sdpa, is_causal=causal), flops=flops
    )


def variant(dtype: str, name: str, batch: int, heads: int, length: int, width: int) -> Workload:
    """A mask or a change of the scores. `flex_attention` is given its block mask ready made."""
    shape, rules = (batch, heads, length, width), _variant(name, length)
    inputs, tables = _operands(dtype, shape, shape), _tables(heads, length)

    @functools.cache
    def in_torch_on(device: Any) -> _Library:
        return _torch_library(tables, device)

    def in_relax(q: relax.Var, k: relax.Var, v: relax.Var) -> relax.Expr:
        head, i, j = _places(heads, length, length)
        library, scores = _relax_library(tables), _scores(q, k, dtype)
        scores = rules.score(library, scores, head, i, j) if rules.score else scores
        return _mixed(_hidden(scores, rules.sees(library, i, j)), v)

    def in_torch(q: Any, k: Any, v: Any) -> Any:
        import torch

        library, i = in_torch_on(q.device), torch.arange(length, device=q.device)[:, None]
        head = torch.arange(heads, device=q.device)[:, None, None]
        scores = (q @ k.mT).float() * width**-0.5
        scores = rules.score(library, scores, head, i, i.T) if rules.score else scores
        scores = scores.masked_fill(~rules.sees(library, i, i.T), -math.inf)
        return scores.softmax(-1).to(v.dtype) @ v

    def for_compiler(device: str) -> Callable[..., Any]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        library, change = in_torch_on(device), rules.score
        blocks = create_block_mask(
            lambda _, __, i, j: rules.sees(library, i, j), None, None, length, length, device
        )
        score = change and (lambda e, _, *at: change(library, e, *at))
        return lambda q, k, v: flex_attention(q, k, v, score, blocks)

    return Workload(trace(in_relax, inputs), inputs, in_torch, for_compiler=for_compiler)


def paged(
    dtype: str, batch: int, heads: int, kv_heads: int, page: int, pages: int, width: int
) -> Workload:
    """One query for each sequence. The yardstick takes the same bytes as contiguous heads."""
    keys = page * pages
    inputs = [
        *_operands(dtype, (batch, heads, 1, width), (batch * pages, page, kv_heads, width)),
        Input("table", (batch, pages), "int64", index_below=batch * pages),
        Input("lengths", (batch, 1, 1, 1), "int64", constant=keys),
    ]

    def in_relax(q: Any, k: Any, v: Any, table: Any, lengths: Any) -> relax.Expr:
        rows = (op.reshape(op.take(x, table, 0), (batch, keys, kv_heads, width)) for x in (k, v))
        k, v = (_repeated(bind(op.permute_dims(x, [0, 2, 1, 3])), heads) for x in rows)
        return _mixed(_hidden(_scores(q, k, "float32"), _places(heads, 1, keys)[2] < lengths), v)

    def in_torch(q: Any, k: Any, v: Any, table: Any, lengths: Any) -> Any:
        import torch

        k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (k, v))
        return _sdpa(q, k, v, attn_mask=torch.arange(keys, device=q.device) < lengths)

    def contiguous(q: Any, k: Any, v: Any, *_: Any) -> Any:
        return _sdpa(q, *(pool.view(batch, kv_heads, keys, width) for pool in (k, v)))

    return Workload(trace(in_relax, inputs), inputs, in_torch, library_gemm=contiguous)


def _operands(dtype: str, queries: tuple[int, ...], keys: tuple[int, ...]) -> list[Input]:
    k = Input("k", keys, dtype)
    return [Input("q", queries, dtype), k, replace(k, name="v")]


def _places(heads: int, queries: int, keys: int) -> list[relax.Var]:
    shapes = (heads, 1, 1), (queries, 1), (keys,)
    return [bind(op.reshape(op.arange(0, x[0], 1, "int64"), x)) for x in shapes]


def _repeated(x: relax.Var, heads: int) -> relax.Var:
    return bind(op.repeat(x, heads // int(x.ty.shape[1]), 1))


def _scores(q: relax.Var, k: relax.Var, dtype: str) -> relax.Expr:
    dots = op.astype(op.matmul(q, op.permute_dims(k, [0, 1, 3, 2]), out_dtype=dtype), "float32")
    return bind(dots * relax.const(int(q.ty.shape[3]) ** -0.5, "float32"))


def _hidden(scores: relax.Expr, is_seen: relax.Expr) -> relax.Expr:
    return op.where(is_seen, scores, relax.const(-math.inf, "float32"))


def _mixed(scores: relax.Expr, v: relax.Var) -> relax.Expr:
    return op.matmul(op.astype(op.nn.softmax(scores), v.ty.dtype), v)


def _sdpa(q: Any, k: Any, v: Any, **options: Any) -> Any:
    import torch

    is_grouped = q.shape[1] != k.shape[1]
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, enable_gqa=is_grouped, **options
    )


def _relax_library(tables: dict[str, np.ndarray]) -> _Library:
    constants = {name: relax.const(table, str(table.dtype)) for name, table in tables.items()}
    return _Library(
        lambda number: relax.const(number, "int64" if isinstance(number, int) else "float32"),
        lambda name, *at: op.index_tensor(constants[name], list(at)),
        op.logical_and,
        op.equal,
        op.tanh,
        lambda x: op.astype(x, "float32"),
    )


def _torch_library(tables: dict[str, np.ndarray], device: Any) -> _Library:
    import torch

    placed = {name: torch.tensor(table, device=device) for name, table in tables.items()}
    return _Library(
        lambda number: number,
        lambda name, *at: placed[name][at],
        torch.logical_and,
        torch.eq,
        torch.tanh,
        lambda x: x.float(),
    )
