"""Cuts packed sequences into tiles of queries, none of which spans two.

So a tile has one range of keys, and a NaN in one sequence cannot reach another.
"""

from __future__ import annotations

from relax_fuse.ir.index import Axis, Index, Role, ceil_div
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import Tensor, Value, cast, const, index_value, load, lookup, op, reduce
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.row import RowKernel

from .passes import Heads, Keys, entry, position

#: The queries of a tile, over all the heads that share its keys.
_ROWS = 128


class Tiles:
    """A small kernel works out what each tile needs of its `sequence`, and keeps it in a table.

    Sequence s starts at the tile indptr[s] // height + s. That takes no running sum, and leaves
    about one tile empty for each sequence.
    """

    def __init__(self, indptr: Tensor, heads: Heads) -> None:
        self._heads, self._tokens, sequences = heads, heads.queries.shape[0], indptr.size - 1
        height = max(_ROWS // int(heads.group.hi), 1)
        self._tile = tile = Axis.of(Role.ROW, ceil_div(self._tokens, height) + sequences)
        self._batch, self._row = heads.batch_axis(tile.extent), heads.row_axis(height)
        self._columns: dict[Value, Tensor] = {}

        def first_tile(sequence: Index) -> Value:
            earlier = op("floor_div", entry(indptr, sequence), _integer(height))
            return op("add", earlier, index_value(sequence))

        each = Axis.of(Role.COLUMN, sequences)
        begun = reduce("add", each, cast(op("le", first_tile(each), index_value(tile)), "int32"))
        self.sequence = lookup(op("sub", begun, const(1, "int32")), sequences)
        place = op("sub", index_value(tile), first_tile(self.sequence))
        #: How many of the sequence's queries precede the tile, and how many are left from it on.
        self._before = op("mul", place, _integer(height))
        self._first = op("add", entry(indptr, self.sequence), self._before)
        self._left = op("sub", entry(indptr, self.sequence + 1), self._first)

    def kept(self, value: Value) -> Value:
        """A number of the tile's sequence, as the pass over keys reads it."""
        table = self._columns.setdefault(value, Tensor("tiles", (self._tile.extent,), "int32"))
        # The last tiles of a sequence have the most keys, so they start first.
        return load(table, [self._tile.extent - 1 - self._batch // self._heads.of_keys])

    def is_from(self, key: Index, first: Value) -> Value:
        return op("le", self.kept(first), position(key))

    def is_before(self, key: Index, end: Value) -> Value:
        """An empty tile sees no key."""
        end = op("select", op("lt", _integer(0), self._left), end, _integer(0))
        return op("lt", position(key), self.kept(end))

    def is_causal(self, key: Index, end: Value, applies: Value) -> Value:
        """The sequence's last query is level with the last key, which comes just before `end`."""
        diagonal = op("select", applies, op("sub", end, self._left), end)
        return op("le", position(key - self._row), self.kept(diagonal))

    def is_in_window(self, key: Index, end: Value, window: int, applies: Value) -> Value:
        """The sequence's first query is at `end`, and sees the `window` - 1 keys before it."""
        edge = op("sub", op("add", end, self._before), _integer(window))
        edge = op("select", applies, edge, _integer(-_ROWS))
        return op("lt", self.kept(edge), position(key - self._row))

    @property
    def token(self) -> Index:
        """A row's query."""
        return lookup(op("add", self.kept(self._first), position(self._row)), self._tokens)

    def kernels(self, keys: Keys, source: SourceOp) -> list[Kernel]:
        is_real = op("lt", position(self._row), self.kept(self._left))
        attention = self._heads.attend(self._batch, self._row, self.token, is_real, keys, source)
        stores = (Store(x, self._tile, cast(value, x.dtype)) for value, x in self._columns.items())
        return [RowKernel((self._tile,), tuple(stores), (source,)), attention]


def _integer(number: int) -> Value:
    return const(number, "int64")
