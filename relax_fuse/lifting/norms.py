"""The norms that TVM cannot legalise: RMS over every axis, and the others in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..schedules.ir import dtypes
from ..schedules.ir.index import Var, as_index, product, unravel
from ..schedules.ir.value import Value, cast, const, index_value, load, op, reduce

if TYPE_CHECKING:
    from .definitions import Definition, Indices

    Element = Callable[[Indices], Value]


def rms_norm(call: Definition) -> None:
    x, weight = call.args
    axes, dtype = _axes(call), dtypes.widened(x.dtype)
    normed = _over_root_mean_square(call, x.shape, axes, lambda at: cast(load(x, at), dtype))
    call.returns(lambda at: op("mul", normed(at), cast(load(weight, [at[a] for a in axes]), dtype)))


def layer_norm(call: Definition) -> None:
    x, axes = call.args[0], _axes(call)
    _returns_affine(call, axes, _standardised(call, x.shape, axes, lambda at: load(x, at)))


def instance_norm(call: Definition) -> None:
    x = call.args[0]
    normed = _standardised(call, x.shape, _axes(call), lambda at: load(x, at))
    _returns_affine(call, [int(call.attrs.channel_axis)], normed)


def group_norm(call: Definition) -> None:
    x, groups = call.args[0], as_index(int(call.attrs.num_groups))
    axis = int(call.attrs.channel_axis) % len(x.shape)
    width = x.shape[axis] // groups

    def in_group(at: Indices) -> Value:
        return load(x, (*at[:axis], at[axis] * width + at[axis + 1], *at[axis + 2 :]))

    shape = (*x.shape[:axis], groups, width, *x.shape[axis + 1 :])
    axes = [axis + 1, *(other + (other > axis) for other in _axes(call))]
    normed = _standardised(call, shape, axes, in_group)

    def in_channel(at: Indices) -> Value:
        return normed((*at[:axis], at[axis] // width, at[axis] % width, *at[axis + 1 :]))

    _returns_affine(call, [axis], in_channel)


def _axes(call: Definition) -> list[int]:
    return [int(axis) % len(call.result.shape) for axis in call.attrs.axes]


def _returns_affine(call: Definition, axes: Sequence[int], normed: Element) -> None:
    def body(at: Indices) -> Value:
        gamma, beta = (load(vector, [at[axis] for axis in axes]) for vector in call.args[1:])
        return op("add", op("mul", normed(at), gamma), beta)

    call.returns(body)


def _standardised(call: Definition, shape: Indices, axes: Sequence[int], x: Element) -> Element:
    mean = _of_mean(call, shape, axes, x, lambda mean: mean)
    return _over_root_mean_square(call, shape, axes, lambda at: op("sub", x(at), mean(at)))


def _over_root_mean_square(
    call: Definition, shape: Indices, axes: Sequence[int], x: Element
) -> Element:
    def inverse_root(mean: Value) -> Value:
        return op("rsqrt", op("add", mean, const(float(call.attrs.epsilon), mean.dtype)))

    scale = _of_mean(call, shape, axes, lambda at: op("mul", x(at), x(at)), inverse_root)
    return lambda at: op("mul", scale(at), x(at))


def _of_mean(
    call: Definition,
    shape: Indices,
    axes: Sequence[int],
    x: Element,
    function: Callable[[Value], Value],
) -> Element:
    """`function` of the mean of `x` over `axes`, broadcast back to `shape`."""
    dtype, summed = dtypes.widened(call.result.dtype), [shape[axis] for axis in sorted(axes)]

    def rest(indices: Indices) -> Indices:
        return tuple(index for axis, index in enumerate(indices) if axis not in axes)

    def total(at: Indices) -> Value:
        k = Var("k", product(summed))
        along, across = iter(unravel(k, summed)), iter(at)
        indices = tuple(next(along if axis in axes else across) for axis in range(len(shape)))
        return reduce("add", k, x(indices))

    sums, count = call.temporary(rest(shape), dtype, total), index_value(product(summed))
    results = call.temporary(
        rest(shape), dtype, lambda at: function(op("div", load(sums, at), cast(count, dtype)))
    )
    return lambda at: load(results, rest(at))
