"""A module's `main` as a flat list of ops, which is easy to build up and to take apart."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_fuse.bridge.entry import entry_of
from relax_fuse.bridge.updates import UPDATES_ATTRIBUTE, result_types, updates_of, with_updates

from .reference.symbols import extents_of


@dataclass(frozen=True, eq=False)
class Node:
    """`var = expr`. Neighbours with one `group` stand in a `Primitive` function of that name."""

    var: relax.Var
    expr: relax.Expr
    group: str | None = None
    is_match_cast: bool = False

    @property
    def operands(self) -> list[relax.Var]:
        return [var for var in relax.analysis.free_vars(self.expr) if not is_symbol(var)]

    @property
    def op(self) -> str | None:
        """None for a binding that only renames, packs or unpacks."""
        if isinstance(self.expr, relax.If):
            return "if"
        if not isinstance(self.expr, relax.Call):
            return None
        name = getattr(self.expr.op, "name", None) or getattr(self.expr.op, "name_hint", "call")
        return str(name).removeprefix("relax.")


@dataclass(frozen=True, eq=False)
class Graph:
    """`context` holds the other functions that the ops may call."""

    params: Sequence[relax.Var]
    nodes: Sequence[Node]
    outputs: Sequence[relax.Var]
    context: tvm.IRModule = field(default_factory=tvm.IRModule)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    is_pure: bool = True
    #: The output that each of these parameters is to hold, for as long as it is one, and fits.
    updates: Mapping[relax.Var, relax.Var] = field(default_factory=dict)

    @staticmethod
    def of(mod: tvm.IRModule) -> Graph:
        main, nodes = entry_of(mod), list[Node]()
        result = _flatten(mod, main, {}, None, nodes)
        context = mod.clone()
        del context["main"]
        attrs = {str(key): value for key, value in dict(main.attrs).items()}
        outputs = _fields(result, nodes)
        attrs.pop(UPDATES_ATTRIBUTE, None)
        is_flat = len(result_types(main)) == len(outputs)
        updates = {main.params[x]: outputs[at] for at, x in updates_of(main).items() if is_flat}
        return Graph(list(main.params), nodes, outputs, context, attrs, main.is_pure, updates)

    @property
    def ops(self) -> list[str]:
        return [node.op for node in self.nodes if node.op]

    @property
    def stale_reads(self) -> int:
        """How often a tensor is read or returned after a write in place has used it up."""
        written, count = set[relax.Var](), 0
        for node in self.nodes:
            count += len(written.intersection(node.operands))
            written.update(_overwritten(node.expr))
        return count + len(written.intersection(self.outputs))

    def pruned(self) -> Graph:
        """Without the ops and parameters that no output needs."""
        live, nodes = set(self.outputs), []
        live.update([param for param, output in self.updates.items() if output in live])
        for node in reversed(self.nodes):
            if node.var in live or node.is_match_cast or not self.is_pure:
                nodes.append(node)
                live.update(relax.analysis.free_vars(node.expr))
        params = [param for param in self.params if param in live]
        unbound = set(_unbound_symbols(params, nodes))
        for param in self.params:
            if defined := unbound.intersection(_defined_symbols([param])):
                live.add(param)
                unbound -= defined
        return replace(self, params=[p for p in self.params if p in live], nodes=nodes[::-1])

    def module(self) -> tvm.IRModule:
        """Types are inferred afresh, so this raises if an edit has left an op invalid."""
        builder = relax.BlockBuilder(self.context)
        builder.begin_scope(list(self.params))
        blocks = [list(run) for _, run in itertools.groupby(self.nodes, lambda node: node.group)]
        scope: dict[Any, Any] = {}
        bindings: list[relax.Binding] = []
        for at, block in enumerate(blocks):
            if block[0].group is not None:
                later = (var for rest in blocks[at + 1 :] for n in rest for var in n.operands)
                block = _outlined(builder, block, {*self.outputs, *later}, scope)
            bindings += _bindings(builder, block, scope)
        main = _function(builder, self.params, bindings, [scope.get(v, v) for v in self.outputs])
        main = relax.Function(main.params, main.body, None, self.is_pure)
        if updates := self._stated(main):
            main = with_updates(main, updates)
        builder.add_func(main.with_attrs({**self.attrs, "global_symbol": "main"}), "main")
        tidy = [
            relax.transform.Normalize(),
            relax.transform.ConvertToDataflow(min_size=1),
            relax.transform.DeadCodeElimination(["main"]),
        ]
        return tvm.transform.Sequential(tidy)(builder.get())

    def _stated(self, main: relax.Function) -> dict[int, int]:
        stated: dict[int, int] = {}
        for at, (output, ty) in enumerate(zip(self.outputs, result_types(main), strict=False)):
            for position, param in enumerate(self.params):
                is_meant = output.same_as(self.updates.get(param)) and param.ty.is_base_of(ty)
                if is_meant and position not in stated.values():
                    stated.setdefault(at, position)
        return stated


def is_symbol(var: relax.Var) -> bool:
    return isinstance(var.ty, tvm.ir.PrimType)


def rewritten(expr: Any, leaf: Callable[[Any], Any]) -> Any:
    """`expr` with `leaf` applied to its variables, constants and numbers, and its types dropped."""
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([rewritten(item, leaf) for item in expr.fields])
    if isinstance(expr, relax.TupleGetItem):
        return relax.TupleGetItem(rewritten(expr.tuple_value, leaf), expr.index)
    if isinstance(expr, relax.Call) and not tvm.ir.is_prim_expr(expr):
        callee = expr.op if isinstance(expr.op, tvm.ir.Op) else leaf(expr.op)
        types = [_map_variables(ty, leaf) for ty in expr.ty_args]
        return relax.Call(callee, [rewritten(arg, leaf) for arg in expr.args], expr.attrs, types)
    if isinstance(expr, relax.ShapeExpr):
        return leaf(relax.ShapeExpr([_map_variables(n, leaf) for n in expr.values]))
    if isinstance(expr, tvm.ir.Var | tvm.ir.GenericConst | tvm.ir.GlobalVar):
        return leaf(expr)
    return _map_variables(expr, leaf)


def substituted(expr: Any, scope: Mapping[Any, Any]) -> Any:
    return rewritten(expr, lambda x: scope.get(x, x) if isinstance(x, tvm.ir.Var) else x)


def _overwritten(expr: Any) -> list[Any]:
    """The operands that an in-place call gives back as results."""
    places = getattr(getattr(expr, "attrs", None), "inplace_indices", ())
    if not places:
        return []
    is_tir = expr.op.name == "relax.call_tir_inplace"
    operands = expr.args[1].fields if is_tir else list(expr.args)[1:]
    return [operands[int(at)] for at in places if at >= 0]


def _with_operand_type(expr: Any) -> Any:
    """An in-place call states the type of its result, which has to follow its operand's."""
    written = _overwritten(expr)
    if len(written) != 1 or not isinstance(expr.ty_args[0], relax.TensorType):
        return expr
    return relax.Call(expr.op, expr.args, expr.attrs, [written[0].ty])


