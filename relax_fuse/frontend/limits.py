"""Makes an imported function refuse, on the host, the sizes that its graph does not hold for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_fuse.bridge.sizes import spell_extent
from relax_fuse.errors import UsageError
from relax_fuse.lower.kernel_calls import refusing

from .extents import is_provable, symbols_in, wide

#: Ops whose result holds the numbers of their first operand.
_SAME_NUMBERS = ("relax.reshape", "relax.expand_dims", "relax.broadcast_to", "relax.astype")


@dataclass(frozen=True)
class Limit:
    """The range of a symbolic `size`, ends included. `reason` finishes the error's sentence."""

    size: Any
    least: Any | None
    most: Any | None
    reason: str

    @property
    def holds(self) -> Any:
        above = [] if self.least is None else [self.size >= wide(self.least)]
        below = [] if self.most is None else [self.size <= wide(self.most)]
        return tirx.all(*above, *below)

    def rule(self, main: relax.Function) -> str:
        least, most = spell_extent(self.least), spell_extent(self.most)
        if self.least is None or self.most is None:
            span = f"at most {most}" if self.least is None else f"at least {least}"
        else:
            span = least if least == most else f"from {least} to {most}"
        return f"{_describe(main, self.size)} must be {span}"


@dataclass(frozen=True)
class Condition:
    """Anything else that must hold of the sizes."""

    holds: Any
    reason: str

    def rule(self, main: relax.Function) -> str:
        names = (f"{n.name} is {_describe(main, n)}" for n in symbols_in(self.holds))
        return f"{spell_extent(self.holds)} must hold ({', '.join(names)})"


def with_limits(mod: tvm.IRModule, limits: Sequence[Limit | Condition]) -> tvm.IRModule:
    """`main` first checks `limits`, and that no table of positions is too short."""
    main, mod = mod["main"], mod.clone()
    given = {symbol for p in main.params for symbol in relax.analysis.tir_vars_in_type(p.ty)}
    checks: dict[str, relax.Binding] = {}
    attrs: dict[str, Any] = {"relax.force_pure": True} if main.is_pure else {}
    for limit in [*limits, *_position_limits(main)]:
        symbols = symbols_in(limit.holds)
        if is_provable(limit.holds) or not given.issuperset(symbols):
            continue
        rule = limit.rule(main)
        if not symbols:
            raise UsageError(f"{rule}, {limit.reason}")
        if rule in checks:
            continue
        name = re.sub(r"\W+", "_", f"require{len(checks)} {rule}", flags=re.ASCII)
        mod[name] = _raising(name, f"{rule}, {limit.reason}")
        # Called by name and only on failure, it is no kernel to a report or to the reference.
        # Its symbolic argument keeps it out of CUDA graphs.
        nothing = relax.Tuple([])
        refuse = relax.Call(relax.ExternFunc(name), symbols[:1], ty_args=[nothing.ty])
        checks[rule] = relax.VarBinding(
            relax.Var("checked"), relax.If(limit.holds, nothing, refuse)
        )
        # For the checker's choice of sizes. TVM would allocate for an upper bound at every call.
        if (
            isinstance(limit, Limit)
            and isinstance(limit.least, int)
            and limit.size.same_as(symbols[0])
        ):
            least = attrs.setdefault("tir_var_lower_bound", {})
            least[limit.size.name] = max(limit.least, least.get(limit.size.name, 0))
    if not checks:
        return mod
    blocks = [relax.BindingBlock(list(checks.values())), *main.body.blocks]
    body = relax.SeqExpr(blocks, main.body.body)
    main = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    mod["main"] = main.with_attrs(attrs)
    return relax.transform.Normalize()(mod)


def _raising(name: str, message: str) -> tirx.PrimFunc:
    """TVM's `assert_op` is Python, which a library that runs on the runtime alone lacks."""
    body = refusing(tirx.const(False), message)
    attrs = {"global_symbol": name, "tirx.is_host_func": True, "tirx.is_scheduled": True}
    return tirx.PrimFunc([tirx.Var("size", "int64")], body).with_attr(attrs)


def _describe(main: relax.Function, size: Any) -> str:
    for param in main.params:
        shape = getattr(param.ty, "shape", None)
        for axis, extent in enumerate(shape.values if isinstance(shape, relax.ShapeExpr) else ()):
            if tvm_ffi.structural_equal(extent, size):
                return f"axis {axis} of input {param.name}"
    return f"the size {spell_extent(size)}"


def _position_limits(main: relax.Function) -> Iterator[Limit]:
    """An export bounds a length by a table that is sliced, but not by one indexed by a range."""
    values = {b.var: b.value for block in main.body.blocks for b in block.bindings}

    def count_up(expr: Any) -> tuple[Any, int] | None:
        """The length and the start of the range that `expr` holds."""
        call: Any = values.get(expr)
        if isinstance(call, relax.Var):
            return count_up(call)
        name = getattr(getattr(call, "op", None), "name", None)
        if name == "relax.arange":
            start, end, step = call.args
            return (end, 0) if is_provable(tirx.all(start == 0, step == 1)) else None
        if name == "relax.astype" and str(call.ty.dtype) not in ("int32", "int64"):
            return None
        found = count_up(call.args[0]) if name in (*_SAME_NUMBERS, "relax.add") else None
        if found is None or name != "relax.add":
            return found
        offset = call.args[1]
        is_number = isinstance(offset, tvm.ir.GenericConst) and offset.value.numel() == 1
        return (found[0], found[1] + int(offset.value.numpy().item())) if is_number else None

    for call in values.values():
        if getattr(getattr(call, "op", None), "name", None) != "relax.take":
            continue
        if call.attrs.mode == "clip":  # It is meant to reach past the end.
            continue
        table, positions = call.args[0].ty.shape, count_up(call.args[1])
        if positions and isinstance(table, relax.ShapeExpr) and symbols_in(positions[0]):
            (length, start), rows = positions, table.values[int(call.attrs.axis or 0)]
            most = tvm.sym.Analyzer().simplify(rows - start)
            yield Limit(length, None, most, f"as it indexes a table of {spell_extent(rows)} rows")
