"""Finds the reductions whose terms slide along the results, as a filter's or a pool's do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from relax_fuse.emit.vectors import footprint
from relax_fuse.ir.axes import estimate, linear, refine, size, stride
from relax_fuse.ir.index import ONE, Index, Sum, Var, exact_quotient
from relax_fuse.ir.node import Node, Rewriter, find, postorder, substitute
from relax_fuse.ir.value import TRUE, Load, Lookup, Reduce, Value, as_masked_load, less
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import RowKernel, is_short

#: A longer window with few results is better shared out among a team of threads.
_LONGEST_SMALL_WINDOW = 64
_RESULTS_PER_TERM = 16
#: A product with so few columns and terms would leave a GEMM's tiles nearly empty.
SLIM_COLUMNS, _SLIM_TERMS = 4, 128
#: A longer run of taps is cut into equal parts, where it can be.
_MOST_TAPS = 40


@dataclass(frozen=True)
class Slide:
    """Result `axis` reads input `axis * stride + tap * dilation`. One of the two factors is 1."""

    axis: Var
    tap: Var
    stride: int
    dilation: int

    @property
    def taps(self) -> int:
        return int(self.tap.extent.hi)

    def input_of(self, result: Index, tap: Index) -> Index:
        return result * self.stride + tap * self.dilation

    def is_read(self, result: Index, tap: Index) -> Value:
        """Whether this input comes no later than the last result's last."""
        last = self.input_of(self.axis.extent - 1, self.tap.extent - 1)
        return less(self.input_of(result, tap), last + 1)

    def span(self, results: int) -> int:
        """From the first input of so many neighbouring results to their last."""
        return (results - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def reaching(self, first: Index, step: Index) -> dict[Var, Index]:
        """A result and a tap that read `step` past the first input of result `first`."""
        if self.dilation == 1:
            return {self.axis: first, self.tap: step}
        return {self.axis: first + step, self.tap: step * 0}

    def followers(self, term: Value) -> set[Node]:
        """The nodes that depend on the result and the tap only through their input, if at all."""
        own = {self.axis, self.tap}
        shift = Rewriter({self.axis: self.axis + self.dilation, self.tap: self.tap - self.stride})
        found: set[Node] = set()
        for node in postorder([term]):
            if isinstance(node, Sum) and not own.isdisjoint(node.children):
                follows = found.issuperset({*node.children} - own) and shift(node) is node
            else:
                follows = node not in own and found.issuperset(node.children)
            if follows:
                found.add(node)
        return found


@dataclass(frozen=True)
class Window:
    """`reduction` as a `term` over `taps`, of which the last are those of the `slides`."""

    reduction: Reduce
    term: Value
    taps: tuple[Var, ...]
    slides: tuple[Slide, ...]
    #: The load that makes up most of its traffic.
    source: Load

    def slide_of(self, axis: Var) -> Slide | None:
        return next((slide for slide in self.slides if slide.axis is axis), None)

    def contiguous(self, axes: Sequence[Var]) -> Var | None:
        """The axis along which its inputs lie next to one another."""
        steps = [*((x, x) for x in axes), *((x.axis, x.tap) for x in self.slides)]
        return next((axis for axis, x in steps if stride(self.source.offset, x) is ONE), None)


def find_windows(kernel: Kernel) -> tuple[Kernel, list[Window]] | None:
    """`kernel` over finer axes, and its windows, the longest first.

    None unless each of its results can then be left to one thread.
    """
    reductions = kernel.reductions
    if not reductions or not (isinstance(kernel, PointwiseKernel | RowKernel) or _is_slim(kernel)):
        return None
    if any(not (x.free | x.value.free) <= {*kernel.axes} for x in kernel.stores):
        return None
    addresses = [*kernel.loads, *find(Lookup, kernel.roots), *(x.offset for x in kernel.stores)]
    if find(Reduce, [*addresses, *(x.body for x in reductions)]) or size(kernel.axes).hi < 1:
        return None
    axes, finer = refine(kernel.axes, kernel.roots)
    stores = kernel.rewritten(Rewriter(finer)).stores
    kernel, windows = replace(kernel, axes=tuple(axes), stores=stores), []
    for reduction in kernel.reductions:
        if window := _as_window(reduction, axes):
            windows.append(window)
        elif not is_short(reduction):
            return None
    windows.sort(key=lambda window: -window.reduction.axis.extent.hi)
    return (kernel, windows) if windows else None


def _is_slim(kernel: Kernel) -> bool:
    if not isinstance(kernel, GemmKernel) or kernel.live is not TRUE:
        return False
    is_short_sum = all(x.axis.extent.hi <= _SLIM_TERMS for x in kernel.reductions)
    return is_short_sum and min(axis.extent.hi for axis in kernel.axes[1:]) <= SLIM_COLUMNS


def _as_window(reduction: Reduce, axes: Sequence[Var]) -> Window | None:
    length = reduction.axis.extent.constant
    most = max(_LONGEST_SMALL_WINDOW, estimate(size(axes)) / _RESULTS_PER_TERM)
    if not length or length > most:
        return None
    taps, finer = refine([reduction.axis], [reduction.body])
    term = substitute(reduction.body, finer)
    count = int(taps[-1].extent.hi)
    if 1 < (part := max(n for n in range(1, _MOST_TAPS + 1) if count % n == 0)) < count:
        last, parts = taps.pop(), [Var("tap", count // part), Var("tap", part)]
        taps, term = taps + parts, substitute(term, {last: linear(parts)})
    if (source := _source(term, taps)) is None:
        return None
    slides: dict[Var, Slide] = {}
    found = _slides_in(source, axes, taps)
    for slide, is_reversed in sorted(found, key=lambda x: x[0].stride * x[0].dilation):
        if slide.tap not in slides and all(x.axis is not slide.axis for x in slides.values()):
            slides[slide.tap] = slide
            if is_reversed:
                term = substitute(term, {slide.tap: slide.tap.extent - 1 - slide.tap})
    overlaps = any(slide.stride < slide.taps for slide in slides.values())
    # Windows that only abut along one axis are plain rows.
    if not overlaps and (len(slides) < 2 or length > _LONGEST_SMALL_WINDOW):
        return None
    # The emitter gives zero for a masked load, so padding with zeros takes no select.
    term = Rewriter(visit=as_masked_load)(term)
    taps.sort(key=slides.__contains__)
    ordered = tuple(slides[tap] for tap in taps if tap in slides)
    return Window(reduction, term, tuple(taps), ordered, _source(term, taps) or source)


def _source(term: Value, taps: Sequence[Var]) -> Load | None:
    tapped = [use for use in find(Load, [term]) if not use.offset.free.isdisjoint(taps)]
    return max(tapped, key=lambda use: (len(use.offset.free), footprint(use)), default=None)


def _slides_in(
    source: Load, axes: Sequence[Var], taps: Sequence[Var]
) -> Iterator[tuple[Slide, bool]]:
    """Each way in which a tap might slide, and whether it then runs against its axis."""
    for index in find(Sum, [source.offset]):
        steps = {x: step for x in (*axes, *taps) if x in index.free and (step := stride(index, x))}
        for axis, tap in ((a, t) for a in axes for t in taps if a in steps and t in steps):
            if (hop := _ratio(steps[axis], steps[tap])) and abs(hop) <= tap.extent.hi:
                yield Slide(axis, tap, abs(hop), 1), hop < 0
            # With no more results than the gap, no two of them would read the same input.
            elif (gap := _ratio(steps[tap], steps[axis])) and abs(gap) < _fewest(axis, source):
                yield Slide(axis, tap, 1, abs(gap)), gap < 0


def _ratio(step: Index, unit: Index) -> int | None:
    ratio = exact_quotient(step, unit)
    return None if ratio is None else ratio.constant


def _fewest(axis: Var, source: Load) -> float:
    """To read an unused element is harmless, but not to check an unused index."""
    return axis.extent.lo if find(Lookup, [source]) else estimate(axis.extent)
