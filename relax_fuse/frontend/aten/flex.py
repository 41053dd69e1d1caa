"""`flex_attention`, spelled out ahead of tracing, with the user's functions mapped over the scores.

The two products are ops of our own, since ATen has none from halves to float32 on every device.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import _permute_strides, flex_attention
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE
from tvm import relax

from ..scores import Scores
from .op import AtenOp, converts, counting
from .strided import order_in_storage

torch.library.define("relax_fuse::scores", "(Tensor query, Tensor key) -> Tensor")
torch.library.define("relax_fuse::mix", "(Tensor scores, Tensor value) -> (Tensor, Tensor, Tensor)")
torch.library.define("relax_fuse::tiled", "(Tensor scores, Tensor table, int[] block) -> Tensor")


@torch.library.register_fake("relax_fuse::scores")
def _fake_scores(query: Tensor, key: Tensor) -> Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty((*query.shape[:-1], key.shape[-2]), dtype=dtype)


@torch.library.register_fake("relax_fuse::mix")
def _fake_mix(scores: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    torch._check(scores.shape[-1] == value.shape[-2])
    rows = scores.shape[:-1]
    return value.new_empty((*rows, value.shape[-1])), scores.new_empty(rows), scores.new_empty(rows)


@torch.library.register_fake("relax_fuse::tiled")
def _fake_tiled(scores: Tensor, table: Tensor, block: Sequence[int]) -> Tensor:
    return table.new_empty((*table.shape[:2], *scores.shape[2:]))


@converts("relax_fuse.scores.default")
def _scores(op: AtenOp, query: Any, key: Any) -> relax.Expr:
    return Scores.of(op.builder, query, key, 1).values


@converts("relax_fuse.tiled.default")
def _tiled(op: AtenOp, scores: Any, table: Any, block: Sequence[int]) -> relax.Expr:
    """Each score's entry in a table of blocks. It takes the scores so as never to be a constant."""
    for axis, side in enumerate(block, start=2):
        blocks = relax.op.floor_divide(counting(op.shape[axis]), op.cast(side, "int64"))
        table = relax.op.take(table, blocks, axis, "clip")
    return table


@converts("relax_fuse.mix.default")
def _mix(op: AtenOp, values: Any, value: Any) -> list[relax.Expr]:
    scores = Scores(op.builder, values)
    return [scores.mix(value), scores.log_sum_exp(when_blind=-math.inf), scores.peaks()]


class _SpelledOut(HigherOrderOperator):
    """An export lets no other kind of op take a graph as an argument."""

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:
        return _flex_attention(*args)


_SPELLED_OUT = _SpelledOut("relax_fuse_flex_attention")


@contextlib.contextmanager
def flex_spelled_out(module: GraphModule) -> Iterator[None]:
    """Within this, a trace of `module` meets plain ops where it has `flex_attention`."""
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    calls = [node for part in parts for node in part.graph.nodes if node.target is flex_attention]

    def point_at(target: Callable[..., Any]) -> None:
        for node in calls:
            node.target = target
        for part in {node.graph.owning_module for node in calls}:
            part.recompile()

    point_at(_SPELLED_OUT)
    try:
        yield
    finally:
        point_at(flex_attention)


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    options: Mapping[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    tensors = (x for x in (query, key, value, *score_captures) if isinstance(x, Tensor))
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        rest = block_mask, scale, options, score_captures, mask_captures
        return flex_attention(query, key, value, score_mod, *rest)  # type: ignore[no-any-return]

    torch._check(key.shape[0] == value.shape[0])
    if not statically_known_true(key.shape[0] == 1):
        torch._check(key.shape[0] == query.shape[0])
    scores = torch.ops.relax_fuse.scores(query, key) * scale
    places = [torch.arange(extent, device=query.device) for extent in scores.shape]
    with TransformGetItemToIndex():
        changed = _at_every_place(score_mod, score_captures, has_score=True)(scores, *places)
        is_visible = _at_every_place(block_mask[-1], mask_captures, has_score=False)(*places)
    is_visible = _within_blocks(is_visible, block_mask, scores)
    masked = torch.where(is_visible, changed.to(scores.dtype), -math.inf)
    result, *statistics = torch.ops.relax_fuse.mix(masked, value)
    # Its caller takes these to be in base 2, unless it asked for that backend.
    unit = 1 if options.get("BACKEND") == "FLASH" else math.log(2)
    return _laid_out_like(query, result), *((x / unit).float() for x in statistics)


def _laid_out_like(query: Tensor, result: Tensor) -> Tensor:
    """With the op's own strides. In some releases PyTorch's way to them traces as a scatter."""
    order = order_in_storage(_permute_strides(result, query.stride()))
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


class _OfAnyType(Interpreter):
    """An export notes the types that it traced a function with: a half score, and int32 places."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_note = target is torch.ops.aten._assert_tensor_metadata.default
        return None if is_note else super().call_function(target, args, kwargs)


def _at_every_place(
    function: GraphModule, captures: Sequence[Any], *, has_score: bool
) -> Callable[..., Tensor]:
    """Maps a function of one batch, head, query and key over a vector of each."""

    def at_one_place(*args: Tensor) -> Any:
        return _OfAnyType(function).run(*args, *captures)

    mapped: Callable[..., Tensor] = at_one_place
    for axis in reversed(range(4)):
        axes = [0] * has_score + [0 if at == axis else None for at in range(4)]
        mapped = torch.vmap(mapped, tuple(axes))
    return mapped


def _within_blocks(mask: Tensor, block_mask: Sequence[Any], scores: Tensor) -> Tensor:
    """As in PyTorch's kernels: `mask` holds in partial blocks, and all of a full one is seen."""
    counts, indices, full_counts, full_indices = block_mask[2:6]
    block_rows, block_columns = block_mask[-3:-1]
    if block_rows == block_columns == _LARGE_SPARSE_BLOCK_SIZE:
        return mask
    blocks = torch.arange((scores.shape[3] - 1) // block_columns + 1, device=mask.device)

    def is_listed(counts: Tensor, indices: Tensor) -> Tensor:
        is_entry = torch.arange(indices.shape[-1], device=mask.device) < counts[..., None]
        table = ((indices[..., None, :] == blocks[:, None]) & is_entry[..., None, :]).any(-1)
        table = table[(None,) * (4 - table.ndim)]
        for axis, extent in enumerate(scores.shape[:2]):
            if table.shape[axis] != 1 and table.shape[axis] != extent:
                at = torch.arange(extent, device=mask.device) % table.shape[axis]
                table = table.index_select(axis, at)
        return torch.ops.relax_fuse.tiled(scores, table, [block_rows, block_columns])  # type: ignore[no-any-return]

    mask = mask & is_listed(counts, indices)
    return mask if full_counts is None else mask | is_listed(full_counts, full_indices)
