"""Finds indices out of range among what the reference computes. It clamps them, and goes on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from .reference import Bounded, Step
from .reference.bounds import is_float

GATHERS = ("take", "gather_elements", "gather_nd", "index_tensor")
SCATTERS = ("scatter_elements", "scatter_nd", "index_put")
LOSSES = ("nn.nll_loss", "grad.nll_loss_backward")
INDEXING = (*GATHERS, *SCATTERS, *LOSSES, "grad.take_backward", "multinomial_from_uniform")


def indexed_axes(step: Step) -> Iterator[tuple[Any, Any]]:
    """Each index operand of an op among `INDEXING`, with the extents that its elements index."""
    data, indices, *_ = step.operands[step.op.startswith("grad.") :]
    if step.op in LOSSES:
        yield indices, data.shape[:2][-1]
    elif step.op == "multinomial_from_uniform":
        yield step.operands[2], data.shape[0]
    elif step.op in ("index_tensor", "index_put"):
        tensors = indices if isinstance(indices, tuple) else (indices,)
        yield from zip(tensors, data.shape, strict=False)
    elif step.op in ("gather_nd", "scatter_nd"):
        batch = int(step.attrs.batch_dims) if step.op == "gather_nd" else 0
        yield indices, data.shape[batch : batch + indices.shape[-1]]
    else:
        axis = step.attrs.axis
        yield indices, data.value.size if axis is None else data.shape[int(axis)]


def subscripts(
    func: tirx.PrimFunc, operands: tuple[Any, ...]
) -> Iterator[tuple[Any, int | None, dict[Any, Bounded]]]:
    """Each index of each access, its axis's extent if that is known, and the buffers' contents."""
    given = {p: x for p, x in zip(func.params, operands, strict=False) if isinstance(x, Bounded)}
    accesses: list[tuple[Any, Any]] = []
    tvm_ffi.structural_walk(
        func.body,
        [
            (tvm.ir.TensorLoad, lambda load: accesses.append((load.source, load.indices))),
            (tirx.BufferStore, lambda store: accesses.append((store.buffer, store.indices))),
        ],
    )
    for buffer, indices in accesses:
        extents = given[buffer].shape if buffer in given else buffer.ty.shape
        for index, extent in zip(indices, extents, strict=False):
            yield index, int(extent) if isinstance(extent, int | tirx.IntImm) else None, given


def stray_index(step: Step) -> str | None:
    """The first index of `step` that is out of range, in words."""
    for indices, least, extents in _ranges(step):
        values = indices.value if isinstance(indices, Bounded) else np.asarray(indices)
        is_outside = (values < least) | (values >= extents)
        if step.op in LOSSES:
            is_outside &= values != int(step.attrs.ignore_index)
        if is_outside.any():
            index, extent = (x[is_outside][0] for x in np.broadcast_arrays(values, extents))
            problem = f"index {index} is out of range for an axis of {extent}"
            return f"{step.variable} = {step.op}: {problem}"
    return None


def _ranges(step: Step) -> Iterator[tuple[Any, Any, Any]]:
    if step.prim_func is not None:
        for index, extent, given in subscripts(step.prim_func, step.operands):
            load = index.value if isinstance(index, tirx.Cast) else index
            is_read = isinstance(load, tvm.ir.TensorLoad) and load.source in given
            if is_read and extent is not None and not is_float(given[load.source].dtype):
                yield given[load.source], -extent, extent
    elif step.op == "moe.route":
        yield step.operands[0], -1, step.operands[1]
    elif step.op == "moe.grouped_matmul":
        yield step.operands[2], -np.inf, step.operands[1].shape[0]
    elif step.op in INDEXING and (step.op != "take" or step.attrs.mode == "fast"):
        for indices, extents in indexed_axes(step):
            yield indices, -np.asarray(extents), np.asarray(extents)
