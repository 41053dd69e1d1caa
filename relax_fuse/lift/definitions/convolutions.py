"""Convolutions in the layouts for which TVM has no TIR, and transposed ones in any.

TVM's transposed convolution flips its weights, and they would then not load as a plain matrix.
"""

from __future__ import annotations

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ONE, Index
from relax_fuse.ir.value import Value, branch, cast, const, less, load, op

from .basic import all_of, lies_within, reduce_over
from .definition import Definition, Indices
from .layouts import LaidOut


def _convolution(call: Definition) -> None:
    attrs, is_transposed = call.attrs, call.source.name.endswith("transpose")
    data = LaidOut(call.args[0], attrs.data_layout)
    kernel = LaidOut(call.args[1], attrs.kernel_layout, "OI")
    result = LaidOut(call.result, attrs.out_layout)
    inputs, outputs = (x.shape[1] // int(attrs.groups) for x in (data, result))
    settings = zip(attrs.strides, attrs.dilation, attrs.padding, strict=False)
    slides = [tuple(map(int, numbers)) for numbers in settings]
    dtype = "uint8" if call.result.dtype == "bool" else dtypes.widened(call.result.dtype)

    def term(at: Indices, k: Indices) -> Value:
        (batch, output, *places), (channel, *taps) = at, k
        source = output // outputs * inputs + channel
        sources: list[Index] = []
        tests = []
        for place, tap, (stride, dilation, before) in zip(places, taps, slides, strict=True):
            if is_transposed:
                travelled = place + before - tap * dilation
                sources.append(travelled // stride)
                tests.append(less(travelled % stride, ONE))
            else:
                sources.append(place * stride + tap * dilation - before)
        exists = all_of([*tests, lies_within(sources, data.shape[2:])])
        element = branch(exists, data.load((batch, source, *sources)), const(0, data.tensor.dtype))
        channels = (output % outputs, source) if is_transposed else (output, channel)
        return op("mul", cast(element, dtype), cast(kernel.load((*channels, *taps)), dtype))

    terms = (inputs, *kernel.shape[2:])
    sums = call.temporary(
        result.shape, dtype, lambda at: reduce_over("add", terms, lambda k: term(at, k))
    )
    call.returns(result.arranged(lambda at: load(sums, at)))


CONVOLUTIONS = {
    f"nn.conv{rank}d{suffix}": _convolution for rank in (1, 2, 3) for suffix in ("", "_transpose")
}
