"""A block for each draw, after a launch that sums the tiles of long rows."""

from __future__ import annotations

from relax_fuse.emit.launch import Launch, when
from relax_fuse.emit.spelling import c_type
from relax_fuse.ir.axes import power_of_two_at_least
from relax_fuse.ir.index import ONE, ZERO, ceil_div
from relax_fuse.ir.ordering import Drawn
from relax_fuse.ir.value import Tensor, less, op
from relax_fuse.kinds.ordering import DrawKernel
from relax_fuse.target.options import Options

from .calls import Call, for_empty_rows

_ITEMS, _THREADS = 8, 256


def schedule_draw(kernel: DrawKernel, options: Options) -> list[Launch]:
    (drawn,), rows, warp = kernel.ordered, kernel.axes[0].extent, options.hardware.warp_size
    assert isinstance(drawn, Drawn)
    threads = max(power_of_two_at_least(min(kernel.length.hi / _ITEMS, _THREADS)), warp)
    tiles, dtype = ceil_div(kernel.length, _ITEMS * threads), drawn.term.dtype
    draw = f"Draw<{c_type(dtype)}, {_ITEMS}, {threads}, {warp}>"

    def picking(totals: Tensor | None) -> Launch:
        call = Call(kernel, kernel.outputs)
        hooks = call.element(), call.of_row("level", drawn.level), call.sink()
        call.make(f"{draw}{{{call.length()}}}.pick", call.tensor(totals), *hooks)
        return call.launch("searching", "draw.cuh", rows, threads)

    def summing(totals: Tensor) -> Launch:
        call = Call(kernel, [totals])
        call.make(f"{draw}{{{call.length()}}}.sum_tiles", call.element(), call.tensor(totals))
        return call.launch("summing tiles", "draw.cuh", totals.size, threads)

    is_long, totals = less(ONE, tiles), Tensor("totals", (rows * tiles,), dtype)
    is_short = op("logical_and", less(ZERO, kernel.length), op("logical_not", is_long))
    return [
        *for_empty_rows(kernel, options),
        *when(is_short, [picking(None)]),
        *when(is_long, [summing(totals), picking(totals)]),
    ]
