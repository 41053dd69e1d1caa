"""Updates that are combined into places that data chooses."""

from __future__ import annotations

from relax_fuse.ir.axes import stride
from relax_fuse.ir.index import ZERO, Var
from relax_fuse.ir.stage import Scatter

from .kernel import Kernel


class ScatterKernel(Kernel):
    """Its axes are those of its result, which it fills and then combines updates into."""

    name = "scatter"
    has_own_elements = False

    @property
    def scatter(self) -> Scatter:
        (store,) = self.stores
        assert isinstance(store.value, Scatter)
        return store.value

    @property
    def slices(self) -> list[Var]:
        """The axes of the updates that are also axes of the result."""
        offset = self.scatter.offset
        return [axis for axis in self.scatter.axes if stride(offset, axis) not in (None, ZERO)]

    @property
    def entries(self) -> list[Var]:
        """The others, along which updates may meet."""
        return [axis for axis in self.scatter.axes if axis not in self.slices]
