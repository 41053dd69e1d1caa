"""Faults that a wrong pass might leave in a graph. Each changes one op, and keeps its type."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import op

from ..graph import Graph, Node
from ..reference.bounds import is_float
from ..strays import GATHERS, SCATTERS

_SIBLINGS = (
    ("add", "subtract", "multiply", "divide", "maximum", "minimum"),
    ("floor_divide", "divide"),
    ("floor_mod", "mod"),
    ("nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.relu"),
    ("sigmoid", "tanh", "erf"),
    ("exp", "sinh", "cosh"),
    ("sin", "cos", "tan"),
    ("sqrt", "rsqrt", "log"),
    ("floor", "ceil", "round", "trunc"),
    ("abs", "negative", "square", "sign"),
    ("sum", "mean", "max", "min"),
    ("variance", "std"),
    ("argmax", "argmin"),
    ("cumsum", "cumprod"),
    ("nn.softmax", "nn.log_softmax"),
    ("nn.max_pool2d", "nn.avg_pool2d"),
    ("logical_and", "logical_or", "logical_xor"),
    ("bitwise_and", "bitwise_or", "bitwise_xor"),
)
_MASK_SIBLINGS = (
    ("less", "less_equal"),
    ("greater", "greater_equal"),
    ("equal", "greater_equal", "less_equal"),
    ("not_equal", "less", "greater"),
    ("tril", "triu"),
)
_FOLDS = ("sum", "mean", "max", "min", "matmul", "variance", "std", "nn.softmax")


@dataclass(frozen=True)
class _Site:
    """A call that gives a tensor, and the tensors that exist before it."""

    node: Node
    earlier: list[relax.Var]

    @property
    def args(self) -> list[Any]:
        return list(self.node.expr.args)

    @property
    def dtype(self) -> str:
        return str(self.node.var.ty.dtype)

    def with_arg(self, position: int, arg: Any) -> relax.Call:
        call, args = self.node.expr, self.args
        args[position] = arg
        return relax.Call(call.op, args, call.attrs, call.ty_args)

    def attr(self, name: str) -> Any:
        return getattr(self.node.expr.attrs, name, None)

    def with_attr(self, name: str, value: Any) -> relax.Call:
        call = self.node.expr
        info = type(call.attrs).__tvm_ffi_type_info__
        fields = {field.name: getattr(call.attrs, field.name) for field in info.fields}
        attrs = tvm.ir.make_node(info.type_key, **fields | {name: value})
        return relax.Call(call.op, call.args, attrs, call.ty_args)


#: What is wrong, in words, and what the op becomes.
Edits = Iterator[tuple[str, Any]]


def _constant(value: Any, dtype: Any) -> relax.Expr:
    return relax.const(tvm.runtime.tensor(np.asarray(value).astype(str(dtype))))


def _constants(site: _Site) -> Edits:
    for at, arg in enumerate(site.args):
        if isinstance(arg, tvm.ir.GenericConst) and str(arg.ty.dtype) != "bool":
            old = arg.value.numpy().astype("float64")
            news = {"times 1.1": old * 1.1, "halved": old / 2, "plus 1": old + 1}
            for how, new in news.items():
                yield f"constant {how}", site.with_arg(at, _constant(new, arg.ty.dtype))
    for name in ("epsilon", "alpha", "beta", "pad_value"):
        if isinstance(old := site.attr(name), float):
            yield f"{name} times 10", site.with_attr(name, old * 10)
            yield f"{name} zeroed", site.with_attr(name, 0.0)
    if is_float(site.dtype):
        for factor in (1.02, 1.1):
            yield f"scaled by {factor}", op.multiply(site.node.expr, _constant(factor, site.dtype))


def _operands(site: _Site) -> Edits:
    if len(site.args) == 2:
        yield (
            "operands swapped",
            relax.Call(site.node.expr.op, site.args[::-1], site.node.expr.attrs),
        )
    for at, arg in enumerate(site.args):
        if isinstance(arg.ty, relax.TensorType):
            yield f"replaced by operand {at}", arg
            alike = (x for x in site.earlier[::-1] if tvm_ffi.structural_equal(x.ty, arg.ty))
            if (other := next((x for x in alike if not x.same_as(arg)), None)) is not None:
                yield f"operand {at} is {other.name}", site.with_arg(at, other)


def _siblings(site: _Site, families: tuple[tuple[str, ...], ...]) -> Edits:
    for name in (n for family in families if site.node.op in family for n in family):
        if name != site.node.op:
            callee = tvm.ir.Op.get(f"relax.{name}")
            yield f"became {name}", relax.Call(callee, site.args, site.node.expr.attrs)


def _ops(site: _Site) -> Edits:
    yield from _siblings(site, _SIBLINGS)
    if not is_float(site.dtype) or not site.args:
        return
    # Spellings that are right for everyday values.
    name, (x, *rest), zero = site.node.op, site.args, _constant(0, site.dtype)
    if name in ("nn.relu", "maximum"):
        other = rest[0] if rest else zero
        yield "NaN swallowed", op.where(op.greater(x, other), x, other)
    elif name == "nn.softmax":
        yield "maximum not subtracted", op.exp(x) / op.sum(op.exp(x), site.attr("axis"), True)
    elif name == "sigmoid":
        yield "spelt with exp(x)", op.exp(x) / (op.exp(x) + _constant(1, site.dtype))
    elif name in ("max", "nn.max_pool2d"):
        yield "starts from 0", op.maximum(site.node.expr, zero)
    elif name == "variance":
        axes = site.attr("axis"), site.attr("keepdims")
        yield "taken in one pass", op.mean(x * x, *axes) - op.square(op.mean(x, *axes))
    elif site.dtype in ("float32", "bfloat16") and name in _FOLDS:
        yield "stored as float16", op.astype(op.astype(site.node.expr, "float16"), site.dtype)


def _axes(site: _Site) -> Edits:
    rank = site.node.var.ty.ndim
    for axis in range(rank):
        yield f"axis {axis} reversed", op.flip(site.node.expr, axis)
        if axis:
            order = [*range(axis - 1), axis, axis - 1, *range(axis + 1, rank)]
            yield f"axes {axis - 1} and {axis} swapped", op.permute_dims(site.node.expr, order)
    if (old := site.attr("axis")) is not None:
        for axis in range(max(getattr(site.args[0].ty, "ndim", 0), 0)):
            yield (
                f"along axis {axis}",
                site.with_attr("axis", axis if isinstance(old, int) else [axis]),
            )
    if site.node.op == "permute_dims":
        yield "reshaped, not transposed", op.reshape(site.args[0], site.node.var.ty.shape)
    if (padding := site.attr("padding")) is not None:
        first, *rest = map(int, padding)
        rest[len(rest) // 2] -= 1
        yield "padding moved", site.with_attr("padding", [first + 1, *rest])


def _masks(site: _Site) -> Edits:
    yield from _siblings(site, _MASK_SIBLINGS)
    if site.node.op in ("tril", "triu"):
        for step in (1, -1):
            yield f"diagonal moved by {step}", site.with_arg(1, site.args[1] + step)
    elif site.node.op == "where":
        condition, first, second = site.args
        yield "sides swapped", op.where(condition, second, first)
        yield "always true", site.with_arg(0, op.ones_like(condition))
        yield "always false", site.with_arg(0, op.zeros_like(condition))
        if condition.ty.ndim:
            yield "last column masked", site.with_arg(0, _zeroed_past(condition, condition.ty, -1))
    elif site.attr("causal_mask") is not None:
        yield "not causal", site.with_attr("causal_mask", None)
        yield "given a window", site.with_attr("window_size", tirx.IntImm("int32", 8))


def _indices(site: _Site) -> Edits:
    if site.node.op not in (*GATHERS, *SCATTERS):
        return
    if isinstance((ids := site.args[1]).ty, relax.TensorType):
        zero, one, two = (_constant(n, ids.ty.dtype) for n in range(3))
        wrong = {
            "negative index clamped": op.maximum(ids, zero),
            "index loses its sign": op.abs(ids),
            "index less 1": op.subtract(ids, one),
            "index made even": op.multiply(op.floor_divide(ids, two), two),
            "index cut to 8 bits": op.astype(op.astype(ids, "int8"), ids.ty.dtype),
            "index dropped": op.zeros_like(ids),
        }
        yield from ((how, site.with_arg(1, new)) for how, new in wrong.items())
    for name, values in (("mode", ("clip", "wrap")), ("reduction", ("update", "add"))):
        if site.attr(name) is not None:
            yield from ((f"{name} is {value}", site.with_attr(name, value)) for value in values)


def _zeroed_past(x: Any, ty: Any, axis: int, limit: int | None = None) -> relax.Expr:
    """As if too few blocks were launched. By default only the last position is lost."""
    places = op.arange(0, ty.shape[axis], 1, "int64")
    if limit is None:
        is_kept = op.greater(op.flip(places, 0), _constant(0, "int64"))
    else:
        is_kept = op.less(places, _constant(limit, "int64"))
    for _ in range(ty.ndim - 1 - axis % ty.ndim):
        is_kept = op.expand_dims(is_kept, -1)
    return op.where(is_kept, x, _constant(0, ty.dtype))


def _bounds(site: _Site) -> Edits:
    if site.node.op == "clip":
        x, least, greatest = site.args
        yield "no upper bound", op.maximum(x, _constant(least.value, site.dtype))
        yield "no lower bound", op.minimum(x, _constant(greatest.value, site.dtype))
        yield "upper bound plus 1", site.with_arg(2, greatest + 1)
    ty = site.node.var.ty
    for axis, extent in enumerate(ty.shape):
        yield f"last of axis {axis} lost", _zeroed_past(site.node.expr, ty, axis)
        for limit in (32, 128, 256, 1024):
            if not isinstance(extent, tirx.IntImm) or extent.value > limit:
                lost = _zeroed_past(site.node.expr, ty, axis, limit)
                yield f"axis {axis} lost past {limit}", lost
    if site.node.op in _FOLDS and (x := site.args[0]).ty.ndim:
        yield "last term lost", site.with_arg(0, _zeroed_past(x, x.ty, -1))


FAMILIES: dict[str, Callable[[_Site], Edits]] = {
    "constant": _constants,
    "operand": _operands,
    "op": _ops,
    "axis": _axes,
    "mask": _masks,
    "index": _indices,
    "bound": _bounds,
}


def _sites(graph: Graph) -> Iterator[_Site]:
    earlier = list(graph.params)
    for node in graph.nodes:
        is_op = isinstance(node.expr, relax.Call) and isinstance(node.expr.op, tvm.ir.Op)
        has_shape = isinstance(node.var.ty, relax.TensorType) and node.var.ty.shape is not None
        if is_op and has_shape and not str(node.op).startswith("call_"):
            yield _Site(node, list(earlier))
        earlier.append(node.var)


def _spelt_out(node: Node, expr: Any) -> list[Node]:
    """Nodes that give `node`'s variable the value of `expr`; none if that has another type."""
    builder, nodes = relax.BlockBuilder(), list[Node]()

    def bound(inner: Any) -> Any:
        if not isinstance(inner, relax.Call) or tvm.ir.is_prim_expr(inner):
            return inner
        call = relax.Call(inner.op, [bound(arg) for arg in inner.args], inner.attrs, inner.ty_args)
        var = relax.Var(f"{node.var.name}_{len(nodes)}", builder.normalize(call).ty)
        nodes.append(Node(var, call, node.group))
        return var

    try:
        result = bound(expr)
    except (RuntimeError, TypeError, ValueError):
        return []  # As with swapped operands of a product, an op refuses it.
    fits = relax.analysis.type_base_check(node.var.ty, result.ty)
    if fits != relax.analysis.BaseCheckResult.PASS or tvm_ffi.structural_equal(expr, node.expr):
        return []
    return [*nodes, replace(node, expr=result)]


def graph_mutants(mod: tvm.IRModule, rng: random.Random) -> Iterator[tuple[str, str, tvm.IRModule]]:
    """Each with its family and its fault, in a random order in which the families take turns."""
    graph = Graph.of(mod)
    sites = list(_sites(graph))

    def of_family(family: str) -> Iterator[tuple[str, str, tvm.IRModule]]:
        edits = [(site.node, *edit) for site in sites for edit in FAMILIES[family](site)]
        for node, how, expr in rng.sample(edits, len(edits)):
            if new := _spelt_out(node, expr):
                nodes = [each for old in graph.nodes for each in (new if old is node else [old])]
                if not (mutant := replace(graph, nodes=nodes)).stale_reads:
                    yield family, f"{node.var.name} = {node.op}: {how}", mutant.module()

    yield from in_turns([of_family(family) for family in FAMILIES], rng)


def in_turns(streams: list[Iterator[Any]], rng: random.Random) -> Iterator[Any]:
    """An item of each stream that has one left, in a random order, and so on."""
    while streams:
        for stream in rng.sample(streams, len(streams)):
            if (item := next(stream, None)) is None:
                streams.remove(stream)
            else:
                yield item
