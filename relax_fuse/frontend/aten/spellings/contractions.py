"""Products and distances, and the gradients of a convolution."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import torch

from .registry import aten, spells


@spells(aten.addbmm.default)
def _sum_of_products(bias: Any, left: Any, right: Any, **factors: Any) -> Any:
    return torch.addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@spells(aten._trilinear.default)
def _trilinear(first: Any, second: Any, third: Any, *axes: Any) -> Any:
    """Each operand has a list of the axes that it lacks. The fourth list is summed over."""
    letters = string.ascii_lowercase[: first.ndim + len(axes[0])]

    def without(absent: Sequence[int]) -> str:
        return "".join(x for x in letters if x not in {letters[axis] for axis in absent})

    *operands, result = map(without, axes[:4])
    if not set(result).issubset("".join(operands)):
        return NotImplemented
    return torch.einsum(f"{','.join(operands)}->{result}", first, second, third).contiguous()


@spells(aten._cdist_forward.default)
def _distances(rows: Any, others: Any, p: float, compute_mode: int | None) -> Any:
    if not rows.numel() or not others.numel():
        return (rows @ others.mT).contiguous()
    return torch.linalg.vector_norm(rows.unsqueeze(-2) - others.unsqueeze(-3), p, -1)


@spells(aten._pdist_forward.default)
def _distances_of_pairs(rows: Any, p: float = 2) -> Any:
    if not isinstance(count := rows.shape[0], int):
        return NotImplemented
    first, second = torch.triu_indices(count, count, 1, device=rows.device)
    if count < 2 or not rows.shape[-1]:
        return rows.new_zeros(first.shape)
    return torch.linalg.vector_norm(rows[first] - rows[second], p, -1)


@spells(aten.embedding_renorm.default)
def _renormalised(table: Any, ids: Any, max_norm: float, norm_type: float) -> Any:
    rows = aten.index.Tensor(table, [ids])
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True).double()
    scales = (max_norm / (norms + 1e-7)).where(norms > max_norm, 1)
    wide = torch.promote_types(table.dtype, torch.float32)
    return table.index_put([ids], (rows.to(wide) * scales.to(wide)).to(table.dtype))


@spells(aten.convolution_backward.default)
def _convolution_gradients(
    gradient: Any,
    x: Any,
    weight: Any,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """Each is a convolution too, which may be a little longer than is needed."""

    def cut_to(like: Any, result: Any) -> Any:
        return aten.copy.default(torch.empty_like(like), result[tuple(map(slice, like.shape))])

    of_x = of_weight = of_bias = None
    if wanted[0]:
        spare = [0 if transposed else step - 1 for step in stride]
        settings = stride, padding, dilation, not transposed, spare, groups
        of_x = cut_to(x, aten.convolution.default(gradient, weight, None, *settings))
    if wanted[1]:
        # The batch is what is summed over, so it takes the place of the channels.
        image, taps = (gradient, x) if transposed else (x, gradient)
        image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        settings = dilation, padding, stride, False, [0] * len(stride), groups
        sums = aten.convolution.default(image, taps.transpose(0, 1), None, *settings)
        of_weight = cut_to(weight, sums.transpose(0, 1))
    if wanted[2]:
        of_bias = gradient.sum([0, *range(2, gradient.ndim)])
    return of_x, of_weight, of_bias
