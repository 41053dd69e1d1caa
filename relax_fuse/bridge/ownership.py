"""Finds the in-place calls that nothing in their function can tell from calls with new results."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import relax

from .walks import is_plumbing
from .writes import Writes, declared_operands


class Ownership:
    """Of the tensors of one straight line of bindings. Each has a token, whatever its names.

    An owned tensor is a parameter or an op's result, whose storage no other has.
    """

    def __init__(self, params: Sequence[relax.Var], body: relax.SeqExpr, writes: Writes) -> None:
        self._writes = writes
        self._tokens = {param: _tokens_for(param.ty) for param in params}
        self._owned = set(_flat(tuple(self._tokens.values())))
        self._last_use: dict[object, float] = {}
        bindings = [binding for block in body.blocks for binding in block.bindings]
        for position, binding in enumerate(bindings):
            if is_plumbing(binding):
                self._tokens[binding.var] = self._of(binding.value)
                continue
            is_brief = not writes.may_retain(binding)
            self._use(binding.value, position if is_brief else math.inf)
            self._tokens[binding.var] = _tokens_for(binding.var.ty)
            if is_brief and not declared_operands(binding.value):
                self._owned.update(_flat(self._tokens[binding.var]))
        self._use(body.body, math.inf)

    def pass_on(self, binding: relax.Binding, position: int) -> bool:
        """Whether an in-place call owns all that it overwrites, and is the last to use it.

        Its results are then owned in their turn, so each call must be asked about in order.
        """
        taken = [self._of(operand) for operand in declared_operands(binding.value).values()]
        are_spent = all(x in self._owned and self._last_use[x] == position for x in taken)
        self._owned.difference_update(taken)
        if is_tame := are_spent and len(set(taken)) == len(taken):
            self._owned.update(_flat(self._tokens[binding.var]))
        return is_tame

    def _use(self, expr: relax.Expr, position: float) -> None:
        for token in _flat(tuple(map(self._of, relax.analysis.free_vars(expr)))):
            self._last_use[token] = max(self._last_use.get(token, 0), position)

    def _of(self, expr: Any) -> Any:
        if isinstance(expr, relax.Tuple):
            return tuple(map(self._of, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self._of(expr.tuple_value)[expr.index]
        return self._tokens.get(expr) or _tokens_for(expr.ty)


def _tokens_for(ty: Any) -> Any:
    return tuple(map(_tokens_for, ty.fields)) if isinstance(ty, relax.TupleType) else object()


def _flat(tokens: Any) -> Iterator[object]:
    if isinstance(tokens, tuple):
        yield from (token for field in tokens for token in _flat(field))
    else:
        yield tokens
