"""Walks a Relax module and applies the reference's rule for each op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import numpy as np
import tvm
from tvm import relax, tirx

from relax_fuse.bridge.entry import entry_of
from relax_fuse.errors import UsageError

from . import (  # noqa: F401 (they add rules)
    attention,
    einsum,
    functions,
    indexing,
    losses,
    moe,
    norms,
    ordering,
    packed_attention,
    reductions,
    resizing,
    symbols,
    windows,
)
from .bounds import Bounded, is_float
from .caches import PACKED, packed_call
from .collectives import with_all_ranks
from .legalised import legalised
from .numpy_ops import NUMPY_OPS
from .primfunc import cpu_function
from .registry import RULES, Kind, Site
from .steps import Deferred, Step
from .symbols import Scope
from .trees import leaves, map_leaves

_KEEPS_FP8 = ("astype", "multiply", "where")
# These cost nothing, so a dry run computes them, and learns whether they suit the sizes.
_VIEWS = ("strided_slice", "broadcast_to", "squeeze")
# It also computes integers, which may be indices, in tensors up to these sizes.
_LARGEST_DRY, _LARGEST_DRY_PRODUCT = 2**25, 2**16
# A larger constant of floats is a weight, which it does not read.
_LARGEST_DRY_CONSTANT = 2**20


@dataclass(frozen=True)
class _Closure:
    function: relax.Function
    scope: Scope


def as_value(given: Any) -> Any:
    """An input as the interpreter holds it."""
    if isinstance(given, tuple | list):
        return tuple(as_value(item) for item in given)
    if isinstance(given, tvm.runtime.Tensor):
        given = given.numpy()
    if isinstance(given, np.ndarray | np.generic):
        return Bounded.exactly(given, str(given.dtype)).flushable()
    return given


def _zeros(shape: tuple[int, ...], dtype: str) -> Bounded:
    return Bounded.exactly(0, dtype).map(lambda zero: np.broadcast_to(zero, shape))


def _is_mistyped(op: str, call: relax.Call, operands: Any) -> bool:
    counts_down = op == "arange" and operands[2] < 0
    swaps_axes = op == "meshgrid" and call.attrs.indexing == "xy"
    return counts_down or swaps_axes or symbols.has_negative_extent(call.ty)


def _like(ty: Any, scope: Scope) -> Any:
    """Stand-ins for the tensors of a type; None unless it gives all of their shapes."""
    if isinstance(ty, relax.TupleType):
        fields = tuple(_like(field, scope) for field in ty.fields)
        return None if None in fields else fields
    if not isinstance(ty, relax.TensorType) or not symbols.dtype_of(ty):
        return None
    shape = symbols.shape_of(ty, scope)
    is_valid = shape is not None and min(shape, default=0) >= 0
    return Deferred.of(shape or (), symbols.dtype_of(ty)) if is_valid else None


class Interpreter:
    """Evaluates one module.

    `contraction` lets a product stay unrounded, as in a fused multiply-add. `dry` computes only
    shapes and integers, and is quick at any size. `observe` sees every op.
    """

    def __init__(
        self,
        mod: tvm.IRModule,
        *,
        contraction: bool = False,
        dry: bool = False,
        observe: Callable[[Step], None] | None = None,
    ) -> None:
        self._mod = mod
        self._contraction = contraction
        self._dry = dry
        self._function = "main"
        self._observe = observe
        # TVM mistypes a few calls, and so all that follows them.
        self._types_hold = True
        self._scaled_fp8: WeakSet[Bounded] = WeakSet()

    def run(self, inputs: Sequence[Any]) -> Any:
        main = entry_of(self._mod)
        if len(inputs) != len(main.params):
            names = ", ".join(param.name for param in main.params)
            raise UsageError(f"main takes {len(main.params)} inputs ({names}), got {len(inputs)}")
        with np.errstate(all="ignore"):
            return self._call(_Closure(main, {}), self._inputs(inputs))

    def _inputs(self, given: Sequence[Any]) -> Any:
        return self._value(given)

    def _value(self, given: Any) -> Any:
        if self._dry and isinstance(given, tvm.runtime.Tensor) and is_float(str(given.dtype)):
            is_weight = math.prod(given.shape) > _LARGEST_DRY_CONSTANT
            return _zeros(tuple(given.shape), str(given.dtype)) if is_weight else as_value(given)
        return as_value(given)

    def _computed(self, value: Any) -> Any:
        """`value` with its true elements, on which the course of the run is about to depend."""
        return value

    def _call(self, closure: _Closure, arguments: Sequence[Any]) -> Any:
        scope, params = dict(closure.scope), closure.function.params
        self._match([(p, p.ty, value) for p, value in zip(params, arguments, strict=True)], scope)
        return self._evaluate(closure.function.body, scope)

    def _match(self, bindings: Sequence[tuple[Any, Any, Any]], scope: Scope) -> None:
        for var, ty, value in bindings:
            scope[var] = value
            symbols.bind(ty, value, scope)
        try:
            for var, ty, value in bindings:
                symbols.verify(ty, value, scope, var.name)
        except ValueError as error:
            raise UsageError(str(error)) from None

    def _evaluate(self, expr: Any, scope: Scope, name: str = "") -> Any:
        if isinstance(expr, tvm.ir.Var):
            return symbols.number(expr, scope)
        if isinstance(expr, tvm.ir.GlobalVar):
            return self._evaluate(self._mod[expr], {})
        if isinstance(expr, relax.Function):
            # A local function outlives the variables that it captures.
            return _Closure(expr, dict(scope))
        if isinstance(expr, relax.Tuple):
            return tuple(self._evaluate(field, scope) for field in expr.fields)
        if isinstance(expr, relax.TupleGetItem):
            return self._evaluate(expr.tuple_value, scope)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return tuple(symbols.number(extent, scope) for extent in expr.values)
        if isinstance(expr, tvm.ir.GenericConst | tvm.ir.StringImm):
            return self._value(expr.value)
        if isinstance(expr, relax.SeqExpr):
            return self._sequence(expr, scope)
        if isinstance(expr, relax.If):
            condition = self._computed(self._evaluate(expr.cond, scope))
            taken = condition.value.item() if isinstance(condition, Bounded) else condition
            result = self._evaluate(expr.true_branch if taken else expr.false_branch, scope)
            unsure = isinstance(condition, Bounded) and condition.uncertain.any()
            if not unsure:
                return result
            return map_leaves(lambda x: x.anything_where(True), self._computed(result))
        if isinstance(expr, relax.Call) and (packed := packed_call(expr)):
            return self._packed(*packed, scope, name)
        if isinstance(expr, relax.Call) and not isinstance(expr.op, tvm.ir.Op):
            callee = self._evaluate(expr.op, scope)
            if isinstance(callee, tirx.PrimFunc):
                raise UsageError("the reference can run a PrimFunc only through call_tir")
            arguments = [self._evaluate(arg, scope) for arg in expr.args]
            caller, self._function = self._function, getattr(expr.op, "name_hint", self._function)
            result = self._call(callee, arguments)
            self._function = caller
            return result
        if isinstance(expr, relax.Call) and expr.op.name.startswith("relax."):
            return self._operator(expr, scope, name)
        if isinstance(expr, relax.ExternFunc):
            raise UsageError(self._refusal(expr.global_symbol))
        if isinstance(expr, tirx.PrimFunc):
            return expr
        try:
            return symbols.number(expr, scope)
        except ValueError as error:
            raise UsageError(str(error)) from None

    def _refusal(self, packed: str) -> str:
        """An imported model refuses a size by calling a function that only raises."""
        body = getattr(self._mod[packed], "body", None) if packed in self._mod else None
        if isinstance(body, tirx.AssertStmt):
            return "".join(part.value for part in body.message_parts)
        return f"the reference cannot run the packed function {packed}"

    def _sequence(self, sequence: relax.SeqExpr, scope: Scope) -> Any:
        bindings = [binding for block in sequence.blocks for binding in block.bindings]
        readers = [*(binding.value for binding in bindings), sequence.body]
        last_use = {v: k for k, e in enumerate(readers) for v in relax.analysis.free_vars(e)}
        expiring: dict[int, list[Any]] = {}
        for k, binding in enumerate(bindings):
            value = self._evaluate(binding.value, scope, binding.var.name)
            if isinstance(binding, relax.MatchCast):
                self._match([(binding.var, binding.ty, value)], scope)
            scope[binding.var] = value
            if isinstance(binding.value, relax.Function):
                value.scope[binding.var] = value
            # Bounds and samples are large, so a tensor is dropped after its last use.
            if isinstance(value, Bounded):
                expiring.setdefault(last_use.get(binding.var, k), []).append(binding.var)
            for var in expiring.pop(k, ()):
                del scope[var]
        return self._evaluate(sequence.body, scope)

    def _operator(self, call: relax.Call, scope: Scope, name: str) -> Any:
        op = call.op.name.removeprefix("relax.")
        prim_func = None
        if op == "assert_op" and not self._dry:
            holds = self._computed(self._evaluate(call.args[0], scope))
            if not (holds.hi.all() if isinstance(holds, Bounded) else holds):
                raise UsageError("the inputs fail an assertion of the module's own")
        if op in ("print", "assert_op"):
            return ()
        if op == "null_value":
            return None
        if op in ("call_tir", "call_tir_inplace", "call_tir_with_grad"):
            op, kind, prim_func = call.args[0].name_hint, Kind.ACCUMULATE, self._mod[call.args[0]]
            operands = self._evaluate(call.args[1], scope)
            compute = self._prim_func_rule(call, prim_func, scope)
        else:
            operands = tuple(self._evaluate(arg, scope) for arg in call.args)
            if op.startswith("ccl."):
                is_unknown = self._dry or any(isinstance(x, Deferred) for x in leaves(operands))
                operands = with_all_ranks(op, call.attrs, operands, is_unknown)
            if op not in RULES:
                return self._legalised(call, operands, name)
            is_fp8 = all(map(self._is_fp8, leaves(operands)[:2]))
            rule, site = RULES[op], Site(call.attrs, symbols.dtype_of(call.ty), is_fp8)
            kind, compute = rule.kind, lambda operands: rule.compute(site, *operands)
        step = Step(op, name, self._function, call.attrs, kind, operands, None, compute, prim_func)
        try:
            self._types_hold &= not _is_mistyped(op, call, operands)
            skips = self._dry and self._types_hold and op not in _VIEWS
            result = self._placeholder(call, operands, scope) if skips else None
            if result is None:
                result = self._result(step, _like(call.ty, scope) if self._types_hold else None)
            if self._types_hold:
                symbols.verify(call.ty, result, scope, "its result")
        except (ValueError, IndexError, TypeError) as error:
            raise step.refusal(error) from error
        if (kind is Kind.MOVE or op in _KEEPS_FP8) and any(map(self._is_fp8, leaves(operands))):
            self._scaled_fp8.update(leaves(result))
        if self._observe:
            self._observe(replace(step, result=result))
        return result

    def _is_fp8(self, x: Any) -> bool:
        return isinstance(x, Bounded) and (x.dtype == "float8_e4m3fn" or x in self._scaled_fp8)

    def _result(self, step: Step, like: Any) -> Any:
        """`like` has the result's shapes and dtypes, if the types give them."""
        return step.rounded(step.compute(step.operands), self._contraction)

    def _placeholder(self, call: relax.Call, operands: Any, scope: Scope) -> Any:
        if call.op.name == "relax.topk":
            if not 0 < int(call.attrs.k) <= operands[0].shape[int(call.attrs.axis)]:
                return None  # Of a row shorter than k, only running it gives the shape.
            is_pair = isinstance(call.ty, relax.TupleType) and is_float(operands[0].dtype)
            if is_pair and (parts := _like(call.ty, scope)):
                return tuple(_zeros(part.shape, part.dtype) for part in parts)
        dtype = symbols.dtype_of(call.ty)
        if not isinstance(call.ty, relax.TensorType) or not dtype:
            return None
        shape = symbols.shape_of(call.ty, scope)
        if shape is None:
            return None
        has_floats = any(map(is_float, [dtype, *(x.dtype for x in leaves(operands))]))
        size = max([math.prod(shape), *(x.value.size for x in leaves(operands))])
        largest = _LARGEST_DRY_PRODUCT if call.op.name == "relax.matmul" else _LARGEST_DRY
        if not has_floats and size <= largest:
            return None
        if call.op.name.removeprefix("relax.") in NUMPY_OPS and size <= _LARGEST_DRY_PRODUCT:
            return None  # Only running it tells whether the sizes suit it.
        if call.op.name == "relax.reshape" and np.prod(shape) != operands[0].value.size:
            raise ValueError(f"the new shape is {shape}")
        return _zeros(shape, dtype)

    def _prim_func_rule(
        self, call: relax.Call, func: tirx.PrimFunc, scope: Scope
    ) -> Callable[[Any], Any]:
        several = isinstance(call.ty, relax.TupleType)
        types = list(call.ty.fields) if several else [call.ty]
        shapes = [symbols.shape_of(ty, scope) or () for ty in types]
        inplace = [int(k) for k in getattr(call.attrs, "inplace_indices", [-1] * len(types))]

        def compute(operands: Any) -> Any:
            arguments, outputs = list(operands), []
            for ty, shape, position in zip(types, shapes, inplace, strict=True):
                outputs.append(position if position >= 0 else len(arguments))
                if position < 0:
                    arguments.append(Bounded.exactly(np.zeros(shape), symbols.dtype_of(ty)))
            results = cpu_function(func).call(arguments, outputs, len(operands))
            return tuple(results) if several else results[0]

        return compute

    def _legalised(self, call: relax.Call, operands: Any, name: str) -> Any:
        outer, self._mod = self._mod, legalised(call, operands, name)
        try:
            return self._call(_Closure(self._mod["main"], {}), leaves(operands))
        finally:
            self._mod = outer

    def _packed(self, callee: str, args: Sequence[Any], scope: Scope, name: str) -> Any:
        def perform(step: Step, shape: tuple[int, ...]) -> Bounded:
            step = replace(step, variable=name, function=self._function)
            like = Deferred.of(shape, leaves(step.operands)[0].dtype)
            result = like if self._dry else self._result(step, like)
            if self._observe:
                self._observe(replace(step, result=result))
            return result

        if callee not in PACKED:
            raise UsageError(self._refusal(callee))
        operands = [self._evaluate(arg, scope) for arg in args]
        try:
            return PACKED[callee](perform, *operands)
        except ValueError as error:
            raise UsageError(f"cannot evaluate {name} = {callee}: {error}") from error