def _map_variables(node: Any, leaf: Callable[[Any], Any]) -> Any:
    return tvm_ffi.structural_map(node, (tvm.ir.Var, leaf))


def _flatten(
    mod: tvm.IRModule, function: Any, scope: dict[Any, Any], group: str | None, nodes: list[Node]
) -> Any:
    """Adds the ops of `function` to `nodes`, and gives its result."""
    builder = relax.BlockBuilder(mod)
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        expr, is_match_cast = (
            substituted(binding.value, scope),
            isinstance(binding, relax.MatchCast),
        )
        if (callee := _primitive_callee(mod, expr)) is not None:
            name = group or f"group{len(nodes)}"
            expr = _flatten(mod, callee, _arguments(callee, expr.args), name, nodes)
        if isinstance(expr, tvm.ir.Var) and not is_match_cast:
            scope[binding.var] = expr
            continue
        ty = binding.var.ty if is_match_cast else builder.normalize(expr).ty
        scope[binding.var] = var = relax.Var(binding.var.name, ty)
        nodes.append(Node(var, expr, group, is_match_cast))
    return substituted(function.body.body, scope)


def _primitive_callee(mod: tvm.IRModule, expr: Any) -> Any:
    if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.GlobalVar):
        callee = mod[expr.op]
        if isinstance(callee, relax.Function) and "Primitive" in callee.attrs:
            return callee
    return None


