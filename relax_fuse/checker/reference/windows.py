"""Pools, their gradients, and convolutions: ops that slide a window over an image."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .arithmetic import cast, divide
from .bounds import Array, Bounded, is_float, limits
from .layouts import from_plain, to_plain
from .reductions import accumulate, add_up, step, sum_of_products
from .registry import Kind, Site, rule

RANKS = (1, 2, 3)


def _places(attrs: Any, shape: Sequence[int]) -> list[Array]:
    """For each axis of an image, the place of each tap of each window. Some lie outside."""
    places, rank = [], len(shape)
    for axis, extent in enumerate(shape):
        stride, before = int(attrs.strides[axis]), int(attrs.padding[axis])
        taps = np.arange(int(attrs.pool_size[axis])) * int(attrs.dilation[axis])
        room = extent + before + int(attrs.padding[rank + axis]) - int(taps[-1]) - 1
        count = (math.ceil if attrs.ceil_mode else math.floor)(room / stride) + 1
        count -= bool(attrs.ceil_mode) and (count - 1) * stride >= extent + before
        places.append(np.arange(count)[:, None] * stride - before + taps)
    return places


def _flat_places(places: Sequence[Array], shape: Sequence[int]) -> Array:
    """(*windows, tap): the tap's flat place in the image, or the image's size for padding."""
    flat, outside, rank = np.zeros((), "int64"), np.zeros((), bool), len(shape)
    for axis, (place, extent) in enumerate(zip(places, shape, strict=True)):
        place = np.expand_dims(place, [a for a in range(2 * rank) if a % rank != axis])
        flat, outside = flat * extent + place, outside | (place < 0) | (place >= extent)
    taps = math.prod(flat.shape[rank:])
    return np.where(outside, math.prod(shape), flat).reshape(*flat.shape[:rank], taps)


def _tapped(v: Array, flat: Array, padding: Any) -> Array:
    rows = v.reshape(*v.shape[:2], math.prod(v.shape[2:]))
    return np.concatenate([rows, np.full((*v.shape[:2], 1), padding, v.dtype)], -1)[..., flat]


def _spread(terms: Bounded, flat: Array, shape: Sequence[int]) -> Bounded:
    """Adds each of `terms` to the element of an image at its place in `flat`."""
    batches, channels, *_ = np.indices(terms.shape, sparse=True)

    def fold(v: Array) -> Array:
        sums = np.zeros((*shape[:2], math.prod(shape[2:]) + 1), v.dtype)
        np.add.at(sums, (batches, channels, flat), v)
        return sums[..., :-1].reshape(shape)

    return add_up(fold, terms, flat.shape[-1])


def _counts(attrs: Any, places: Sequence[Array], shape: Sequence[int]) -> Array:
    pads = np.reshape([int(n) for n in attrs.padding], (2, -1)) * bool(attrs.count_include_pad)
    counts = [
        np.sum((place >= -before) & (place < extent + after), -1)
        for place, extent, before, after in zip(places, shape, *pads, strict=True)
    ]
    return np.maximum(functools.reduce(np.multiply.outer, counts), 1)


def _average(x: Bounded, flat: Array, counts: Array) -> Bounded:
    wide = x if is_float(x.dtype) or x.dtype == "uint64" else cast(x, "int64")
    sums = add_up(lambda v: _tapped(v, flat, 0).sum(-1), wide, flat.shape[-1])
    return cast(step(divide(sums, Bounded.exactly(counts, wide.dtype))), x.dtype)


@rule(Kind.POINTWISE, *(f"nn.max_pool{rank}d" for rank in RANKS))
def _max_pool(site: Site, x: Bounded) -> Bounded:
    x = to_plain(x, site.attrs.layout)
    flat = _flat_places(_places(site.attrs, x.shape[2:]), x.shape[2:])
    peaks = x.map(lambda v: _tapped(v, flat, limits(x.dtype)[0]).max(-1)).either_zero()
    unbounded = _tapped(x.unbounded, flat, False).any(-1)
    return from_plain(peaks.anything_where(unbounded), site.attrs.out_layout)


@accumulate(*(f"nn.avg_pool{rank}d" for rank in RANKS))
def _average_pool(site: Site, x: Bounded) -> Bounded:
    x = to_plain(x, site.attrs.layout)
    places = _places(site.attrs, image := x.shape[2:])
    means = _average(x, _flat_places(places, image), _counts(site.attrs, places, image))
    return from_plain(means, site.attrs.out_layout)


@accumulate(*(f"nn.adaptive_avg_pool{rank}d" for rank in RANKS))
def _adaptive_pool(site: Site, x: Bounded) -> Bounded:
    x = to_plain(x, site.attrs.layout)
    places, image = [], x.shape[2:]
    for old, new in zip(image, map(int, site.attrs.output_size or image), strict=True):
        edges = np.arange(new + 1)[:, None] * old
        starts, ends = edges[:-1] // new, -(-edges[1:] // new)
        place = starts + np.arange(np.max(ends - starts))
        places.append(np.where(place < ends, place, -1))
    flat = _flat_places(places, image)
    counts = np.sum(flat < math.prod(image), -1)
    return from_plain(_average(x, flat, counts), site.attrs.out_layout)


@accumulate("grad.max_pool2d_backward")
def _max_pool_backward(site: Site, gradient: Bounded, x: Bounded) -> Bounded:
    gradient, x = to_plain(gradient, site.attrs.out_layout), to_plain(x, site.attrs.layout)
    flat = _flat_places(_places(site.attrs, x.shape[2:]), x.shape[2:])
    taps, lo, hi = (_tapped(v, flat, limits(x.dtype)[0]) for v in (x.value, x.lo, x.hi))
    is_real = flat < math.prod(x.shape[2:])
    is_peak = is_real & ((taps == taps.max(-1, keepdims=True)) | (taps != taps))
    is_chosen = is_peak & (is_peak.cumsum(-1) == 1)
    terms = gradient.map(lambda v: np.where(is_chosen, v[..., None], 0))
    # Where uncertain elements vie for the maximum, any of them may get the gradient.
    vies = hi >= lo.max(-1, keepdims=True)
    is_open = (vies & (lo < hi)).any(-1, keepdims=True) & (vies.sum(-1, keepdims=True) > 1)
    if is_open.any():
        for bound in (0, gradient.lo[..., None], gradient.hi[..., None]):
            terms = terms.including(np.where(vies & is_open, bound, terms.value))
    return from_plain(_spread(terms, flat, x.shape), site.attrs.layout)


@accumulate("grad.avg_pool2d_backward")
def _average_pool_backward(site: Site, gradient: Bounded, x: Bounded) -> Bounded:
    gradient, x = to_plain(gradient, site.attrs.out_layout), to_plain(x, site.attrs.layout)
    places = _places(site.attrs, image := x.shape[2:])
    flat, counts = _flat_places(places, image), _counts(site.attrs, places, image)
    shares = step(divide(gradient, Bounded.exactly(counts, x.dtype)))
    terms = shares.map(lambda v: np.repeat(v[..., None], flat.shape[-1], -1))
    return from_plain(_spread(terms, flat, x.shape), site.attrs.layout)


def _correlate(attrs: Any, x: Array, kernel: Array, strides: Sequence[int]) -> Array:
    """The convolution of a padded image with a kernel of (group, output, input, *taps)."""
    (groups, outputs, inputs), taps = kernel.shape[:3], kernel.shape[3:]
    gaps = [int(gap) for gap in attrs.dilation]
    rooms = [n - (size - 1) * gap for n, size, gap in zip(x.shape[2:], taps, gaps, strict=True)]
    image = [len(range(0, room, stride)) for room, stride in zip(rooms, strides, strict=True)]
    sums = np.zeros((len(x), groups, outputs, math.prod(image)), np.result_type(x, kernel))
    for number, tap in enumerate(np.ndindex(taps)):
        starts = np.multiply(tap, gaps)
        seen = x[:, :, *map(slice, starts, starts + rooms, strides)]
        weights = kernel.reshape(groups, outputs, inputs, math.prod(taps))[..., number]
        sums += weights @ seen.reshape(len(x), groups, inputs, math.prod(image))
    return sums.reshape(len(x), groups * outputs, *image)


def _padded(x: Array, before: Sequence[int], after: Sequence[int]) -> Array:
    widths = np.array([(0, 0), (0, 0), *zip(before, after, strict=True)])
    return np.pad(x, widths.clip(0))[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in widths)]


def _convolve(attrs: Any, x: Array, kernel: Array) -> Array:
    pads, groups = np.reshape([int(n) for n in attrs.padding], (2, -1)), int(attrs.groups)
    grouped = kernel.reshape(groups, len(kernel) // groups, *kernel.shape[1:])
    return _correlate(attrs, _padded(x, *pads), grouped, [int(n) for n in attrs.strides])


def _convolve_transposed(attrs: Any, x: Array, kernel: Array) -> Array:
    """A plain convolution of the image, spread out by the strides, with the flipped kernel."""
    strides, gaps, extra, pads = (
        np.array([int(n) for n in numbers])
        for numbers in (attrs.strides, attrs.dilation, attrs.output_padding, attrs.padding)
    )
    spread = np.zeros((*x.shape[:2], *((np.array(x.shape[2:]) - 1) * strides + 1)), x.dtype)
    spread[:, :, *(slice(None, None, stride) for stride in strides)] = x
    before, after = (np.array(kernel.shape[2:]) - 1) * gaps - pads.reshape(2, -1)
    groups, flipped = int(attrs.groups), np.flip(kernel, tuple(range(2, kernel.ndim)))
    grouped = flipped.reshape(len(kernel), groups, kernel.shape[1] // groups, *kernel.shape[2:])
    padded = _padded(spread, before, after + extra)
    return _correlate(attrs, padded, grouped.swapaxes(0, 1), [1] * len(strides))


def _zeros_meet_no_number(attrs: Any, x: Bounded, kernel: Bounded) -> Array:
    """Where a weight that is not finite lies over no input. A transposed convolution has no such
    term, but one that is run as a plain convolution multiplies the weight by zero."""
    is_wild = ~(np.isfinite(kernel.lo) & np.isfinite(kernel.hi))
    if not is_wild.any():
        return np.zeros((), bool)
    met = _convolve_transposed(attrs, np.ones(x.shape), is_wild.astype("float64"))
    of_output = is_wild.reshape(len(is_wild), int(attrs.groups), -1).sum(-1).T
    return met < of_output.reshape(-1, *[1] * (met.ndim - 2))


def _register(suffix: str, convolve: Callable[[Any, Array, Array], Array]) -> None:
    @accumulate(*(f"nn.conv{rank}d{suffix}" for rank in RANKS))
    def compute(site: Site, x: Bounded, kernel: Bounded) -> Bounded:
        attrs = site.attrs
        operands = to_plain(x, attrs.data_layout), to_plain(kernel, attrs.kernel_layout, "OI")
        x, kernel = (_as_result_type(operand, site.dtype) for operand in operands)
        terms = x.shape[1] // int(attrs.groups) * math.prod(kernel.shape[2:])
        sums = sum_of_products(functools.partial(convolve, attrs), x, kernel, terms)
        if convolve is _convolve_transposed:
            sums = sums.anything_where(_zeros_meet_no_number(attrs, x, kernel))
        return from_plain(sums, attrs.out_layout)


def _as_result_type(x: Bounded, dtype: str) -> Bounded:
    """An operand may or may not be rounded to the type of the result."""
    if not (is_float(x.dtype) and is_float(dtype)) or x.dtype == dtype:
        return cast(x, dtype).rounded()
    narrow = cast(x, dtype).rounded()
    return replace(x, dtype=dtype).including(narrow.lo).including(narrow.hi).simplified()


_register("", _convolve)
_register("_transpose", _convolve_transposed)
