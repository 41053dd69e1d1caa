"""Turns a scheduled kernel into a PrimFunc and the `call_tir` that runs it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx

from relax_fuse.bridge.attributes import (
    MOVED_AXES_ATTRIBUTE,
    OPS_ATTRIBUTE,
    OVERWRITES_ATTRIBUTE,
    SAVED_ATTRIBUTE,
    UNDECIDED_ATTRIBUTE,
)
from relax_fuse.bridge.sizes import Names, buffer_extent, passed_as, to_tir
from relax_fuse.emit.launch import Launch
from relax_fuse.ir.index import Index, Symbol
from relax_fuse.ir.node import Node, find
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import Tensor

from .launches import describe, launch_statement, sequence

_LONGEST_NAME = 60


@dataclass(frozen=True)
class Scheduled:
    """A kernel's launches, and what the report says of it.

    `nodes` hold every symbol that the launches need, besides those of their tensors' shapes.
    """

    kind: str
    ops: Sequence[SourceOp]
    launches: Sequence[Launch]
    nodes: Sequence[Node] = ()
    bytes_saved: int | str = 0
    undecided: Sequence[str] | None = None
    #: Sizes that the host checks are not negative, each with the error's message.
    margins: Sequence[tuple[Index, str]] = ()

    @property
    def scratch(self) -> list[Tensor]:
        return list(dict.fromkeys(x for launch in self.launches for x in launch.scratch))

    @property
    def name(self) -> str:
        names = dict.fromkeys(op.name.removeprefix("nn.").removeprefix("ccl.") for op in self.ops)
        name = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(["fused", *names]))
        return name[:_LONGEST_NAME].rstrip("_")


def tensor_type(tensor: Tensor) -> relax.TensorType:
    return relax.TensorType(list(map(to_tir, tensor.shape)), tensor.dtype)


def refusing(unless: Any, message: str) -> tirx.AssertStmt:
    # The constructor takes its condition first, whatever its signature says.
    return tirx.AssertStmt(unless, tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(message)])


def prim_func(kernel: Scheduled, params: Sequence[tirx.Var], names: Names) -> tirx.PrimFunc:
    """The function that makes `kernel`'s launches. It allocates any scratch not among `names`."""
    own = {
        tensor: tirx.decl_buffer([to_tir(tensor.size, names)], tensor.dtype, "scratch", layout=None)
        for tensor in kernel.scratch
        if tensor not in names
    }
    run = launch_statement(kernel.launches, {**names, **own})
    attrs = describe(kernel.kind, kernel.launches)
    if kernel.undecided is not None:
        attrs[UNDECIDED_ATTRIBUTE] = kernel.undecided
    checks = [refusing(to_tir(size, names) >= 0, message) for size, message in kernel.margins]
    body = sequence([*checks, *map(tirx.AllocBuffer, own.values()), run])
    return tirx.PrimFunc(params, body).with_attrs(attrs)


def call_kernel(
    builder: relax.BlockBuilder,
    kernel: Scheduled,
    inputs: Mapping[Tensor, relax.Expr],
    outputs: Sequence[Tensor],
) -> tuple[relax.Expr, list[Tensor]]:
    """The call and its results. Equal kernels, such as a model's layers have, share a PrimFunc."""
    # As results, scratch is planned with all other memory, and a CUDA graph can hold it.
    outputs = [*outputs, *kernel.scratch]
    tensors = [*inputs, *outputs]
    extents = [extent for tensor in tensors for extent in tensor.shape]
    launched = (x for run in kernel.launches for x in (run.blocks, *run.parameters.symbols))
    symbols = find(Symbol, [*extents, *kernel.nodes, *launched])
    # A variable belongs to one function, so the PrimFunc gets its own.
    own = {symbol: tirx.Var(f"n{at}", passed_as(symbol).ty) for at, symbol in enumerate(symbols)}
    scalars = [symbol for symbol in symbols if symbol not in extents]
    buffers = {
        tensor: tirx.decl_buffer(
            [buffer_extent(n, own) for n in tensor.shape], tensor.dtype, f"t{at}", layout=None
        )
        for at, tensor in enumerate(tensors)
    }
    places = [list(inputs).index(x.overwrites) if x.overwrites else -1 for x in outputs]
    buffers |= {x: buffers[x.overwrites] for x in outputs if x.overwrites}
    fresh = [tensor for tensor in outputs if not tensor.overwrites]
    params = [*map(buffers.get, inputs), *map(own.get, scalars), *map(buffers.get, fresh)]
    attrs: dict[str, object] = {
        OPS_ATTRIBUTE: [op.name for op in kernel.ops],
        SAVED_ATTRIBUTE: kernel.bytes_saved,
        "s_tir": True,
        "tirx.noalias": True,
    }
    if fresh != outputs:
        attrs[OVERWRITES_ATTRIBUTE] = [at for at in places if at >= 0]
    placed = enumerate(fresh, len(params) - len(fresh))
    if moved := [[at, x.rearranges[1]] for at, x in placed if x.rearranges]:
        attrs[MOVED_AXES_ATTRIBUTE] = moved
    func = prim_func(kernel, params, {**buffers, **own}).with_attrs(attrs)
    global_var = builder.add_func(func, kernel.name)
    arguments = [*inputs.values(), *map(passed_as, scalars)]
    if fresh == outputs:
        return relax.call_tir(global_var, arguments, list(map(tensor_type, outputs))), outputs
    types = [inputs[x.overwrites].ty if x.overwrites else tensor_type(x) for x in outputs]
    return relax.op.call_tir_inplace(global_var, relax.Tuple(arguments), places, types), outputs
