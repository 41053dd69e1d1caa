"""What both forms of a scatter share: each thread combines a run of neighbouring updates."""

from __future__ import annotations

import math

from relax_fuse.emit.emitter import Emitter
from relax_fuse.ir.axes import stride
from relax_fuse.ir.index import ONE, Index
from relax_fuse.ir.value import Value
from relax_fuse.kinds.scatter import ScatterKernel

THREADS = 256
_WIDEST_RUN = 4


def update_lanes(kernel: ScatterKernel) -> int:
    """How many updates in a row go to one aligned run of the result."""
    scatter = kernel.scatter
    for last in scatter.axes[-1:]:
        if stride(scatter.offset, last) is ONE and scatter.dtype == "float32":
            return math.gcd(_WIDEST_RUN, last.extent.factor, (scatter.offset - last).factor)
    return 1


def combiner(kernel: ScatterKernel) -> str:
    return {"add": "Sum", "mul": "Product", "max": "Most", "min": "Least"}[kernel.scatter.combine]


def fill_run(emitter: Emitter, lane: Index, update: Value) -> None:
    emitter.line(f"{emitter.each(lane)}run[{emitter.text(lane)}] = {emitter.text(update)};")
