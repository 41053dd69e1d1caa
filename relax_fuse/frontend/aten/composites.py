"""How ops without a converter are spelt in those that have one.

Most are left to PyTorch's decompositions. Ours stand in for those that differ from its kernels.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table, get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from .attention import MATH, OVERLOADS, in_place_of_math
from .spellings import SPELLINGS
from .spellings.fixed_point import in_fixed_point

aten = torch.ops.aten

#: An export keeps these whole, though PyTorch has decompositions of them.
_DECOMPOSED = (
    *(aten.elu.default, aten.linalg_vector_norm.default, aten.dist.default, aten.ldexp.Tensor),
    *(aten.addmv.default, aten._addmm_activation.default, aten.bucketize.Scalar),
    *(aten.tril_indices.default, aten.triu_indices.default),
    *(aten.as_strided_copy.default, aten.narrow_copy.default, aten.permute_copy.default),
    *(aten.unbind_copy.int, aten.view_copy.default, aten.view_copy.dtype),
    *(aten._native_batch_norm_legit_functional.default, aten._batch_norm_no_update.default),
    *(aten._batch_norm_with_update_functional.default, aten.batch_norm_backward.default),
)
#: PyTorch would write one row by a select over the whole tensor, and draw other numbers than eager.
#: Within one op of halves, a sigmoid may take its quick form.
_WHOLE = (aten.select_scatter.default, aten.bernoulli.default, aten.silu.default)


def decompositions() -> dict[Any, Any]:
    """Core ATen, but for attention, which PyTorch would make float32 products, and `_WHOLE`."""
    table = torch.export.default_decompositions()
    for overload in list(table.keys()):
        if overload.__name__ in OVERLOADS or overload in _WHOLE:
            del table[overload]
    table.update({**get_decompositions(_DECOMPOSED), **_COMPOSITES, **SPELLINGS})
    table.update(dict.fromkeys((aten.max_unpool2d.default, aten.max_unpool3d.default), _max_unpool))
    table[aten._assert_async.default] = _assert_async
    return table


@contextlib.contextmanager
def own_composites() -> Iterator[None]:
    """For AOTAutograd, whose dispatcher expands a composite op before any table is asked."""
    saved = {overload: dict(overload.py_kernels) for overload in _COMPOSITES}
    try:
        for overload, function in _COMPOSITES.items():
            keys = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)
            overload.py_kernels.update(dict.fromkeys(keys, function))
            overload._dispatch_cache.clear()
        yield
    finally:
        for overload, kernels in saved.items():
            overload.py_kernels.clear()
            overload.py_kernels.update(kernels)
            overload._dispatch_cache.clear()


def _assert_async(truth: Any) -> None:
    """PyTorch takes an assertion with no message for dead code."""
    aten._assert_async.msg(truth, "an assertion of the model failed")


def _one_hot(ids: Any, num_classes: int = -1) -> Any:
    """Looks each class up, so that one out of range is an error and not a row of zeros."""
    count = ids.max().item() + 1 if num_classes == -1 else num_classes
    classes = torch.arange(count, device=ids.device)
    # A negative class must not wrap.
    found = classes[torch.where(ids < 0, ids - count, ids).unsqueeze(-1)]
    return (found == classes).long()


def _max_unpool(x: Any, places: Any, size: Sequence[int], *_: Any) -> Any:
    """Each plane is scattered alone, so that a place beyond it does not land in the next."""
    axis = x.ndim - len(size)
    planes = x.new_zeros(*x.shape[:axis], *size).flatten(axis)
    return planes.scatter(axis, places.flatten(axis), x.flatten(axis)).unflatten(axis, size)


def _scales_in_use(kind: str, x: Any, size: Sequence[Any], scales: Any) -> list[float | None]:
    """Some of PyTorch's kernels ignore a scale that keeps the length of an axis, or doubles it.

    Which of them do depends on the device, and for `nearest` on the CPU's choice of kernel.
    """
    if not scales or all(scale == int(scale) for scale in scales):
        return scales or [None] * len(size)
    pairs = list(zip(x.shape[2:], size, strict=True))
    ignored = [False] * len(size)
    if x.is_cuda and "nearest" not in kind:
        ignored = [all(new == old for old, new in pairs)] * len(size)
    elif kind == "linear" or (x.is_cuda and len(size) == 2):
        ignored = [new == old for old, new in pairs]
    elif kind == "nearest" and not x.is_cuda and len(size) > 1:
        has_many_channels = x.movedim(1, -1).is_contiguous() and x.shape[1] > 3
        if has_many_channels or (len(size) == 2 and sum(size) <= 128):
            ignored = [new in (old, 2 * old) for old, new in pairs]
    return [None if skip else scale for skip, scale in zip(ignored, scales, strict=True)]


def _nearest(kind: str, x: Any, output_size: Any, scale_factors: Any) -> Any:
    size = upsample_compute_output_size(x.shape, output_size, scale_factors)
    result, scales = x, _scales_in_use(kind, x, size, scale_factors)
    for axis, (length, scale) in enumerate(zip(size, scales, strict=True), start=2):
        steps = torch.arange(length, dtype=torch.float32, device=x.device)
        steps = steps + 0.5 if kind == "nearest-exact" else steps
        places = steps * (1 / scale if scale else x.shape[axis] / length)
        result = result.index_select(axis, places.long().clamp(max=x.shape[axis] - 1))
    return result.contiguous(memory_format=suggest_memory_format(x))


def _linear(x: Any, output_size: Any, align_corners: bool, scale_factors: Any) -> Any:
    """PyTorch's decomposition subtracts neighbours, which makes NaN of an infinity."""
    size = upsample_compute_output_size(x.shape, output_size, scale_factors)
    if not x.is_floating_point():
        return in_fixed_point(x, "bilinear", size, align_corners, scale_factors)
    scales = _scales_in_use("linear", x, size, scale_factors)
    dtype = torch.promote_types(x.dtype, torch.float32)

    def blended(part: Any, axis: int) -> Any:
        if axis == x.ndim:
            return part.to(dtype)
        old, new, scale = x.shape[axis], size[axis - 2], scales[axis - 2]
        steps = torch.arange(new, dtype=dtype, device=x.device)
        if align_corners:
            places = steps * ((old - 1) / torch.sym_max(new - 1, 1))
        else:
            places = ((steps + 0.5) * (1 / scale if scale else old / new) - 0.5).clamp(min=0)
        before = places.long().clamp(max=old - 1)
        share = (places - before).clamp(max=1).view(new, *[1] * (x.ndim - 1 - axis))
        first, second = (
            blended(part.index_select(axis, at), axis + 1)
            for at in (before, (before + 1).clamp(max=old - 1))
        )
        return first * (1 - share) + second * share

    return blended(x, 2).to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _cubic(x: Any, output_size: Any, align_corners: bool, scale_factors: Any) -> Any:
    size = upsample_compute_output_size(x.shape, output_size, scale_factors)
    if not x.is_floating_point():
        return in_fixed_point(x, "bicubic", size, align_corners, scale_factors)
    scales = _scales_in_use("cubic", x, size, scale_factors)
    return decomposition_table[aten.upsample_bicubic2d.default](x, size, align_corners, *scales)


_COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.one_hot.default: _one_hot,
    MATH: in_place_of_math,
    **{
        getattr(aten, f"{prefix}{rank}d").vec: functools.partial(_nearest, kind)
        for kind, prefix in [
            ("nearest", "upsample_nearest"),
            ("nearest-exact", "_upsample_nearest_exact"),
        ]
        for rank in (1, 2, 3)
    },
    aten.upsample_linear1d.vec: _linear,
    aten.upsample_bilinear2d.vec: _linear,
    aten.upsample_trilinear3d.vec: _linear,
    aten.upsample_bicubic2d.vec: _cubic,
}
