"""Reads a GEMM kernel as operands, their layouts in memory, and an epilogue."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from relax_fuse.ir import dtypes
from relax_fuse.ir.conditions import all_of, any_of, conjuncts, may_be_nonzero
from relax_fuse.ir.index import Index, Var, ceil_div
from relax_fuse.ir.node import Node, Rewriter, substitute
from relax_fuse.ir.value import Op, Reduce, Value, before_widening, cast, const
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.target.options import Options

from .epilogue import staged_dtype
from .operands import LINE_BYTES, Operand, Route, route_of

#: Up to here, reading the weights takes longer than multiplying by them.
FEW_ROWS = 64


@dataclass(frozen=True)
class Problem:
    """sum over k of left[batch, m, k] * right[batch, n, k], for one or two right operands."""

    kernel: GemmKernel
    products: tuple[Reduce, ...]
    left: Operand
    rights: tuple[Operand, ...]
    #: The type in which the epilogue gets the sums: a half, if the first thing it does is round.
    sum_dtype: str
    uses_tensor_cores: bool
    #: For fp8 operands, what each is multiplied by. A scale is constant over one step of k.
    scales: tuple[Value, ...] = ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.left, *self.rights

    @property
    def dtype(self) -> str:
        return self.left.value.dtype

    @property
    def depth(self) -> int:
        """The elements of k in one step of the main loop."""
        return self.left.depth

    def routes(self, *, has_tma: bool) -> tuple[Route, ...]:
        if not self.uses_tensor_cores:
            return (Route.COMPUTED,) * len(self.operands)
        return tuple(route_of(operand, has_tma=has_tma) for operand in self.operands)

    @property
    def extents(self) -> tuple[Index, Index, Index, Index]:
        batch, m, n = (axis.extent for axis in self.kernel.axes)
        return batch, m, n, self.left.k.extent

    def few_rows(self, typical: float) -> int:
        """The most rows that a launch tuned for a `typical` M is run for, or 0 if they are many."""
        return int(min(self.extents[1].hi, FEW_ROWS)) if typical <= FEW_ROWS else 0

    @property
    def live_terms(self) -> Value:
        """Fails only for terms that change no result. Dead rows are left to the tiles."""
        used = self.kernel.conditions_of_products - {*conjuncts(self.kernel.live)}
        nonzero = any_of(may_be_nonzero(product.body) for product in self.products)
        return all_of([*used, nonzero])


def read_problem(kernel: GemmKernel, options: Options) -> Problem:
    _, m, n = kernel.axes
    products = kernel.products
    pairs = [_sides(product, m, n) for product in products]
    assert len({left for left, _ in pairs}) == 1, "the products of a pair share their left operand"
    values = [pairs[0][0], *(right for _, right in pairs)]
    sum_dtype = staged_dtype(kernel.stores, products)
    if options.hardware.has_wgmma and (split := _as_scaled_fp8(values, m, n, products[0].axis)):
        (left, *rights), scales = split
        return Problem(kernel, tuple(products), left, tuple(rights), sum_dtype, True, scales)
    tensor_dtype = tensor_core_dtype(values, options)
    # The plain loop's tiles are sized for types of 4 bytes or more. Low bits wrap alike in any.
    plain_dtype = products[0].dtype if dtypes.itemsize(products[0].dtype) >= 4 else "int32"
    left, *rights = (
        Operand.of(cast(value, tensor_dtype or plain_dtype), rows, products[0].axis)
        for value, rows in zip(values, (m, n, n), strict=False)
    )
    rights = [replace(right, is_k_major=rights[0].is_k_major) for right in rights]
    if tensor_dtype in ("float32", "int8"):  # Tensor cores transpose only halves.
        left, *rights = (replace(operand, is_k_major=True) for operand in (left, *rights))
    return Problem(kernel, tuple(products), left, tuple(rights), sum_dtype, bool(tensor_dtype))


def _sides(product: Reduce, m: Var, n: Var) -> tuple[Value, Value]:
    assert isinstance(product.body, Op) and product.body.name == "mul"
    first, second = map(Rewriter(visit=_without_hints), product.body.args)
    return (second, first) if n in first.free or m in second.free else (first, second)


def _without_hints(node: Node) -> Node:
    """Where an operand is known to be zero matters only to the range of k."""
    return node.args[1] if isinstance(node, Op) and node.name == "zero_unless" else node


def _as_scaled_fp8(
    values: list[Value], m: Var, n: Var, k: Var
) -> tuple[list[Operand], tuple[Value, ...]] | None:
    """The operands and their scales, if each is e4m3 along k, at most times a float32 scale."""
    within_step = Var("k", LINE_BYTES)
    stepped = {k: Var("step", ceil_div(k.extent, LINE_BYTES)) * LINE_BYTES + within_step}
    operands, scales = [], []
    for value, rows in zip(values, (m, n, n), strict=False):
        readings: Iterable[tuple[Value, ...]] = [(value, const(1, "float32"))]
        if isinstance(value, Op) and value.name == "mul":
            readings = (value.args, value.args[::-1])
        for data, scale in readings:
            operand = Operand.of(before_widening(data), rows, k)
            is_fp8 = value.dtype == "float32" and operand.value.dtype == "float8_e4m3fn"
            if is_fp8 and operand.is_k_major and within_step not in substitute(scale, stepped).free:
                operands.append(operand)
                scales.append(scale)
                break
    return (operands, tuple(scales)) if len(operands) == len(values) else None


def tensor_core_dtype(values: list[Value], options: Options) -> str | None:
    """A type of the tensor cores that holds all the operands exactly."""
    sources = [before_widening(value).dtype for value in values]
    if not options.hardware.has_mma:
        return None
    if values[0].dtype != "float32":
        return "int8" if values[0].dtype == "int32" and set(sources) == {"int8"} else None
    exact = (half for half in dtypes.HALVES if all(dtypes.holds(half, s) for s in sources))
    return next(exact, "float32" if options.tf32 else None)
