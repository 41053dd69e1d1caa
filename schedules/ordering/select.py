"""Top-k by radix select. Where rows are few, blocks share each, and a second launch merges."""

from __future__ import annotations

import math
from dataclasses import dataclass

from relax_fuse.emit.launch import Launch, when
from relax_fuse.ir.axes import power_of_two_at_least
from relax_fuse.ir.index import ONE, as_index, ceil_div, extremum
from relax_fuse.ir.value import Tensor, less, op
from relax_fuse.kinds.ordering import SortKernel
from relax_fuse.target.hardware import Hardware

from .calls import Call, key_words, order_of, parts_of_rows

#: For keys of one word. Shared memory holds half as many of two.
MOST_SELECTED = 2048
_MOST_ITEMS, _FEWEST_THREADS, _MOST_THREADS = 16, 128, 256
_BLOCKS_PER_SM = 3
#: Of the results, by one thread.
_MOST_KEPT = 4
#: The pool's size, for each entry that is kept. The rest is room for those that make the cut.
_POOL_SHARE = 1.5
#: Room for the ties at the cut.
_SLACK = 8
_TYPICAL_LENGTH = 1 << 20


def selection(kernel: SortKernel, hardware: Hardware) -> list[Launch]:
    rows, count = kernel.axes[0].extent, _kept(kernel)
    length = kernel.length.constant or _TYPICAL_LENGTH
    block = _Block.streaming(length, kernel, hardware)
    # More parts would take longer to merge than they save.
    useful = max(math.isqrt(length // count), block.tile // count)
    tiles = extremum("min", ceil_div(kernel.length, block.tile), as_index(useful))
    most = _BLOCKS_PER_SM * hardware.sm_count
    parts = parts_of_rows(rows, tiles, most)
    nominees = (as_index(int(min((rows * parts).hi, most)) * count),)
    keys = Tensor("keys", nominees, f"uint{32 * key_words(kernel)}")
    scratch = keys, Tensor("places", nominees, "uint32")

    call = Call(kernel, kernel.outputs)
    call.make(f"{block.selection(call)}.whole_row", call.element(), call.sink())
    whole = call.launch("radix select", "select.cuh", rows, block.threads)

    call = Call(kernel, scratch)
    arguments = call.number(parts), *map(call.tensor, scratch), call.element()
    call.make(f"{block.selection(call)}.nominate", *arguments)
    nominate = call.launch("radix select in parts", "select.cuh", rows * parts, block.threads)

    call = Call(kernel, kernel.outputs)
    block = _Block.streaming(int(min(parts.hi, useful)) * count, kernel, hardware)
    arguments = call.number(parts), *map(call.tensor, scratch), call.element()
    call.make(f"{block.selection(call)}.elect", *arguments, call.sink())
    elect = call.launch("merging", "select.cuh", rows, block.threads)

    is_shared = less(ONE, parts)
    return [*when(op("logical_not", is_shared), [whole]), *when(is_shared, [nominate, elect])]


def _kept(kernel: SortKernel) -> int:
    """The most entries that a selection leaves."""
    wanted = power_of_two_at_least(kernel.count.hi + _SLACK)
    return min(wanted, MOST_SELECTED // key_words(kernel))


@dataclass(frozen=True)
class _Block:
    """Each thread takes `items` entries of a tile, and `pooled` of the pool."""

    kernel: SortKernel
    items: int
    pooled: int
    threads: int
    warp: int

    @classmethod
    def streaming(cls, entries: int, kernel: SortKernel, hardware: Hardware) -> _Block:
        count, most = _kept(kernel), _MOST_ITEMS // key_words(kernel)
        for_tile = min(max(entries / most, _FEWEST_THREADS), _MOST_THREADS)
        threads = power_of_two_at_least(max(for_tile, count * key_words(kernel) / _MOST_KEPT))
        items, pooled = (math.ceil(n / threads) for n in (entries, _POOL_SHARE * count))
        return cls(kernel, min(items, most), pooled, threads, hardware.warp_size)

    @property
    def tile(self) -> int:
        return self.items * self.threads

    def selection(self, call: Call) -> str:
        shape = (
            self.kernel.count.constant,
            _kept(self.kernel),
            self.items,
            self.pooled,
            self.threads,
            self.warp,
        )
        return f"Selection<{order_of(self.kernel)}, {', '.join(map(str, shape))}>({call.length()})"
