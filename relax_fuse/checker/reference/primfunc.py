"""Runs a PrimFunc as plain loops on the CPU, and estimates how far another compiler may stray."""

import functools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from .bounds import Array, Bounded, between, epsilon, is_float, ulp
from .functions import function_error

# Intrinsics whose meaning depends on the width of a float, or on threads that run side by side.
_WIDTH_DEPENDENT = ("reinterpret", "call_extern", "call_pure_extern", "call_packed", "access_ptr")
_COOPERATIVE = ("storage_sync", "warp_", "thread_allreduce", "cuda", "ptx", "mma")
_TRIALS = 6


def _called(func: tirx.PrimFunc, fragments: Sequence[str]) -> list[str]:
    names: list[str] = []
    tvm_ffi.structural_walk(
        func.body, (tvm.ir.Call, lambda c: names.append(getattr(c.op, "name", "")))
    )
    return [name for name in names if any(fragment in name for fragment in fragments)]


def _serial(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` with its threads, parallel loops and vectors turned into plain loops."""
    if cooperative := _called(func, _COOPERATIVE):
        raise ValueError(f"it calls {cooperative[0]}, which has no meaning on a CPU")

    def loop(node: tirx.For) -> tirx.For:
        if node.kind == tirx.ForKind.SERIAL:
            return node
        return tirx.For(node.loop_var, node.min, node.extent, tirx.ForKind.SERIAL, node.body)

    def launch(node: tirx.AttrStmt) -> tirx.Stmt:
        if node.attr_key != "thread_extent":
            return node
        var = node.node.var
        extent = node.value.astype(var.ty)
        return tirx.For(var, tirx.const(0, var.ty), extent, tirx.ForKind.SERIAL, node.body)

    body = tvm_ffi.structural_map(func.body, [(tirx.For, loop), (tirx.AttrStmt, launch)])
    return func.with_body(body).without_attr("target").with_attr("global_symbol", "main")


def loads_in(expr: Any) -> list[Any]:
    loads: list[Any] = []
    tvm_ffi.structural_walk(expr, (tvm.ir.TensorLoad, loads.append))
    return loads


def _named(body: Callable[..., Any], *values: Any) -> Any:
    """`body` of `values`, each spelt once. Copies would multiply at each level of nesting."""
    names = [tirx.Var("operand", value.ty) for value in values]
    result = body(*names)
    for name, value in zip(names, values, strict=True):
        result = tirx.Let(name, value, result)
    return result


def _clamped(index: Any, extent: Any) -> Any:
    return tirx.max(tirx.min(tirx.Select(index < 0, index + extent, index), extent - 1), 0)


def _confined(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` with every index that comes from data wrapped once and then clamped."""

    def confine(buffer: Any, indices: Any) -> list[Any]:
        confined = list(indices)
        for axis, (index, extent) in enumerate(zip(indices, buffer.ty.shape, strict=True)):
            if loads_in(index):
                confined[axis] = _named(_clamped, index.astype("int64"), extent.astype("int64"))
        return confined

    def load(node: Any) -> Any:
        return tirx.BufferLoad(node.source, confine(node.source, node.indices))

    def store(node: tirx.BufferStore) -> tirx.BufferStore:
        return tirx.BufferStore(node.buffer, node.value, confine(node.buffer, node.indices))

    rewrites = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)]
    return func.with_body(tvm_ffi.structural_map(func.body, rewrites))


def _nan_wins(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` with maxima and minima that keep a NaN. LLVM's depend on the operands' order."""

    def extreme(node: Any) -> Any:
        if not is_float(str(node.ty.dtype)) or node.ty.dtype.lanes != 1:
            return node

        def chosen(a: Any, b: Any) -> Any:
            either = tirx.any(*(tirx.isnan(x.astype("float32")) for x in (a, b)))
            return tirx.Select(either, a + b, type(node)(a, b))

        return _named(chosen, node.a, node.b)

    rewrites = [(tirx.Max, extreme), (tirx.Min, extreme)]
    return func.with_body(tvm_ffi.structural_map(func.body, rewrites))


def _compile(func: tirx.PrimFunc, widen: bool) -> Any:
    graph = json.loads(tvm.ir.save_json(func))
    for node in graph["nodes"]:
        data = node.get("data")
        if widen and node["type"] == "ir.PrimType" and is_float(data["dtype"]):
            data["dtype"] = re.sub(r"^[^x]+", "float64", data["dtype"])
        elif node["type"] == "ffi.String" and data in ("shared", "shared.dyn", "local"):
            node["data"] = "global"
    try:
        return tirx.build(tvm.ir.load_json(json.dumps(graph)), target="llvm")["main"]
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"TVM cannot build it for the CPU: {error}") from error