def _extents(ty: Any) -> list[Any]:
    return extents_of(ty) or []


def _arguments(callee: Any, args: Sequence[Any]) -> dict[Any, Any]:
    scope = dict(zip(callee.params, args, strict=True))
    for param, arg in zip(callee.params, args, strict=True):
        for declared, extent in zip(_extents(param.ty), _extents(arg.ty), strict=False):
            if isinstance(declared, tvm.ir.Var):
                scope.setdefault(declared, extent)
    return scope


def _fields(result: Any, nodes: list[Node]) -> list[relax.Var]:
    """The variables of a result, with the tuples around them undone."""
    definition = next((node.expr for node in nodes if node.var.same_as(result)), result)
    if isinstance(definition, relax.Tuple):
        return [var for item in definition.fields for var in _fields(item, nodes)]
    if not isinstance(result, tvm.ir.Var):
        nodes.append(Node(relax.Var("result", result.ty), result))
        return [nodes[-1].var]
    return [result]


def _defined_symbols(params: Iterable[relax.Var]) -> list[relax.Var]:
    return [
        symbol
        for param in params
        for symbol in ([param] if is_symbol(param) else _extents(param.ty))
        if isinstance(symbol, tvm.ir.Var)
    ]


def _unbound_symbols(params: Sequence[relax.Var], nodes: Sequence[Node]) -> list[relax.Var]:
    found: list[relax.Var] = []
    for node in nodes:
        rewritten(node.expr, lambda x: (found.append(x), x)[1])  # type: ignore[func-returns-value]
    for var in [*params, *(node.var for node in nodes)]:
        found += relax.analysis.tir_vars_in_type(var.ty)
    defined = set(_defined_symbols(params))
    symbols = (var for var in found if isinstance(var, tvm.ir.Var) and is_symbol(var))
    return [symbol for symbol in dict.fromkeys(symbols) if symbol not in defined]


def _bindings(builder: Any, nodes: Sequence[Node], scope: dict[Any, Any]) -> list[relax.Binding]:
    bindings = []
    for node in nodes:
        expr = builder.normalize(_with_operand_type(substituted(node.expr, scope)))
        if node.is_match_cast:
            bindings.append(relax.MatchCast(node.var, expr, node.var.ty))
        else:
            scope[node.var] = relax.Var(node.var.name, expr.ty)
            bindings.append(relax.VarBinding(scope[node.var], expr))
    return bindings


def _function(builder: Any, params: Sequence[Any], bindings: list[Any], results: list[Any]) -> Any:
    result = builder.normalize(results[0] if len(results) == 1 else relax.Tuple(results))
    body = builder.normalize(relax.SeqExpr([relax.BindingBlock(bindings)], result))
    return relax.Function(params, body, result.ty)


def _outlined(builder: Any, block: list[Node], used: set[Any], scope: dict[Any, Any]) -> list[Node]:
    """Moves `block` into a function, as `FuseOps` would. Gives the nodes that call it."""
    own = {node.var for node in block}
    inputs = [v for v in dict.fromkeys(v for n in block for v in n.operands) if v not in own]
    results = [node.var for node in block if node.var in used]
    params = [relax.Var(var.name, scope.get(var, var).ty) for var in inputs]
    inner = dict(zip(inputs, params, strict=True))
    if symbols := _unbound_symbols(params, block):
        params.append(relax.Var("sizes", relax.ShapeType(symbols)))
        inputs.append(relax.ShapeExpr(symbols))
    bindings = _bindings(builder, block, inner)
    function = _function(builder, params, bindings, [inner[var] for var in results])
    function = relax.utils.copy_with_new_vars(function).with_attr("Primitive", 1)
    call = relax.Call(builder.add_func(function, block[0].group), inputs)
    if len(results) == 1:
        return [Node(results[0], call)]
    whole = relax.Var("results", relax.TupleType([var.ty for var in results]))
    fields = (Node(var, relax.TupleGetItem(whole, at)) for at, var in enumerate(results))
    return [Node(whole, call), *fields]
