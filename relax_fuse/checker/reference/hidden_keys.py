"""What attention gives if the keys that a mask hides are never read.

The graph's ops let a NaN through a mask, as NaN + -inf or as 0 * NaN. A kernel that holds the mask
and both products may leave such a key out, so either result is right.
"""

from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from .bounds import Array, Bounded, is_float, rearrange
from .steps import Step
from .trees import leaves, with_leaves

Compute = Callable[[tuple[Any, ...]], Any]
Rule = Callable[[Compute], Compute]

# A term of a score that is at most this, about the least float16, is a mask.
_FAINT = -65000.0
_STATISTICS = ("max", "sum", "mean")
_MASKINGS = ("where", "add", "multiply")
# No kernel has more steps than this between its two products.
_MOST_STEPS = 128


def _is_product(step: Step) -> bool:
    is_einsum = step.op.startswith("einsum") and len(leaves(step.operands)) == 2
    return (step.op == "matmul" or is_einsum) and is_float(leaves(step.result)[0].dtype)


def _since_scores(
    weights: Bounded, producers: Mapping[Bounded, Step], known: Container[Bounded]
) -> tuple[list[Step], set[Step]]:
    """The steps that lead to `weights` from what is known or a product, and those products."""
    between: dict[Step, None] = {}
    products, waiting = set[Step](), [weights]
    while waiting and len(between) < _MOST_STEPS:
        step = None if (x := waiting.pop()) in known else producers.get(x)
        if step is not None and _is_product(step):
            products.add(step)
        elif step is not None and step not in between:
            between[step] = None
            waiting += leaves(step.operands)
    return list(between), products


def hiding_rules(
    step: Step,
    producers: Mapping[Bounded, Step],
    readers: Mapping[Bounded, Sequence[Step]],
    order: Mapping[Step, int],
    known: Container[Bounded],
) -> dict[Step, Rule]:
    """How to change steps, if `step` is the second product of attention, or one of its statistics.

    A row's peak and its total, and so its log-sum-exp, are of the keys that the product weighs.
    """
    rules = _weighing_rules(step, producers, order, known)
    if not rules and step.op in _STATISTICS and step.prim_func is None:
        for scores in _since_scores(step.operands[0], producers, known)[1]:
            for later in _until_products(scores.result, readers):
                rules |= _weighing_rules(later, producers, order, known)
    return rules


def _until_products(scores: Bounded, readers: Mapping[Bounded, Sequence[Step]]) -> list[Step]:
    """The steps that follow from `scores`, up to and with the next products."""
    after: dict[Step, None] = {}
    waiting = deque(readers.get(scores, ()))
    while waiting and len(after) < _MOST_STEPS:
        if (step := waiting.popleft()) not in after:
            after[step] = None
            results = () if _is_product(step) else leaves(step.result)
            waiting += (reader for x in results for reader in readers.get(x, ()))
    return list(after)


def _weighing_rules(
    product: Step,
    producers: Mapping[Bounded, Step],
    order: Mapping[Step, int],
    known: Container[Bounded],
) -> dict[Step, Rule]:
    """None at all, unless `product` weighs values by masked scores that were never stored."""
    weighings: list[tuple[Step, int, Rule]] = []
    if _is_product(product):
        weighings = [(product, 0, _over_visible_keys)]
    elif product.op == "sum" and product.prim_func is None and product.operands[0] not in known:
        # The same product, spelt out.
        terms = producers.get(product.operands[0])
        if terms and terms.op == "multiply" and len(leaves(terms.operands)) == 2:
            weighings = [(terms, at, _as_gate(at)) for at in range(2)]
    for step, at, rule in weighings:
        weights = leaves(step.operands)[at]
        if (rules := _masking_rules(weights, producers, order, known)) is not None:
            return {**rules, step: rule}
    return {}


def _masking_rules(
    weights: Bounded,
    producers: Mapping[Bounded, Step],
    order: Mapping[Step, int],
    known: Container[Bounded],
) -> dict[Step, Rule] | None:
    """For the steps from scores to `weights`, or None if there is no mask among them."""
    between, scores = _since_scores(weights, producers, known)
    scored = {step.result for step in scores}
    rules: dict[Step, Rule] = {}
    has_mask = False
    for step in sorted(between, key=order.__getitem__):
        operands = leaves(step.operands)
        if step.op == "add":
            rules[step] = _as_select
        if scored.isdisjoint(operands):
            continue
        scored.update(leaves(step.result))
        masks = [at for at, x in enumerate(operands) if x not in scored and x.value.size > 1]
        if step.op == "multiply" and masks:
            rules[step] = _as_gate(masks[0])
        has_mask |= step.op in _MASKINGS and bool(masks)
    return rules if has_mask else None


def _cleared(x: Bounded, where: Array) -> Bounded:
    """`x` with zero for each element at `where` that is not finite."""
    is_cleared = where & ~np.isfinite(x.value)
    return rearrange(lambda v: np.where(is_cleared, 0.0, v), x) if is_cleared.any() else x


def _as_select(add: Compute) -> Compute:
    def compute(operands: tuple[Any, ...]) -> Any:
        a, b = operands
        if not isinstance(a, Bounded) or not isinstance(b, Bounded) or not is_float(a.dtype):
            return add(operands)
        pairs = ((x, (mask.hi <= _FAINT) & (x.value != -np.inf)) for x, mask in ((a, b), (b, a)))
        return add(tuple(_cleared(*pair) for pair in pairs))

    return compute


def _as_gate(at: int) -> Rule:
    def gated(multiply: Compute) -> Compute:
        def compute(operands: tuple[Any, ...]) -> Any:
            gate = operands[at]
            return multiply((gate, _cleared(operands[1 - at], (gate.lo == 0) & (gate.hi == 0))))

        return compute

    return gated


def _over_visible_keys(multiply: Compute) -> Compute:
    def compute(operands: tuple[Any, ...]) -> Any:
        weights, values = leaves(operands)
        if np.isfinite(values.value).all():
            return multiply(operands)

        def meet(*marks: Array) -> Array:
            """Which sums have a term whose weight and value are both marked."""
            ones = map(Bounded.exactly, marks, (weights.dtype, values.dtype))
            return np.asarray(multiply(with_leaves(operands, ones)).value > 0)

        is_visible = (weights.lo != 0) | (weights.hi != 0)
        is_nan = meet(is_visible, np.isnan(values.value) & ~values.unbounded)
        up, down = (meet(is_visible, values.value == end) for end in (np.inf, -np.inf))
        rest = np.where(is_nan, np.nan, np.where(up, np.inf, 0) + np.where(down, -np.inf, 0))
        clean = multiply(with_leaves(operands, iter((weights, _cleared(values, np.array(True))))))
        result = clean.map(lambda x: np.where(rest == 0, x, x + rest))
        # An infinity takes the sign of its weight, or is NaN if that may be zero.
        is_open = meet(is_visible & (weights.lo <= 0), np.isinf(values.value))
        is_open |= meet(is_visible, values.unbounded) | (clean.unbounded & (rest != 0))
        return result.anything_where(is_open & ~is_nan)

    return compute
