"""The function of a module that is run, and the bounds that it states."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

import tvm
import tvm_ffi
from tvm import relax

from relax_fuse.errors import UsageError


def entry_of(mod: tvm.IRModule, name: str = "main") -> relax.Function:
    if not isinstance(mod, tvm.IRModule):
        raise UsageError(f"expected an IRModule, got {type(mod).__name__}")
    found = {gv.name_hint: f for gv, f in mod.functions.items() if isinstance(f, relax.Function)}
    if name not in found:
        others = f" (it has {', '.join(sorted(found))})" if found else ""
        raise UsageError(f"the module has no Relax function named {name}{others}")
    return found[name]


def renamed(mod: tvm.IRModule, names: Mapping[str, str]) -> tvm.IRModule:
    """`mod` with other names for some of its functions."""
    new = {v: tvm.ir.GlobalVar(names.get(v.name_hint, v.name_hint)) for v in mod.functions}
    for old, var in new.items():
        relax.expr._update_type(var, mod[old].ty if old.ty.is_missing() else old.ty)
    functions = {}
    for old, function in mod.functions_items():
        if "global_symbol" in function.attrs and old.name_hint in names:
            function = function.with_attr("global_symbol", names[old.name_hint])
        functions[new[old]] = tvm_ffi.structural_map(function, (tvm.ir.GlobalVar, lambda v: new[v]))
    return tvm.IRModule(functions, mod.attrs, mod.global_infos)


def as_main(mod: tvm.IRModule, name: str) -> tvm.IRModule:
    """`mod` with its function `name` called `main`, and any other `main` out of the way."""
    return renamed(mod, {"main": "inner_main", name: "main"})


def with_entry(mod: tvm.IRModule, name: str) -> tvm.IRModule:
    """`mod` with its function `name` as `main`, and without those that this does not call."""
    entry_of(mod, name)
    mod = as_main(mod, name)
    for var, function in list(mod.functions_items()):
        mod[var] = function.without_attr("global_symbol")
    mod["main"] = mod["main"].with_attr("global_symbol", "main")
    return relax.transform.DeadCodeElimination(["main"])(mod)


def stated_bounds(function: relax.Function, end: Literal["lower", "upper"]) -> dict[str, int]:
    """By the name of each symbol that has one."""
    stated = function.attrs.get(f"tir_var_{end}_bound", {})
    return {str(name): int(bound) for name, bound in stated.items()}


def stated_range(function: relax.Function, symbol: str) -> tuple[int, float]:
    """The least and the greatest value that `function` allows a symbolic extent."""
    least = stated_bounds(function, "lower").get(symbol, 0)
    most = stated_bounds(function, "upper").get(symbol, math.inf)
    if least > most:
        raise UsageError(f"the lower bound of {symbol}, {least}, is above its upper one, {most}")
    return max(least, 0), most
