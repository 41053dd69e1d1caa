"""What a function's parameters are for: inputs, weights, or state that outlives a call."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax

from relax_fuse.bridge.updates import updates_of
from relax_fuse.bridge.walks import calls_in

from .reference.caches import packed_call

PAGED_CREATE = "vm.builtin.paged_attention_kv_cache_create"
_APPEND, _VIEW = (f"vm.builtin.attention_kv_cache_{name}" for name in ("append", "view"))


def is_object(ty: Any) -> bool:
    return isinstance(ty, relax.AnyType)


def fields(value: Any, ty: Any) -> Iterator[tuple[Any, Any]]:
    """An expression for each part of `value` that is no tuple, with its type."""
    if not isinstance(ty, relax.TupleType):
        yield value, ty
        return
    for at, field in enumerate(ty.fields):
        yield from fields(None if value is None else relax.TupleGetItem(value, at), field)


def has_objects(ty: Any) -> bool:
    return any(is_object(field) for _, field in fields(None, ty))


class Signature:
    def __init__(self, function: relax.Function) -> None:
        self.function = function
        self.params = list(function.params)
        self.weights = self.params[int(function.attrs.get("num_input", len(self.params))) :]
        bindings = (binding for block in function.body.blocks for binding in block.bindings)
        self._definitions = {binding.var: binding.value for binding in bindings}
        self._packed = [packed for call in calls_in(function) if (packed := packed_call(call))]

    @property
    def makes_state(self) -> bool:
        """As `create_cache` and `_initialize_effect` do."""
        takes_only_sizes = all(
            isinstance(p.ty, relax.ShapeType | tvm.ir.PrimType) for p in self.params
        )
        return takes_only_sizes and has_objects(self.function.ret_ty)

    @property
    def has_state(self) -> bool:
        return bool(self.updated) or any(has_objects(param.ty) for param in self.params)

    @property
    def paged_limits(self) -> list[Any] | None:
        """If it makes a paged cache: its sequences, tokens, tokens at once, page size and so on."""
        made = (args[0] for name, args in self._packed if name == PAGED_CREATE)
        return next((list(self._origin(limits).values) for limits in made), None)

    @property
    def paged_caches(self) -> set[Any]:
        users = (args for name, args in self._packed if name not in (_APPEND, _VIEW) and args)
        return {self._origin(args[0]) for args in users} & set(self.params)

    @property
    def updated(self) -> dict[Any, int]:
        """Each tensor that is written in place and returned, with its place among the results."""
        results = self._results(self.function.body.body)
        origins = ((self._origin(x), self._origin(x, False), at) for at, x in enumerate(results))
        stated = {self.params[param]: at for at, param in updates_of(self.function).items()}
        return stated | {
            x: at
            for x, plain, at in origins
            if x in set(self.params) and not x.same_as(plain) and isinstance(x.ty, relax.TensorType)
        }

    @property
    def growth(self) -> tuple[Any, Any] | None:
        """The symbol that says how many rows an `nn.KVCache` holds, and how many a call appends."""
        rows = (args[1].ty.shape[0] for name, args in self._packed if name == _APPEND)
        views = (self._origin(args[1]) for name, args in self._packed if name == _VIEW and args[1:])
        totals = (view.values[0] for view in views if isinstance(view, relax.ShapeExpr))
        gain, total = next(rows, None), next(totals, None)
        is_free = isinstance(total, tvm.ir.Var) and gain is not None and not total.same_as(gain)
        return (total, gain) if is_free else None

    def _results(self, expr: Any) -> Iterator[Any]:
        origin = self._origin(expr, False)
        if isinstance(origin, relax.Tuple):
            for field in origin.fields:
                yield from self._results(field)
        else:
            yield from (part for part, _ in fields(expr, expr.ty))

    def _origin(self, expr: Any, through_writes: bool = True) -> Any:
        """What `expr` is another name for, or is the storage of."""
        while True:
            at = 0
            if isinstance(expr, tvm.ir.Var) and expr in self._definitions:
                expr = self._definitions[expr]
                continue
            source = expr
            if isinstance(expr, relax.TupleGetItem):
                source, at = self._origin(expr.tuple_value, False), expr.index
                if isinstance(source, relax.Tuple):
                    expr = source.fields[at]
                    continue
            is_write = getattr(getattr(source, "op", None), "name", "") == "relax.call_tir_inplace"
            if not (through_writes and is_write and source.attrs.inplace_indices[at] >= 0):
                return expr
            expr = source.args[1].fields[int(source.attrs.inplace_indices[at])]