class OpaqueFunction(ABC):
    """A function that can only be run. Its bounds come from running it on nudged operands."""

    @abstractmethod
    def _run(
        self, wide: bool, operands: Sequence[Any], values: Sequence[Any], outputs: Sequence[int]
    ) -> list[Array]:
        """The `outputs` for `values` in place of `operands`; if `wide`, computed in float64."""

    def __call__(self, operands: Sequence[Any], outputs: Sequence[int]) -> list[Bounded]:
        """The contents of the `outputs` among `operands` after a call."""
        rng = np.random.default_rng(0)
        values = [x.value if isinstance(x, Bounded) else x for x in operands]
        tensors = [x for x in operands if isinstance(x, Bounded)]
        floats = [x for x in tensors if is_float(x.dtype)]
        centers = self._run(True, operands, values, outputs)
        written = self._run(False, operands, values, outputs)

        def reach(radii: dict[Bounded, Array]) -> list[Array]:
            """How far each result moves when the operands move by `radii`."""
            moved = [np.zeros(center.shape) for center in centers]
            for trial in range(_TRIALS if radii else 0):
                nudged = list(values)
                for k, x in enumerate(operands):
                    if isinstance(x, Bounded) and x in radii:
                        signs = rng.choice([-1, 1], x.shape) if trial > 1 else 2 * trial - 1
                        nudged[k] = np.where(radii[x] > 0, x.value + signs * radii[x], x.value)
                for k, result in enumerate(self._run(True, operands, nudged, outputs)):
                    moved[k] = np.maximum(moved[k], _distance(result, centers[k]))
            return moved

        inherited = reach({x: x.radius for x in floats if x.uncertain.any()})
        sensitivity = reach({x: x.magnitude * epsilon(x.dtype) / 2 for x in floats})
        unsure = any(x.uncertain.any() for x in tensors if not is_float(x.dtype))
        return [
            _estimate(operands[k].dtype, *parts).anything_where(unsure)
            for k, *parts in zip(outputs, centers, written, inherited, sensitivity, strict=True)
        ]


class CpuFunction(OpaqueFunction):
    """A PrimFunc compiled twice: as it is written, and with every float a float64."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        serial = _nan_wins(_confined(_serial(func)))
        self._written = _compile(serial, widen=False)
        self._wide = None if _called(func, _WIDTH_DEPENDENT) else _compile(serial, widen=True)

    def _run(
        self, wide: bool, operands: Sequence[Any], values: Sequence[Any], outputs: Sequence[int]
    ) -> list[Array]:
        wide = wide and self._wide is not None
        arguments = [
            tvm.runtime.tensor(np.asarray(value if wide else value.astype(x.dtype), order="C"))
            if isinstance(x, Bounded)
            else value
            for x, value in zip(operands, values, strict=True)
        ]
        (self._wide if wide and self._wide else self._written)(*arguments)
        return [Bounded.exactly(arguments[k].numpy(), operands[k].dtype).value for k in outputs]


@functools.lru_cache(maxsize=256)
def _cpu_function(key: tvm_ffi.StructuralKey) -> CpuFunction:
    return CpuFunction(key.key)


def cpu_function(func: tirx.PrimFunc) -> CpuFunction:
    """Compiled once for all the sets of inputs of a check."""
    return _cpu_function(tvm_ffi.StructuralKey(func))


def _distance(a: Array, b: Array) -> Array:
    gap = np.abs(a.astype("float64") - b.astype("float64"))
    return np.where((a == b) | ((a != a) & (b != b)), 0.0, np.where(np.isnan(gap), np.inf, gap))


def _estimate(
    dtype: str, center: Array, written: Array, inherited: Array, sensitivity: Array
) -> Bounded:
    if not is_float(dtype):
        unsure = (written != center) | (inherited > 0) | (sensitivity > 0)
        return Bounded.exactly(written, dtype).anything_where(unsure)
    # Rounding inside acts like rounding of the operands; the written form shows how much of it.
    unit = sensitivity + ulp(center, dtype) / 2
    excess = _distance(written, center) / unit
    error = 2 * inherited + unit * (2 + 2 * excess[np.isfinite(excess)].max(initial=0))
    result = between(center, center, center, dtype).widened(error, function_error(dtype))
    return result.including(written).anything_where(np.isinf(error) & np.isfinite(center))
