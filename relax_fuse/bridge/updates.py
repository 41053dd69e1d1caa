"""The attribute by which a function says that results must end up in its parameters' storage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm import relax, tirx

from relax_fuse.errors import UsageError

#: For each result, the position of the parameter that it is stored in, or -1.
UPDATES_ATTRIBUTE = "relax_fuse.inplace_indices"


def with_updates(function: relax.Function, updates: Mapping[int, int | str]) -> relax.Function:
    """`function`, made to leave each of these results in the parameter given for it.

    A result is named by its position, and a parameter by its position or its name.
    """
    if not isinstance(function, relax.Function):
        raise UsageError(f"expected a Relax function, got {type(function).__name__}")
    places = [-1] * len(result_types(function))
    for result, param in updates.items():
        if result not in range(len(places)):
            raise UsageError(f"there is no result {result!r}: the function has {len(places)}")
        found = [at for at, x in enumerate(function.params) if param in (at, x.name)]
        if len(found) != 1:
            raise UsageError(f"the function has {len(found) or 'no'} parameters {param!r}")
        places[result] = found[0]
    function = function.with_attr(UPDATES_ATTRIBUTE, places)
    updates_of(function)
    return function


def updates_of(function: relax.Function) -> dict[int, int]:
    """The position of each result that is stored in a parameter, with the parameter's."""
    if UPDATES_ATTRIBUTE not in function.attrs:
        return {}
    types, places = result_types(function), _positions(function.attrs[UPDATES_ATTRIBUTE])
    if places is None or len(places) != len(types):
        raise UsageError(
            f"{UPDATES_ATTRIBUTE} must list {len(types)} integers, one for each result"
        )
    updates = {result: at for result, at in enumerate(places) if at != -1}
    for result, at in updates.items():
        if at not in range(len(function.params)):
            raise UsageError(f"{UPDATES_ATTRIBUTE}: the function has no parameter {at}")
        param = function.params[at]
        if places.index(at) != result:
            raise UsageError(f"{UPDATES_ATTRIBUTE}: two results cannot both be in {param.name}")
        if not _may_hold(param.ty, types[result]):
            raise UsageError(
                f"{UPDATES_ATTRIBUTE}: result {result}, {types[result]}, cannot be stored in "
                f"{param.name}, {param.ty}; they must be tensors of one shape and dtype"
            )
    return updates


def result_types(function: relax.Function) -> list[Any]:
    ty = function.body.ty
    return list(ty.fields) if isinstance(ty, relax.TupleType) else [ty]


def _positions(stated: Any) -> list[int] | None:
    is_list = hasattr(stated, "__len__") and not isinstance(stated, Mapping)
    if is_list and all(isinstance(at, int | tirx.IntImm) for at in stated):
        return list(map(int, stated))
    return None


def _may_hold(param: Any, result: Any) -> bool:
    """Symbolic extents that may differ are compared as the function runs."""
    if not all(isinstance(ty, relax.TensorType) and ty.dtype for ty in (param, result)):
        return False
    if str(param.dtype) != str(result.dtype) or param.ndim != result.ndim or param.ndim < 0:
        return False
    shapes = (getattr(ty.shape, "values", None) or () for ty in (param, result))
    known = (
        pair for pair in zip(*shapes, strict=False) if all(isinstance(n, tirx.IntImm) for n in pair)
    )
    return all(ours.value == theirs.value for ours, theirs in known)
