"""Writes a lowered graph as Python that allocates with PyTorch and launches the kernels.

It takes the place of TVM's virtual machine, whose pool knows neither streams nor CUDA graphs.
A tensor is dropped after its last use, so PyTorch's allocator does the memory planning, and each
launch goes to the stream that is current for its tensors. No name of the user's enters the text.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch._C._dynamo import guards
from tvm import relax, tirx

from relax_fuse import emulator
from relax_fuse.errors import UsageError

from .kernels import CompiledKernel, Lowered
from .layouts import compact_strides

_SPELLINGS = {
    **{tirx.Add: "({} + {})", tirx.Sub: "({} - {})", tirx.Mul: "({} * {})"},
    **{tirx.FloorDiv: "({} // {})", tirx.FloorMod: "({} % {})"},
    **{tirx.Min: "min({}, {})", tirx.Max: "max({}, {})"},
    **{tirx.EQ: "({} == {})", tirx.NE: "({} != {})", tirx.LT: "({} < {})", tirx.LE: "({} <= {})"},
    **{tirx.GT: "({} > {})", tirx.GE: "({} >= {})"},
    **{tirx.And: "({} and {})", tirx.Or: "({} or {})"},
}
_PACKED_CALLS = ("relax.call_pure_packed", "relax.call_packed")

Names = Mapping[Any, str]


class Wrapper:
    """Calls `main` on `compact` tensors, on the current GPU."""

    def __init__(self, lowered: Lowered) -> None:
        writer = _Writer(lowered)
        self.source, self.reads_tensors = "\n".join(writer.lines), writer.reads_tensors
        exec(compile(self.source, "<relax_fuse wrapper>", "exec"), writer.namespace)
        self._main = writer.namespace[writer.functions["main"]]
        self._constants = {constant.data_ptr() for constant in writer.constants.values()}
        if lowered.device.type == "cuda":
            # They were copied on this stream, and a call may come on any other.
            torch.cuda.current_stream(lowered.device).synchronize()

    def __call__(self, tensors: Sequence[torch.Tensor], owned: int) -> list[torch.Tensor]:
        """Nothing else holds the first `owned` results. The others may be inputs."""
        returned = self._main(*tensors)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        # Relax has values where PyTorch has memory, so a copy may come back as its original.
        taken = self._constants.union(map(torch.Tensor.data_ptr, tensors))
        for at in range(owned):
            if (address := results[at].data_ptr()) in taken:
                results[at] = results[at].clone()
            taken.add(address)
        return results


class _Writer:
    def __init__(self, lowered: Lowered) -> None:
        self.lines: list[str] = []
        self.constants: dict[Any, torch.Tensor] = {}
        #: Whether the host waits for what a kernel computes.
        self.reads_tensors = False
        self.functions = {name: f"function{at}" for at, name in enumerate(lowered.functions)}
        self.namespace: dict[str, Any] = {
            "compact": compact,
            # These two pass the dispatcher by, and cost a third of the public ones.
            "empty": guards._empty_strided_cuda if lowered.device.type == "cuda" else _poisoned,
            "view": guards._reinterpret_tensor,
            "reshape": torch.ops.aten._unsafe_view.default,
        }
        self._lowered, self._depth = lowered, 0
        self._names: dict[Any, str] = {}
        self._serials = itertools.count()
        for name, func in lowered.functions.items():
            self._function(self.functions[name], func)

    def _function(self, name: str, func: relax.Function) -> None:
        self._names = {param: self._fresh("t") for param in func.params}
        self._line(f"def {name}({', '.join(self._names.values())}):")
        self._depth += 1
        for param in func.params:
            self._bind_symbols(param.ty, self._names[param])
        self._depth -= 1
        self._block(func.body, "return ")

    def _block(self, body: relax.SeqExpr, ending: str) -> None:
        bindings = [binding for block in body.blocks for binding in block.bindings]
        last_use = {binding.var: at for at, binding in enumerate(bindings)}
        for at, expr in enumerate([*(binding.value for binding in bindings), body.body]):
            last_use |= {var: at for var in relax.analysis.free_vars(expr) if var in last_use}
        expiring: dict[int, list[Any]] = {}
        for var, at in last_use.items():
            expiring.setdefault(at, []).append(var)

        outer, self._depth = dict(self._names), self._depth + 1
        for at, binding in enumerate(bindings):
            self._binding(binding)
            if at in expiring:
                self._line(f"del {', '.join(self._names[var] for var in expiring[at])}")
        self._line(ending + self._value(body.body))
        self._names, self._depth = outer, self._depth - 1

    def _binding(self, binding: relax.Binding) -> None:
        value, name = binding.value, self._fresh("t")
        if isinstance(value, relax.If):
            self.reads_tensors |= isinstance(value.cond.ty, relax.TensorType)
            self._line(f"if {self._value(value.cond)}:")
            self._block(value.true_branch, f"{name} = ")
            self._line("else:")
            self._block(value.false_branch, f"{name} = ")
        elif _op_of(value) in ("relax.call_tir", "relax.call_tir_inplace"):
            self._launch(name, self._lowered.kernels[value.args[0].name_hint], value)
        else:
            self._line(f"{name} = {self._value(value)}")
        self._names[binding.var] = name
        if isinstance(binding, relax.MatchCast):
            self._bind_symbols(binding.ty, name)

    def _launch(self, name: str, kernel: CompiledKernel, call: relax.Call) -> None:
        (results,) = call.ty_args
        arguments = list(map(self._value, call.args[1].fields))
        is_tuple = isinstance(results, relax.TupleType)
        types = list(results.fields) if is_tuple else [results]
        places = list(map(int, getattr(call.attrs, "inplace_indices", [-1] * len(types))))
        pairs = zip(types, places, strict=True)
        made = [self._result(ty) if place < 0 else arguments[place] for ty, place in pairs]
        self._line(f"{name} = {_tuple(made) if is_tuple else made[0]}")
        fresh = (at for at, place in enumerate(places) if place < 0)
        arguments += [f"{name}[{at}]" if is_tuple else name for at in fresh]
        if kernel.scratch:
            inner = _symbols_of(kernel.params, arguments)
            arguments += [self._empty(x.shape, x.dtype, inner) for x in kernel.scratch]
        self._line(f"{self._global('kernel', kernel.launch)}({', '.join(arguments)})")

    def _result(self, ty: relax.TensorType) -> str:
        return self._empty(ty.shape.values, ty.dtype, self._names)

    def _empty(self, shape: Sequence[Any], dtype: Any, names: Names) -> str:
        self.namespace[str(dtype)] = getattr(torch, str(dtype))
        return f"empty({_layout(shape, names)}, {dtype})"

    def _value(self, expr: Any) -> str:
        if expr in self._names:
            return self._names[expr]
        if isinstance(expr, relax.Tuple):
            return _tuple(map(self._value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return f"{self._value(expr.tuple_value)}[{expr.index}]"
        if isinstance(expr, relax.ShapeExpr):
            return _tuple(_number(extent, self._names) for extent in expr.values)
        if isinstance(expr, tvm.ir.GenericConst):
            if expr not in self.constants:
                self.constants[expr] = torch.from_dlpack(expr.value).to(self._lowered.device)
            return self._global("constant", self.constants[expr])
        if isinstance(expr, tvm.ir.StringImm):
            return self._global("text", str(expr.value))
        if isinstance(expr, relax.Call) and not isinstance(expr.ty, tvm.ir.PrimType):
            return self._call(expr)
        return _number(expr, self._names)

    def _call(self, call: relax.Call) -> str:
        callee, args = call.op, list(call.args)
        if _op_of(call) in _PACKED_CALLS:
            callee, *args = args
        name = str(getattr(callee, "global_symbol", None) or _op_of(call) or callee.name_hint)
        arguments = list(map(self._value, args))
        if name in ("relax.reshape", "vm.builtin.reshape"):
            if isinstance(args[1], relax.ShapeExpr):
                return f"view({arguments[0]}, {_layout(args[1].values, self._names)}, 0)"
            return f"compact(reshape({', '.join(arguments)}))"
        self.reads_tensors |= name in ("relax.tensor_to_shape", "relax.run.nonzero")
        if name == "relax.tensor_to_shape":
            return f"tuple({arguments[0]}.tolist())"
        if name == "relax.run.nonzero":
            return f"{arguments[0]}.nonzero().T.contiguous()"
        if name == "relax.run.assert_op":
            function = self._global("require", torch._assert_async)
            return f"{function}({arguments[0]}, {arguments[-1]})"
        if name in self.functions:
            return f"{self.functions[name]}({', '.join(arguments)})"
        if name in self._lowered.kernels:
            kernel = self._global("kernel", self._lowered.kernels[name].launch)
            return f"{kernel}({', '.join(arguments)})"
        raise UsageError(f"the relax_fuse backend cannot run {name} on PyTorch's tensors")

    def _bind_symbols(self, ty: Any, value: str) -> None:
        is_tensor = isinstance(ty, relax.TensorType)
        extents = getattr(ty.shape if is_tensor else ty, "values", None) or ()
        for axis, extent in enumerate(extents):
            if isinstance(extent, tvm.ir.Var) and extent not in self._names:
                self._names[extent] = self._fresh("n")
                self._line(f"{self._names[extent]} = {value}{'.shape' * is_tensor}[{axis}]")

    def _global(self, kind: str, value: Any) -> str:
        self.namespace[name := self._fresh(kind)] = value
        return name

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._serials)}"

    def _line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """In strides, PyTorch counts an extent of 0 as 1. TVM's host code insists on 0."""
    shape = tensor.shape
    return tensor if tensor.numel() else tensor.as_strided(shape, compact_strides(shape))


