"""Sorts and top-k. By the length of a row, they take a network, a selection or radix passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from relax_fuse.emit.launch import Launch, when
from relax_fuse.ir.axes import estimate, power_of_two_at_least, power_of_two_at_most
from relax_fuse.ir.index import as_index, ceil_div
from relax_fuse.ir.value import FALSE, less, op
from relax_fuse.kinds.ordering import SortKernel
from relax_fuse.target.hardware import Hardware
from relax_fuse.target.options import Options

from .calls import Call, for_empty_rows, key_words, order_of
from .radix import radix_passes
from .select import MOST_SELECTED, selection

#: For keys of one word. Shared memory holds half as many of two.
_LONGEST_NETWORK = 4096
#: A symbolic row is padded to the next of these.
_SYMBOLIC_NETWORKS = (64, 512, _LONGEST_NETWORK)
_MOST_ITEMS, _FEWEST_THREADS, _MOST_THREADS = 8, 128, 512
#: A selection beats a network past this many elements, and this many for each that it keeps.
_SHORTEST_SELECTION, _SPARSEST_NETWORK = 512, 4

Method = Callable[[SortKernel, Hardware], list[Launch]]


def schedule_sort(kernel: SortKernel, options: Options) -> list[Launch]:
    launches, shorter = for_empty_rows(kernel, options), 0
    for longest, method in _methods(kernel):
        applies = less(as_index(shorter), kernel.length)
        if longest:
            applies = op("logical_and", applies, less(kernel.length, as_index(longest + 1)))
            shorter = longest
        if applies is not FALSE:
            launches += when(applies, method(kernel, options.hardware))
    return launches


def _methods(kernel: SortKernel) -> Iterator[tuple[int | None, Method]]:
    """Each method in turn, with the longest row that is left to it."""
    count, length, words = kernel.count, kernel.length, key_words(kernel)
    longest = _LONGEST_NETWORK // words
    can_select = count is not length and count.hi <= MOST_SELECTED // words
    if can_select:
        dense = _SPARSEST_NETWORK * power_of_two_at_least(count.hi)
        longest = min(longest, max(_SHORTEST_SELECTION, dense))
    padded = [power_of_two_at_least(length.hi)] if length.constant else _SYMBOLIC_NETWORKS
    for size in sorted({min(size, longest) for size in padded}):
        yield size, partial(_network, size=size)
    yield None, selection if can_select else partial(radix_passes, shortest=longest)


def _network(kernel: SortKernel, hardware: Hardware, size: int) -> list[Launch]:
    rows = kernel.axes[0].extent
    # While the GPU has threads to spare, each takes fewer entries.
    share = power_of_two_at_most(estimate(rows) * size / (hardware.sm_count * _MOST_THREADS))
    items = min(max(share, size * key_words(kernel) // _MOST_THREADS, 2), _MOST_ITEMS, size)
    team = size // items
    threads, call = max(team, _FEWEST_THREADS), Call(kernel, kernel.outputs)
    shape = f"{order_of(kernel)}, {team}, {items}, {threads}, {hardware.warp_size}"
    sizes = call.number(rows, "i64"), call.number(kernel.length)
    call.make(f"sort_short_rows<{shape}>", *sizes, call.element(), call.sink())
    blocks = ceil_div(rows, threads // team)
    return [call.launch(f"a network of {size}", "network.cuh", blocks, threads)]
