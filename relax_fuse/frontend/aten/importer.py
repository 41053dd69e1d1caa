"""TVM's importer, with our converters in place of those that are missing or wrong.

Whichever converter runs, its result is held to the dtype and the shape that PyTorch traced.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch._decomp import get_decompositions
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from ...errors import UsageError
from ..extents import shape_of
from ..failures import one_line
from ..limits import with_limits
from . import elementwise, indexing, layers, products, reductions  # noqa: F401  They fill CONVERTERS.
from .constants import Constants, to_tvm
from .fast_paths import DECOMPOSITIONS
from .op import CONVERTERS, Op, Unsupported, dtype_name
from .sizes import Sizes, UnknownSize

aten = torch.ops.aten

#: TVM gives these other values than PyTorch does, and they are refused.
_REFUSED = (
    *("bernoulli.p", "exponential.default", "randn.default", "randn_like.default"),
    *("_native_batch_norm_legit_functional.default", "_upsample_bilinear2d_aa.default"),
)
#: Likewise, but PyTorch can spell these in other ops.
_DECOMPOSED = (
    aten.elu.default,
    aten.grid_sampler_2d.default,
    aten.linalg_vector_norm.default,
    aten.upsample_bilinear2d.vec,
    aten.upsample_nearest2d.vec,
)
#: Python's arithmetic on floats that follow from sizes. Each becomes a float64 scalar.
_ON_FLOATS: dict[str, Callable[..., relax.Expr]] = {
    "sym_float": lambda x: x,
    "neg": relax.op.negative,
    "add": relax.op.add,
    "sub": relax.op.subtract,
    "mul": relax.op.multiply,
    "truediv": relax.op.divide,
    "pow": relax.op.power,
    "_sym_sqrt": relax.op.sqrt,
}


def decompositions() -> dict[Any, Any]:
    """Core ATen, but for attention, which PyTorch would turn into float32 products."""
    table = torch.export.default_decompositions()
    for overload in list(table.keys()):
        if "scaled_dot_product" in overload.__name__ and overload.__name__ in CONVERTERS:
            del table[overload]
    table.update({**get_decompositions(_DECOMPOSED), **DECOMPOSITIONS})
    return table


def import_graph(
    module: GraphModule,
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    *,
    weights: Mapping[Node, torch.Tensor] | None = None,
    buffers: Mapping[Node, torch.Tensor] | None = None,
    ranges: Mapping[Any, Any] | None = None,
) -> tvm.IRModule:
    """A module whose `main` computes `outputs` from `inputs`.

    The other placeholders become constants. What follows from `buffers` alone is worked out now.
    `ranges` are an export's `range_constraints`, which `main` will check.
    """
    with unset_fake_temporarily():
        held = {
            node: value
            for node in module.graph.find_nodes(op="get_attr")
            if isinstance(value := operator.attrgetter(node.target)(module), torch.Tensor)
        }
        known = {node: value.cpu() for node, value in {**held, **(buffers or {})}.items()}
        importer = _Importer(Constants(module.graph, known))
        mod = importer.run(module, inputs, outputs, {**known, **(weights or {})})
        return with_limits(mod, [] if ranges is None else list(importer.sizes.limits(ranges)))


class _Importer(ExportedProgramImporter):
    def __init__(self, constants: Constants) -> None:
        super().__init__()
        self._constants, self.sizes = constants, Sizes()
        self._shared: dict[relax.Expr, relax.Var] = {}
        self._stock = {name: f for name, f in self.convert_map.items() if name not in _REFUSED}
        self.update_convert_map(dict.fromkeys([*self._stock, *CONVERTERS], self._convert))

    def run(
        self,
        module: GraphModule,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        tensors: Mapping[Node, torch.Tensor],
    ) -> tvm.IRModule:
        self._refuse_unknown_ops(module)
        params = {node: self._declare(node) for node in inputs}
        self.env.update(params)
        _refuse_unbound_sizes(list(params.values()))
        # Tied weights stay one constant.
        shared = {id(tensor): relax.const(to_tvm(tensor.cpu())) for tensor in tensors.values()}
        self.env.update({node: shared[id(tensor)] for node, tensor in tensors.items()})

        self.block_builder = builder = relax.BlockBuilder()
        is_pure = not self._has_assert_async(module)
        is_dataflow = is_pure and not self._has_cond_op(module.graph.nodes)
        problem = None
        with builder.function("main", list(params.values()), pure=is_pure):
            with builder.dataflow() if is_dataflow else contextlib.nullcontext():
                try:
                    results = self._translate(module, outputs)
                except UsageError as error:
                    # A builder that is left unfinished complains when it is freed.
                    problem, results = error, []
                result = results[0] if len(results) == 1 else relax.Tuple(results)
                result = builder.emit_output(result) if is_dataflow else result
            builder.emit_func_output(result)
        if problem:
            raise problem
        return relax.transform.DeadCodeElimination()(builder.get())

    def _refuse_unknown_ops(self, module: GraphModule) -> None:
        unknown = {
            str(node.target) if hasattr(node.target, "_schema") else node.target.__name__
            for node in _calls(module)
            if node.target.__name__ not in {*CONVERTERS, *self._stock}
            and not self._constants.is_folded(node)
            and not _is_float_arithmetic(node)
            and not isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
        }
        if unknown:
            raise UsageError(f"these PyTorch ops cannot be imported: {', '.join(sorted(unknown))}")

    def _declare(self, node: Node) -> relax.Var:
        example = node.meta["val"]
        for axis, size in enumerate(example.shape):
            self.sizes.declare(size, f"{node.name}_{axis}")
        if example.is_complex():
            raise UsageError(f"input {node.name} is complex, and Relax has no complex numbers")
        shape = self.sizes.shape(example.shape)
        return relax.Var(node.name, relax.TensorType(shape, dtype_name(example.dtype)))

    def _translate(self, module: GraphModule, outputs: Sequence[Node]) -> list[relax.Expr]:
        for node in module.graph.nodes:
            if node in self.env or node.op == "output":
                continue
            if node.op == "get_attr":
                self.env[node] = getattr(module, node.target)
            elif node.users or node.op == "call_function":
                self.env[node] = self._convert(node)
        return [self.env[node] for node in outputs]

    def _convert(self, node: Node) -> Any:
        try:
            return self._value(node)
        except UsageError:
            raise
        except Exception as error:
            is_ours = isinstance(error, Unsupported | UnknownSize)
            reason = str(error) if is_ours else f"{type(error).__name__}: {one_line(error)}"
            raise UsageError(f"{node.target} ({node.name}) cannot be imported: {reason}") from error

    def _value(self, node: Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.SymBool):
            return None if _only_asserted(node) else self._stock[node.target.__name__](node)
        if isinstance(example, torch.SymInt):
            try:
                return self.sizes.extent(example)
            except UnknownSize:
                # It may be data, which TVM reads at run time.
                if node.op == "call_function" and node.target.__name__ not in self._stock:
                    raise
        if node.op == "placeholder":
            if not isinstance(example, bool | int | float | str | None):
                raise Unsupported("an input is neither a tensor nor the size of one")
            return example
        if self._constants.is_folded(node):
            return relax.const(to_tvm(self._constants.value(node)))
        if node.target is aten._assert_scalar.default and self.env[node.args[0]] is None:
            return None

        op = Op(node, self.block_builder, self.sizes, self._constants, self._shared)
        args, kwargs = self.retrieve_args(node), self._retrieve_args(dict(node.kwargs))
        if _is_float_arithmetic(node):
            floats = (op.cast(number, "float64") for number in args)
            return op.cast(_ON_FLOATS[node.target.__name__](*floats), "float64")
        result = NotImplemented
        if node.target is operator.getitem and isinstance(args[0], list):
            if args[1] >= len(args[0]):
                if node.users:
                    raise Unsupported(f"only the first result of {node.args[0].target} is computed")
                return None
            result = args[0][args[1]]
        elif converter := CONVERTERS.get(node.target.__name__):
            result = converter(op, *args, **kwargs)
        if result is NotImplemented:
            for argument in node.all_input_nodes:
                # TVM's converters take a constant for a scalar.
                if isinstance(self.env[argument], tvm.ir.GenericConst):
                    self.env[argument] = op.emit(self.env[argument])
            result = self._stock[node.target.__name__](node)
        return _as_traced(op, result) if isinstance(example, torch.Tensor) else result


def _refuse_unbound_sizes(params: Sequence[relax.Var]) -> None:
    bound = {n for param in params for n in relax.analysis.definable_tir_vars_in_type(param.ty)}
    for param in params:
        if not bound.issuperset(relax.analysis.tir_vars_in_type(param.ty)):
            raise UsageError(
                f"input {param.name} has an axis that is derived from a Dim, and no input has that "
                "Dim itself: use Dim.DYNAMIC for the axis"
            )


def _as_traced(op: Op, result: relax.Expr) -> relax.Expr:
    result = op.cast(result, op.dtype)
    if not isinstance(result.ty.shape, relax.ShapeExpr):
        with contextlib.suppress(UnknownSize):
            return op.builder.match_cast(result, relax.TensorType(op.shape, op.dtype))
        return result
    ours, theirs = shape_of(result), list(op.example.shape)
    pairs = [pair for pair in zip(ours, theirs, strict=False) if set(map(type, pair)) == {int}]
    if len(ours) != len(theirs) or any(a != b for a, b in pairs):
        raise Unsupported(f"TVM gives it the shape {ours}, and PyTorch {theirs}")
    return result


def _is_float_arithmetic(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymFloat) and node.target.__name__ in _ON_FLOATS


def _only_asserted(node: Node) -> bool:
    return all(
        user.target is aten._assert_scalar.default
        or (isinstance(user.meta.get("val"), torch.SymBool) and _only_asserted(user))
        for user in node.users
    )


def _calls(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")
