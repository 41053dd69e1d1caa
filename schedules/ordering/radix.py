"""Long rows are sorted by one pass for each byte, back and forth between two scratch buffers."""

from __future__ import annotations

from relax_fuse.emit.launch import Launch
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate
from relax_fuse.ir.index import as_index, ceil_div, extremum
from relax_fuse.ir.value import Tensor, cast, index_value, load
from relax_fuse.kinds.ordering import SortKernel
from relax_fuse.target.hardware import Hardware

from .calls import Call, key_words, order_of, parts_of_rows

_ITEMS, _THREADS, _BLOCKS_PER_SM = 16, 256, 4
#: A block reads the counts of all its row's parts, so a row has no more than this for each SM.
_PARTS_PER_SM = 2
_DIGIT_BITS = 8


def radix_passes(kernel: SortKernel, hardware: Hardware, shortest: int) -> list[Launch]:
    """For rows longer than `shortest`."""
    (row,), column, length = kernel.axes, kernel.ordered[0].axis, kernel.length
    most, most_parts = (n * hardware.sm_count for n in (_BLOCKS_PER_SM, _PARTS_PER_SM))
    # A tile is half as large for wide keys, and where whole ones would not fill the GPU.
    is_small = estimate(row.extent * length) < most_parts * _ITEMS * _THREADS
    items = _ITEMS // max(key_words(kernel), 1 + is_small)
    tiles = extremum("min", ceil_div(length, items * _THREADS), as_index(most_parts))
    parts = parts_of_rows(row.extent, tiles, most)
    blocks, elements = row.extent * parts, row.extent * length
    # Scratch exists whichever launches run, so many short rows must not make it large.
    bound = blocks if blocks.constant else elements // shortest + most
    table = Tensor("table", (bound * 2**_DIGIT_BITS,), "int32")
    passes = dtypes.itemsize(kernel.term.dtype)
    schedule = f"{passes} radix pass{'es' * (passes > 1)}"

    def launch(call: Call, number: int, method: str, *arguments: str) -> Launch:
        shape = f"{number * _DIGIT_BITS}, {items}, {_THREADS}, {hardware.warp_size}"
        fields = f"{call.length()}, {call.number(parts)}"
        call.make(f"RadixPass<{order_of(kernel)}, {shape}>{{{fields}}}.{method}", *arguments)
        return call.launch(schedule, "radix.cuh", blocks, _THREADS)

    # What moves from pass to pass: the values, and their places if those are wanted.
    sources = [kernel.term, cast(index_value(column), "int32")]
    carried = sources if kernel.stores_places else sources[:1]
    buffers = [[Tensor("sorting", (elements,), x.dtype) for x in carried] for _ in range(2)]
    launches = []
    for number in range(passes):
        (value, place), moved, is_last = sources, buffers[number % 2], number == passes - 1
        call = Call(kernel, [table])
        launches.append(launch(call, number, "count", call.element(value), call.tensor(table)))
        call = Call(kernel, kernel.outputs if is_last else moved)
        hooks = call.element(value), call.element(place, "origin")
        sink = call.sink() if is_last else call.sink_to(*moved)
        launches.append(launch(call, number, "move", call.tensor(table), *hooks, sink))
        sources[: len(moved)] = [load(tensor, [row * length + column]) for tensor in moved]
    return launches
