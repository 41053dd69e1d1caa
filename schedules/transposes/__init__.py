"""Pointwise kernels that read along one axis and write along another."""

from __future__ import annotations

from relax_fuse.emit.launch import Launch
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.target.options import Options

from .crossing import find_crossing
from .registers import interleaving, squares
from .tiles import through_tile


def schedule_transpose(kernel: Kernel, options: Options) -> Launch | None:
    """None if `kernel` exchanges no axes."""
    if (crossing := find_crossing(kernel)) is None:
        return None
    return interleaving(crossing, options) or through_tile(crossing) or squares(crossing)
