"""Softmax and the norms."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from . import functions
from .arithmetic import add, divide, multiply, square, subtract
from .bounds import Bounded, epsilon
from .movement import axes_of
from .reductions import (
    Axes,
    count,
    less_itself,
    mean_of,
    not_negative,
    step,
    total,
    variance_of,
)
from .registry import Kind, Site, rule

normalise = partial(rule, Kind.NORMALISE)


def shifted(x: Bounded, axis: int) -> Bounded:
    """x - max(x). Softmax does not depend on the shift, so its bounds need not either."""
    peak = Bounded.exactly(np.max(x.value, axis, keepdims=True, initial=-np.inf), x.dtype)
    slack = x.radius.max(axis, keepdims=True, initial=0) * epsilon(x.dtype)
    below = step(subtract(x, peak)).widened(np.where(np.isfinite(slack), slack, 0.0))
    # A NaN or an infinity that may as well be a number need not spoil its row.
    return below.anything_where((x.unbounded & ~np.isfinite(x.value)).any(axis, keepdims=True))


def exponentials(x: Bounded, axis: int) -> Bounded:
    """The terms of a softmax. One that a mask has sent below float64's range is surely zero."""
    terms = functions.exp(shifted(x, axis))
    return terms.widened(functions.underflow(x.dtype) * (terms.hi > 0))


@normalise("nn.softmax")
def _softmax(site: Site, x: Bounded) -> Bounded:
    axis = int(site.attrs.axis)
    weights = exponentials(x, axis)
    return divide(weights, step(total(weights, (axis,))))


@normalise("nn.log_softmax")
def _log_softmax(site: Site, x: Bounded) -> Bounded:
    axis = int(site.attrs.axis)
    if x.shape[axis] == 1:
        return less_itself(x).widened(functions.function_error("float32"))
    below = shifted(x, axis)
    log_total = functions.log(step(total(functions.exp(below), (axis,))))
    return subtract(below, log_total.widened(functions.function_error("float32")))


def _inverse_root(variance: Bounded, site: Site) -> Bounded:
    constant = Bounded.exactly(float(site.attrs.epsilon), site.dtype)
    constant = constant.including(constant.rounded().value).widened(relative=epsilon("float32"))
    return functions.rsqrt(step(add(variance, replace(constant, dtype=variance.dtype))))


def _widened_dtype(x: Bounded) -> Bounded:
    return x if x.dtype == "float64" else replace(x, dtype="float32")


def _standardised(site: Site, x: Bounded, axes: Axes) -> Bounded:
    x = _widened_dtype(x)
    if count(x, axes) == 1 and float(site.attrs.epsilon) > 0:
        return replace(less_itself(x).either_zero(), dtype=site.dtype)
    variance = variance_of(x, axes)
    deviation = step(subtract(x, mean_of(x, axes)))
    return replace(multiply(deviation, _inverse_root(variance, site)), dtype=site.dtype)


def _along(parameter: Bounded, x: Bounded, axes: Sequence[int]) -> Bounded:
    """`parameter`, whose axes are `axes` of `x`, shaped to broadcast against `x`."""
    own = [a % x.value.ndim for a in axes]
    others = tuple(a for a in range(x.value.ndim) if a not in own)
    return parameter.map(lambda v: np.expand_dims(v.transpose(np.argsort(own)), others))


def _affine(site: Site, x: Bounded, gamma: Bounded, beta: Bounded, axes: Sequence[int]) -> Bounded:
    x = step(multiply(step(x), _along(gamma, x, axes)) if site.attrs.scale else x)
    return add(x, _along(beta, x, axes)) if site.attrs.center else x


@normalise("nn.layer_norm")
def _layer_norm(site: Site, x: Bounded, gamma: Bounded, beta: Bounded) -> Bounded:
    axes = axes_of(site.attrs.axes) or ()
    return _affine(site, _standardised(site, x, axes), gamma, beta, axes)


@normalise("nn.instance_norm")
def _instance_norm(site: Site, x: Bounded, gamma: Bounded, beta: Bounded) -> Bounded:
    normed = _standardised(site, x, axes_of(site.attrs.axes))
    return _affine(site, normed, gamma, beta, [int(site.attrs.channel_axis)])


@normalise("nn.rms_norm")
def _rms_norm(site: Site, x: Bounded, weight: Bounded) -> Bounded:
    axes, wide = axes_of(site.attrs.axes) or (), _widened_dtype(x)
    scale = _inverse_root(not_negative(mean_of(square(wide), axes)), site)
    return step(multiply(step(multiply(x, scale)), _along(weight, x, axes)))


@normalise("nn.group_norm")
def _group_norm(site: Site, x: Bounded, gamma: Bounded, beta: Bounded) -> Bounded:
    ndim, groups = x.value.ndim, int(site.attrs.num_groups)
    channel = int(site.attrs.channel_axis) % ndim
    shape = (*x.shape[:channel], groups, x.shape[channel] // groups, *x.shape[channel + 1 :])
    axes = [a % ndim + (a % ndim > channel) for a in axes_of(site.attrs.axes) or ()]
    grouped = _standardised(site, x.map(lambda v: v.reshape(shape)), (channel + 1, *axes))
    return _affine(site, grouped.map(lambda v: v.reshape(x.shape)), gamma, beta, [channel])


@normalise("nn.batch_norm")
def _batch_norm(site: Site, x: Bounded, *parameters: Bounded) -> tuple[Bounded, ...]:
    gamma, beta, mean, variance = parameters
    attrs, axis = site.attrs, int(site.attrs.axis) % x.value.ndim
    moving = [mean, variance]
    if attrs.training:
        others = tuple(a for a in range(x.value.ndim) if a != axis)
        mean, variance = step(step(mean_of(x, others, False))), step(variance_of(x, others, False))
        new = step(Bounded.exactly(float(attrs.momentum), x.dtype))
        old = step(Bounded.exactly(1 - float(attrs.momentum), x.dtype))
        moving = [
            add(step(multiply(old, running)), step(multiply(new, current)))
            for running, current in zip(moving, (mean, variance), strict=True)
        ]
    deviation = step(subtract(x, _along(mean, x, [axis])))
    result = multiply(deviation, _along(_inverse_root(variance, site), x, [axis]))
    return (_affine(site, result, gamma, beta, [axis]), *moving)