def _layout(shape: Sequence[Any], names: Names) -> str:
    """The extents and the strides. Python folds the products of constants."""
    extents = [_number(extent, names) for extent in shape]
    strides = (" * ".join(reversed(extents[axis + 1 :])) or "1" for axis in range(len(extents)))
    return f"{_tuple(extents)}, {_tuple(strides)}"


def _poisoned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """So that the emulator shows up an element that no kernel wrote."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    emulator.poison(tvm.runtime.from_dlpack(tensor))
    return tensor


def _symbols_of(params: Sequence[Any], arguments: Sequence[str]) -> Names:
    """What a PrimFunc's own variables are, in terms of its arguments."""
    names = dict(zip(params, arguments, strict=True))
    for param in filter(tirx.is_buffer_var, params):
        for axis, extent in enumerate(param.shape):
            if isinstance(extent, tvm.ir.Var):
                names.setdefault(extent, f"{names[param]}.shape[{axis}]")
    return names


def _number(expr: Any, names: Names) -> str:
    def spelled(form: str, *parts: Any) -> str:
        return form.format(*(_number(part, names) for part in parts))

    if isinstance(expr, tirx.IntImm):
        return str(expr.value)
    if expr in names:
        return names[expr]
    if type(expr) in _SPELLINGS:
        return spelled(_SPELLINGS[type(expr)], expr.a, expr.b)
    if isinstance(expr, tirx.Not):
        return spelled("(not {})", expr.a)
    if isinstance(expr, tirx.Cast) and "int" in str(expr.ty):
        return spelled("int({})", expr.value)
    if isinstance(expr, tirx.Select):
        return spelled("({1} if {0} else {2})", expr.condition, expr.true_value, expr.false_value)
    if (_op_of(expr) or "").endswith(".if_then_else"):
        return spelled("({1} if {0} else {2})", *expr.args)
    raise UsageError(f"the relax_fuse backend cannot work out the size {expr}")


def _op_of(expr: Any) -> str | None:
    is_op = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return str(expr.op.name) if is_op else None


def _tuple(parts: Iterable[str]) -> str:
    return f"({''.join(f'{part}, ' for part in parts)})"
