"""Attention: the op, and the roundings that move when its steps are one kernel."""

import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from . import functions
from .arithmetic import add, divide, multiply
from .bounds import Array, Bounded, epsilon, is_float, rearrange
from .hidden_keys import Compute
from .norms import exponentials
from .reductions import accumulate, step, sum_of_products, total
from .registry import Kind, Site
from .steps import Perform, Step, inner_step
from .trees import leaves

ATTENTION_OPS = ("nn.attention", "nn.attention_bias")
#: Within attention's kernel, the error of a tanh that caps a score: 2 float32 ulp of its range.
_CAP_ERROR = 2.0**-22
#: A running base may lag its row's peak until a term reaches 2^3.
_LAG = 3 * math.log(2)
#: A larger base must be subtracted before a score is scaled, as its rounding would grow with it.
_LARGEST_FOLDED_BASE = 1024 * math.log(2)
_EXPONENTIALS = ("exp", "nn.softmax")
_MOST_STEPS_TO_WEIGHTS = 32


def _product(a: Bounded, b: Bounded) -> Bounded:
    return sum_of_products(np.matmul, a, b, a.shape[-1])


def _weights(scores: Bounded) -> Bounded:
    # A row that is masked throughout attends to nothing.
    is_blind = np.all(scores.hi == -np.inf, -1, keepdims=True)
    scores = scores.map(lambda x: np.where(is_blind, 0.0, x))
    terms = exponentials(scores, -1)
    weights = step(divide(terms, step(total(terms, (-1,)))))
    is_zero = is_blind | ((terms.hi == 0) & (weights.value == 0))
    return weights.map(lambda x: np.where(is_zero, 0.0, x))


def _visible(attrs: Any, rows: int, columns: int) -> Bounded:
    offset = 0 if attrs.causal_mask == "TopLeft" else abs(rows - columns)
    visible = np.tri(rows, columns, offset, dtype=bool)
    if attrs.window_size is not None:
        visible &= ~np.tri(rows, columns, offset - int(attrs.window_size), dtype=bool)
    return Bounded.exactly(visible, "bool")


def _masked(visible: Bounded, scores: Bounded) -> Bounded:
    return rearrange(lambda x: np.where(visible.value, x, -np.inf), scores)


def attend(
    perform: Perform, attrs: Any, operands: tuple[Bounded, ...], visible: Bounded | None = None
) -> Bounded:
    """Operands are (batch, position, head, feature); keys and values may have fewer heads."""
    do = partial(inner_step, perform)

    def permuted(x: Bounded, *axes: int) -> Bounded:
        def move(x: Bounded) -> Bounded:
            return x.map(lambda v: v.transpose(axes))

        return do("permute_dims", Kind.MOVE, move, (x,), [x.shape[a] for a in axes], axes=axes)

    def by_head(x: Bounded, *axes: int) -> Bounded:
        copies = heads // x.shape[2]

        def move(x: Bounded) -> Bounded:
            return x.map(lambda v: np.repeat(v, copies, 2))

        shape = (*x.shape[:2], heads, x.shape[3])
        return permuted(do("repeat", Kind.MOVE, move, (x,), shape) if copies > 1 else x, *axes)

    q, k, v, *bias = operands
    if attrs.window_size is not None and attrs.causal_mask is None:
        raise ValueError("a window needs a causal mask")
    batch, rows, heads, width = q.shape
    shape = (batch, heads, rows, k.shape[1])
    factor = width**-0.5 if attrs.scale is None else float(attrs.scale.value)
    scale = step(step(Bounded.exactly(factor, q.dtype)))

    def scaled(q: Bounded, k: Bounded) -> Bounded:
        return step(multiply(step(_product(q, k)), scale))

    pair = by_head(q, 0, 2, 1, 3), by_head(k, 0, 2, 3, 1)
    scores = do("matmul", Kind.ACCUMULATE, scaled, pair, shape)
    if bias:
        scores = do("add", Kind.POINTWISE, lambda *xs: step(add(*xs)), (scores, *bias), shape)
    if visible is None and attrs.causal_mask is not None:
        visible = _visible(attrs, *shape[2:])
    if visible is not None:
        scores = do("where", Kind.MOVE, _masked, (visible, scores), shape)
    pair = (
        do("nn.softmax", Kind.NORMALISE, _weights, (scores,), shape, axis=-1),
        by_head(v, 0, 2, 1, 3),
    )
    mixed = do("matmul", Kind.ACCUMULATE, _product, pair, (*shape[:3], v.shape[3]))
    return permuted(mixed, 0, 2, 1, 3)


@accumulate(*ATTENTION_OPS)
def _attention(site: Site, *operands: Bounded) -> Bounded:
    return attend(lambda inner, _: inner.compute(inner.operands), site.attrs, operands)


