"""Wraps launches in TIR, so that TVM compiles, plans and launches them like any kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from relax_fuse.bridge.attributes import KIND_ATTRIBUTE, SCHEDULES_ATTRIBUTE
from relax_fuse.bridge.sizes import Names, to_tir
from relax_fuse.emit.launch import Launch, TensorMap
from relax_fuse.emit.source import cuda_function
from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ZERO
from relax_fuse.ir.value import FALSE, TRUE, IsNegative, Op, Value, less, op

_SWIZZLE_128B, _L2_PROMOTION_128B = 3, 2
#: TVM simplifies the right side of an `And` as if the left held, but evaluates it regardless. It
#: would drop the `max` that keeps a divisor from zero.
_CONNECTIVES = {
    "logical_and": tirx.bitwise_and,
    "logical_or": tirx.bitwise_or,
    "logical_not": tirx.Not,
}


def launch_statement(launches: Sequence[Launch], names: Names) -> Any:
    """Runs, in order, each launch whose condition holds and whose grid is not empty."""
    statements = []
    for launch in launches:
        condition = op("logical_and", launch.condition, less(ZERO, launch.blocks))
        if condition is not FALSE:
            maps = [
                tirx.Var(m.name, tvm.ir.PointerType(tirx.TensorMapType()))
                for m in launch.tensor_maps
            ]
            steps = [
                s
                for m, v in zip(launch.tensor_maps, maps, strict=True)
                for s in _encode(m, v, names)
            ]
            body = sequence([*steps, _on_threads(launch, _call(launch, maps, names), names)])
            statements.append(
                body if condition is TRUE else tirx.IfThenElse(_test(condition, names), body, None)
            )
    return sequence(statements)


def describe(kind: str, launches: Sequence[Launch]) -> dict[str, Any]:
    """The attributes by which a generated PrimFunc tells TVM and the report what it is."""
    schedules = list(dict.fromkeys(launch.schedule for launch in launches))
    attrs = {KIND_ATTRIBUTE: kind, SCHEDULES_ATTRIBUTE: schedules, "tirx.is_scheduled": True}
    if launches and all(launch.starts_early for launch in launches):
        attrs["tirx.kernel_launch_params"] = ["tirx.use_programtic_dependent_launch"]
    return attrs


def sequence(statements: Sequence[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)


def _pointer(buffer: Any) -> Any:
    """Where its first element is. A view that the runtime passes may start within its storage."""
    offset = buffer.elem_offset
    if isinstance(offset, tirx.IntImm) and offset.value == 0:
        return buffer.data
    size = dtypes.itemsize(str(buffer.dtype))
    return tirx.handle_add_byte_offset(buffer.data, offset.astype("int64") * size)


def _test(condition: Value, names: Names) -> Any:
    if isinstance(condition, IsNegative):
        return to_tir(condition.index, names) < 0
    assert isinstance(condition, Op)
    return _CONNECTIVES[condition.name](*(_test(arg, names) for arg in condition.args))


def _encode(tensor_map: TensorMap, var: Any, names: Names) -> list[Any]:
    itemsize, rank = tensor_map.tensor.itemsize, len(tensor_map.box)
    encode = tirx.call_packed(
        "runtime.cuTensorMapEncodeTiled",
        var,
        f"uint{8 * itemsize}",
        rank,
        _pointer(names[tensor_map.tensor]),
        *(to_tir(extent, names) for extent in tensor_map.extents),
        *(to_tir(stride * itemsize, names) for stride in tensor_map.strides),
        *(to_tir(side, names) for side in tensor_map.box),
        *[1] * rank,
        0,  # Not interleaved.
        _SWIZZLE_128B,
        _L2_PROMOTION_128B,
        0,  # Zeros past the edges.
    )
    return [tirx.Bind(var, tirx.tvm_stack_alloca("tensormap", 1)), tirx.Evaluate(encode)]


def _call(launch: Launch, maps: Sequence[Any], names: Names) -> Any:
    named, (name, source) = launch.parameters, cuda_function(launch)
    arguments = [_pointer(names[tensor]) for tensor in launch.arguments]
    arguments += [*(to_tir(symbol, names) for symbol in named.symbols), *map(tirx.address_of, maps)]
    return tirx.Evaluate(cuda_func_call(f"rf::{name}", *arguments, source_code=source))


def _on_threads(launch: Launch, body: Any, names: Names) -> Any:
    if launch.shared_bytes:
        body = tirx.AttrStmt(0, "tirx.dyn_smem_bytes", tirx.const(launch.shared_bytes), body)
    if launch.blocks_per_sm:
        bound = tirx.const(launch.blocks_per_sm)
        body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", bound, body)
    extents = {"threadIdx.x": tirx.const(launch.threads)}
    if launch.cluster > 1:
        extents["clusterCtaIdx.x"] = tirx.const(launch.cluster)
    extents["blockIdx.x"] = to_tir(launch.blocks, names).astype("int32")
    for tag, extent in extents.items():
        var = tirx.Var(tag.replace(".", "_"), "int32")
        thread = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(thread, "thread_extent", extent, body)
    return body
