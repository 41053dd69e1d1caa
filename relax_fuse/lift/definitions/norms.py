"""The norms. Each takes its variance from the deviations, in a second pass.

TVM's group and instance norms subtract the squared mean from the mean square, which cancels. Only
its batch norm heeds `center` and `scale`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import as_index, product
from relax_fuse.ir.value import Tensor, Value, const, load, op

from .basic import as_number, reduce_over, wide_load
from .definition import Definition, Indices

Element = Callable[[Indices], Value]


def _rms_norm(call: Definition) -> None:
    (x, weight), axes = call.args, _axes(call)
    normed = _scaled(call, x.shape, axes, _elements(x))
    call.returns(lambda at: op("mul", normed(at), wide_load(weight, [at[axis] for axis in axes])))


def _layer_norm(call: Definition) -> None:
    x, axes = call.args[0], _axes(call)
    call.returns(_affine(call, axes, _standardised(call, x.shape, axes, _elements(x))))


def _instance_norm(call: Definition) -> None:
    x = call.args[0]
    normed = _standardised(call, x.shape, _axes(call), _elements(x))
    call.returns(_affine(call, [int(call.attrs.channel_axis)], normed))


def _group_norm(call: Definition) -> None:
    x, groups = call.args[0], as_index(int(call.attrs.num_groups))
    axis = int(call.attrs.channel_axis) % len(x.shape)
    width = x.shape[axis] // groups

    def in_group(at: Indices) -> Value:
        return wide_load(x, (*at[:axis], at[axis] * width + at[axis + 1], *at[axis + 2 :]))

    shape = (*x.shape[:axis], groups, width, *x.shape[axis + 1 :])
    axes = [axis + 1, *(other + (other > axis) for other in _axes(call))]
    normed = _standardised(call, shape, axes, in_group)

    def in_channel(at: Indices) -> Value:
        return normed((*at[:axis], at[axis] // width, at[axis] % width, *at[axis + 1 :]))

    call.returns(_affine(call, [axis], in_channel))


def _batch_norm(call: Definition) -> None:
    x, _, _, *moving = call.args
    axis = int(call.attrs.axis) % len(x.shape)
    others = [other for other in range(len(x.shape)) if other != axis]
    mean, variance = updated = [_elements(statistic) for statistic in moving]

    def deviation(at: Indices) -> Value:
        return op("sub", wide_load(x, at), mean((at[axis],)))

    def blend(old: Element, new: Element) -> Element:
        share = float(call.attrs.momentum)
        return lambda at: op("add", _times(1 - share, old(at)), _times(share, new(at)))

    if call.attrs.training:
        mean = _elements(_mean(call, x.shape, others, _elements(x)))
        variance = _elements(_mean(call, x.shape, others, _squared(deviation)))
        updated = [*map(blend, updated, (mean, variance))]

    def normed(at: Indices) -> Value:
        return op("mul", _inverse_root(call, variance((at[axis],))), deviation(at))

    call.returns(_affine(call, [axis], normed), *updated)


def _axes(call: Definition) -> list[int]:
    return [int(axis) % len(call.result.shape) for axis in call.attrs.axes]


def _elements(x: Tensor) -> Element:
    return lambda at: wide_load(x, at)


def _squared(x: Element) -> Element:
    return lambda at: op("mul", x(at), x(at))


def _times(factor: float, x: Value) -> Value:
    return op("mul", const(factor, x.dtype), x)


def _inverse_root(call: Definition, variance: Value) -> Value:
    return op("rsqrt", op("add", variance, const(float(call.attrs.epsilon), variance.dtype)))


def _affine(call: Definition, axes: Sequence[int], normed: Element) -> Element:
    """The axes of gamma and beta are `axes` of the data, in that order."""

    def body(at: Indices) -> Value:
        gamma, beta = (wide_load(vector, [at[axis] for axis in axes]) for vector in call.args[1:3])
        scaled = op("mul", normed(at), gamma) if call.attrs.scale else normed(at)
        return op("add", scaled, beta) if call.attrs.center else scaled

    return body


def _standardised(call: Definition, shape: Indices, axes: Sequence[int], x: Element) -> Element:
    mean = _mean(call, shape, axes, x)
    return _scaled(call, shape, axes, lambda at: op("sub", x(at), load(mean, _without(axes, at))))


def _scaled(call: Definition, shape: Indices, axes: Sequence[int], x: Element) -> Element:
    """`x` over its root mean square."""
    scale = _mean(call, shape, axes, _squared(x), lambda mean: _inverse_root(call, mean))
    return lambda at: op("mul", load(scale, _without(axes, at)), x(at))


def _without(axes: Sequence[int], indices: Indices) -> Indices:
    return tuple(index for axis, index in enumerate(indices) if axis not in axes)


def _mean(
    call: Definition,
    shape: Indices,
    axes: Sequence[int],
    x: Element,
    then: Callable[[Value], Value] = lambda mean: mean,
) -> Tensor:
    """`then` of the mean of `x` over `axes`. The result has the other axes of `shape`."""
    dtype, summed = dtypes.widened(call.result.dtype), [shape[axis] for axis in sorted(axes)]

    def term(at: Indices, k: Indices) -> Value:
        along, across = iter(k), iter(at)
        return x(tuple(next(along if axis in axes else across) for axis in range(len(shape))))

    rest, count = _without(axes, shape), as_number(product(summed), dtype)
    sums = call.temporary(rest, dtype, lambda at: reduce_over("add", summed, lambda k: term(at, k)))
    divide = "div" if dtype == call.result.dtype else "div_by_count"
    return call.temporary(rest, dtype, lambda at: then(op(divide, load(sums, at), count)))


NORMS = {
    "nn.batch_norm": _batch_norm,
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _instance_norm,
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _rms_norm,
}