def rounded_anywhere(rounded: Bounded, unrounded: Bounded) -> Bounded:
    """Also allows what rounding at another scale would give: any error of half a unit."""
    if not is_float(rounded.dtype):
        return rounded
    underflow = functions.underflow(rounded.dtype) * (unrounded.magnitude > 0)
    moved = unrounded.widened(underflow, epsilon(rounded.dtype) / 2)
    return rounded.including(moved.lo).including(moved.hi)


# Between a softmax's exponentials and the product that they weigh, besides moves.
_SCALINGS = ("astype", "multiply", "divide")


def moved_roundings(
    product: Step, producers: Mapping[Bounded, Step], readers: Mapping[Bounded, list[Step]]
) -> set[Bounded]:
    """The values that are rounded at another scale if `product` is fused with a softmax before it.

    Such a kernel rounds exp(s - m) for a running maximum m, adds up in float32, and divides last.
    """
    if product.op not in ("matmul", "einsum") or product.prim_func or product.is_inner:
        return set()

    def back(x: Bounded, ends: tuple[str, ...], depth: int = 8) -> list[Step]:
        """The steps from one among `ends` to `x`."""
        source = producers.get(x)
        if source is None or source.prim_func is not None or not depth or not is_float(x.dtype):
            return []
        if source.op in ends:
            return [source]
        if source.op not in _SCALINGS and source.kind is not Kind.MOVE:
            return []
        carried = (y for y in leaves(source.operands) if y.value.size >= x.value.size)
        path = next(filter(None, (back(y, ends, depth - 1) for y in carried)), [])
        return [*path, source] if path else []

    def ahead(x: Bounded, through: tuple[str, ...]) -> list[Step]:
        steps = [s for s in readers.get(x, ()) if s.op in through and s.prim_func is None]
        return steps + [later for s in steps for later in ahead(s.result, through)]

    moved: list[Step] = []
    for path in filter(None, (back(x, ("nn.softmax", "exp")) for x in leaves(product.operands))):
        if path[0].op == "exp":
            sums = [s for each in path for s in ahead(each.result, ("astype", "sum"))]
            if not any(s.op == "sum" for s in sums):
                continue
            # Unless the weights are divided by their sum, the product is.
            is_divided = any(s.op in ("multiply", "divide") for s in path)
            late = [] if is_divided else [product, *ahead(product.result, ("astype",))]
            moved += [*back(path[0].operands[0], ("subtract",)), *sums, *late]
        moved += path
    return {x for each in moved for x in leaves(each.result)}


def has_quick_form(step: Step, readers: Mapping[Bounded, list[Step]]) -> bool:
    """Whether it caps, shifts or normalises float32 scores whose exponentials weigh halves."""
    if step.op not in _QUICK_FORMS or step.prim_func is not None or step.result.dtype != "float32":
        return False
    is_shift = any(reader.op == "exp" for reader in readers.get(step.result, ()))
    return (is_shift or step.op != "subtract") and _weighs_halves(step, readers)


def quick_form(step: Step, compute: Compute) -> Compute:
    """`compute`, with the errors that such a step may have within attention's kernel."""
    return partial(_QUICK_FORMS[step.op], step, compute)


def _weighs_halves(step: Step, readers: Mapping[Bounded, list[Step]]) -> bool:
    reached = [(step.result, step.op in _EXPONENTIALS)]
    for x, is_weight in itertools.islice(reached, _MOST_STEPS_TO_WEIGHTS):
        for reader in readers.get(x, ()):
            if reader.op not in ("matmul", "einsum"):
                results = (y for y in leaves(reader.result) if y.value.size == x.value.size)
                reached += [(y, is_weight or reader.op in _EXPONENTIALS) for y in results]
            elif is_weight and x.dtype in ("float16", "bfloat16"):
                return True
    return False


def _base_error(scores: Array, peaks: Array) -> Array:
    """What the argument of exp(s - m) may lose, given the sizes of s and of its row's peak m.

    A term is 2^(s L - [b L]) in one multiply-add, where L is log2 e, b is the running base and []
    rounds to float32. That rounding moves s - b by up to |b| epsilon / 2. It does not cancel in a
    row's total, nor between terms with different bases. A base is a peak so far, and lags by at
    most _LAG, so s - _LAG <= b <= m.
    """
    bases = np.maximum(scores + _LAG, peaks)
    return np.minimum(bases, _LARGEST_FOLDED_BASE) * epsilon("float32") / 2


def _capping(_: Step, tanh: Compute, operands: tuple[Any, ...]) -> Any:
    return tanh(operands).widened(_CAP_ERROR)


def _shifting(_: Step, subtract: Compute, operands: tuple[Any, ...]) -> Any:
    return subtract(operands).widened(_base_error(*(x.magnitude for x in operands)))


def _normalising(step: Step, softmax: Compute, operands: tuple[Any, ...]) -> Any:
    (x,) = operands
    peaks = x.map(lambda v: np.max(v, int(step.attrs.axis), keepdims=True, initial=-np.inf))
    return softmax((x.widened(_base_error(x.magnitude, peaks.magnitude)),))


_QUICK_FORMS = {"tanh": _capping, "subtract": _shifting, "nn.softmax": _normalising}
