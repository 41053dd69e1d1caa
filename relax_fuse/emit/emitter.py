"""The one emitter of expressions, for every kind of kernel.

A schedule describes one thread's work with *unrolled* variables. Each node becomes a register
array over the unrolled variables that it depends on, so whatever is common to them is computed
once, and all of a thread's loads are in flight before the first is used.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import size
from relax_fuse.ir.index import (
    ZERO,
    Clamped,
    Extremum,
    Index,
    Quotient,
    Remainder,
    Sum,
    Symbol,
    Var,
    as_index,
)
from relax_fuse.ir.node import Node, postorder
from relax_fuse.ir.value import (
    TRUE,
    Conditional,
    Const,
    IndexValue,
    IsNegative,
    Load,
    Lookup,
    Op,
    Reduce,
    Tensor,
    Value,
    before_widening,
    identity,
    op,
)

from .pairs import HERE, NEXT, paired
from .spelling import Access, Parameters, c_type, index_type, literal, string_literal
from .vectors import Window, window


class Given(Value):
    """A value that the schedule computes itself, as an array over `dims`."""

    def __init__(self, dtype: str, dims: Iterable[Var]) -> None:
        super().__init__(dtype)
        self.free = frozenset(dims)


@dataclass(frozen=True)
class _Array:
    name: str
    dims: tuple[Var, ...] = ()
    #: Set where the last dimension is a run of memory, indexed by an expression of the lanes.
    position: Index | None = None


class Emitter:
    def __init__(self, parameters: Parameters) -> None:
        self.lines: list[str] = []
        self.parameters = parameters
        #: Tensors that would only crowd the caches.
        self.read_once: set[Tensor] = set()
        self._shared: dict[Tensor, str] = {}
        self._unchecked: list[Lookup] = []
        self._holds_checks = False
        self._known: dict[Node, _Array] = {}
        self._unrolled: dict[Var, str] = {}
        self._lanes: list[Var] = []
        self._reduced: set[Var] = set()
        self._shifted: Mapping[Var, str] = {}
        self._depth = 1
        self._names = 0

    # What a schedule declares.

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def place(self, blocks: Index, threads: int) -> tuple[Var, Var]:
        """The variables for this thread's block, and for its place in the block."""
        self.parameters.place = block, thread = Var("block", blocks), Var("thread", threads)
        for var, source in ((block, "blockIdx.x"), (thread, "threadIdx.x")):
            self.line(f"const {index_type(var)} {var.name} = {source};")
            self.name(var)
        return block, thread

    def argument(self, name: str, extent: Index | int) -> Var:
        """A variable for the C++ variable `name`, which is already in scope."""
        self.name(var := Var(name, extent))
        return var

    def provide(self, node: Given, name: str, dims: Iterable[Var], position: Index) -> None:
        """Says that `node` lies in the C++ array `name`, indexed by `dims` and then `position`."""
        self._known[node] = _Array(name, tuple(dims), position)

    def shared(self, count: int, dtype: str) -> Tensor:
        """An array in the block's shared memory, which is loaded and stored like any tensor."""
        tensor = Tensor(name := self._fresh(), (as_index(count),), dtype)
        self._shared[tensor] = name
        self.line(f"__shared__ __align__(16) {c_type(dtype)} {name}[{count}];")
        return tensor

    def name(self, var: Var) -> None:
        """Says that a C++ variable called `var.name` is in scope."""
        assert var.name not in self._unrolled.values(), f"a loop would shadow {var.name}"
        self._known[var] = _Array(var.name)

    def array(self, node: Node) -> str:
        """The variable that holds all of a computed node."""
        return self._known[node].name

    def unroll(self, name: str, count: int, *, lanes: bool = False) -> Index:
        """A variable that each thread runs through. Accesses may be vectorised along `lanes`."""
        assert _Array(name) not in self._known.values(), f"a loop would shadow {name}"
        return ZERO if count == 1 else self._unroll(Var(name, count), name, lanes)

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        outside = dict(self._known), self._unchecked, self._holds_checks
        self._unchecked, self._holds_checks = [], False
        self.line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        self.line(closing)
        self._known, self._unchecked, self._holds_checks = outside

    @contextmanager
    def checks_last(self) -> Iterator[None]:
        """Indices of this scope are checked at its end: a branch slows each shuffle after it."""
        self._holds_checks = True
        yield
        self._holds_checks = False
        self._check_indices()

    def declare(self, node: Node, type_name: str) -> str:
        dims = self._dims(node)
        self._known[node] = array = _Array(self._fresh(), dims)
        self.line(f"{type_name} {array.name}{_extents(dims)};")
        return array.name

    def each(self, *nodes: Node) -> str:
        """The loops over every unrolled variable of `nodes`, to put in front of a statement."""
        return self._loops(self._dims(*nodes))

    # Values.

    def compute(self, *roots: Node) -> None:
        """Emits what `roots` need, the loads first."""
        self.fetch(roots)
        self._emit_all(roots)

    def fetch(self, roots: Iterable[Node], without: Iterable[Node] = ()) -> None:
        """Emits the loads of `roots`, but for those that depend on any of `without`."""
        self._emit_all([n for n in self._independent(roots, without) if isinstance(n, Load)])

    def hoist(self, roots: Iterable[Node], varying: Iterable[Node]) -> None:
        """Computes the parts of `roots` that do not depend on any of `varying`."""
        self.compute(*self._independent(roots, varying))

    def text(self, node: Node) -> str:
        """The C++ for a computed node, within loops over its unrolled variables."""
        if array := self._known.get(node):
            subscripts = [self.text(dim) for dim in array.dims]
            subscripts += [self.text(array.position)] if array.position else []
            return array.name + "".join(f"[{subscript}]" for subscript in subscripts)
        if isinstance(node, Var):
            return self._shifted.get(node) or self._unrolled[node]
        if isinstance(node, Symbol):
            return self.parameters.symbol(node)
        if isinstance(node, Const):
            return literal(node)
        if isinstance(node, IndexValue):
            return f"i64({self.text(node.index)})"
        assert isinstance(node, Sum), f"{type(node).__name__} is used before it is computed"
        return self._sum(node)

    def text_at(self, node: Node, places: Mapping[Var, str]) -> str:
        """As `text`, with some unrolled variables replaced by C++ expressions."""
        self._shifted = places
        text = self.text(node)
        self._shifted = {}
        return text

    def accumulator(self, reduction: Reduce, dims: Iterable[Var]) -> Given:
        total = Given(reduction.dtype, dims)
        self.declare(total, c_type(total.dtype))
        start = literal(identity(reduction.combine, total.dtype))
        self.line(f"{self.each(total)}{self.text(total)} = {start};")
        return total

    def accumulate(
        self, total: Value, combine: str, term: Value, over: Iterable[Node], mask: Value = TRUE
    ) -> None:
        """Combines `term` into `total` once for each point of the unrolled variables in `over`."""
        is_dot = combine == "add" and isinstance(term, Op) and term.name == "mul"
        parts = term.children if is_dot and term.dtype in dtypes.FLOATS else (term,)
        self.compute(*parts, mask)
        operands = ", ".join(self.text(node) for node in (*parts, total))
        update = f"{self.text(total)} = {'fma' if len(parts) == 2 else combine}({operands});"
        self.line(f"{self.each(total, term, mask, *over)}{self._guard(mask)}{update}")

    def store(
        self, tensor: Tensor, offset: Index, value: Value, mask: Value = TRUE, *, adds: bool = False
    ) -> None:
        if isinstance(value, Conditional):
            mask, value = op("logical_and", mask, value.mask), value.value
        self.compute(value, mask, offset)
        if tensor not in self._shared:
            self.parameters.writes.append(Access(tensor, offset, mask))
        pointer = self._pointer(tensor)
        run = self._window(tensor, offset, mask, exact=True)
        if run is None:
            place, text = f"{pointer}[{self.text(offset)}]", self.text(value)
            element = f"atomicAdd(&{place}, {text});" if adds else f"{place} = {text};"
            self.line(f"{self.each(offset, value, mask)}{self._guard(mask)}{element}")
            return
        lanes = self._dims(run.position)
        outer = [dim for dim in self._dims(run.start, value, mask) if dim not in lanes]
        with self.block(f"{self._loops(outer)}{self._guard(mask)}{{"):
            self.line(f"{c_type(tensor.dtype)} run[{run.count}];")
            self.line(f"{self._loops(lanes)}run[{self.text(run.position)}] = {self.text(value)};")
            function = f"{'add_to' if adds else 'store'}<{run.count}, {run.width}>"
            self.line(f"{function}({self.address(tensor, run.start)}, run);")

    def address(self, tensor: Tensor, offset: Index) -> str:
        return f"{self._pointer(tensor)} + ({self.text(offset)})"

    # One node.

    def _independent(self, roots: Iterable[Node], others: Iterable[Node]) -> list[Node]:
        dependent, independent = set(others), []
        for node in postorder(roots, self._known.__contains__):
            if isinstance(node, Reduce) and node.axis not in self._unrolled:
                self._unroll(node.axis, f"k{len(self._unrolled)}", lanes=True)
                self._reduced.add(node.axis)
            if node in dependent or not dependent.isdisjoint(node.children):
                dependent.add(node)
            else:
                independent.append(node)
        return independent

    def _emit_all(self, roots: Iterable[Node]) -> None:
        for node in postorder(roots, self._known.__contains__):
            if node not in self._known:
                self._emit(node)
        # After the loads, so that no branch stands between them.
        if not self._holds_checks:
            self._check_indices()

    def _check_indices(self) -> None:
        for index in self._unchecked:
            arguments = f"{string_literal(index.op)}, {self._operands(index)}"
            check = f"check_index<{_lookup_type(index)}>({arguments}, {self.text(index.active)});"
            self.line(self.each(index) + check)
        self._unchecked.clear()

    def _emit(self, node: Node) -> None:
        if isinstance(node, Load):
            self._load(node)
        elif isinstance(node, Reduce):
            total = self.accumulator(node, node.free)
            self.accumulate(total, node.combine, node.body, [node.axis])
            self._known[node] = self._known[total]
        elif isinstance(node, Op):
            self._op(node)
        elif isinstance(node, IsNegative):
            self._assign(node, "bool", f"{self.text(node.index)} < 0")
        elif isinstance(node, Quotient | Remainder | Extremum | Clamped | Lookup):
            self._assign(node, index_type(node), self._atom(node))
            self._unchecked += [node] if isinstance(node, Lookup) and node.op else []

    def _assign(self, node: Node, type_name: str, text: str) -> None:
        if self._dims(node):
            self.declare(node, type_name)
            self.lines[-1] += f" {self.each(node)}{self.text(node)} = {text};"
        else:
            self._known[node] = _Array(self._fresh())
            self.line(f"const {type_name} {self.text(node)} = {text};")

    def _op(self, node: Op) -> None:
        type_name, dims = c_type(node.dtype), self._dims(node)
        outer, lane = dims[:-1], dims[-1] if dims else None

        def further(part: Node, place: str) -> str:
            return self.text_at(part, {dims[-1]: place.format(self.text(dims[-1]))})

        if lane is None or (both := paired(node, lane, further)) is None:
            function = f"cast<{type_name}>" if node.name == "cast" else node.name
            self._assign(node, type_name, f"{function}({', '.join(map(self.text, node.args))})")
            return
        self.declare(node, type_name)
        loops = f"{self._loops(outer)}RF_EACH_PAIR({self.text(lane)}, {lane.extent.constant}) "
        self.lines[-1] += f" {loops}split({both}, {further(node, HERE)}, {further(node, NEXT)});"

    def _load(self, load: Load) -> None:
        if load.tensor not in self._shared:
            self.parameters.reads.append(Access(load.tensor, load.offset, load.mask))
        type_name = c_type(load.dtype)
        # What lies beside an element that is overwritten is another thread's to store.
        is_shared = self.parameters.successor(load.tensor) is not load.tensor
        run = self._window(load.tensor, load.offset, load.mask, exact=is_shared)
        if run is None:
            element = f"{self._pointer(load.tensor)}[{self.text(load.offset)}]"
            guarded = f"{self.text(load.mask)} ? {element} : {type_name}{{}}"
            self._assign(load, type_name, element if load.mask is TRUE else guarded)
            return
        name, outer = self._fresh(), self._dims(run.start, load.mask)
        self._known[load] = _Array(name, outer, run.position)
        arguments = [name + "".join(f"[{self.text(dim)}]" for dim in outer)]
        arguments.append(self.address(load.tensor, run.start))
        arguments += [] if load.mask is TRUE else [self.text(load.mask)]
        function = "load_once" if load.tensor in self.read_once else "load"
        self.line(
            f"{type_name} {name}{_extents(outer)}[{run.count}]; "
            f"{self._loops(outer)}{function}<{run.count}, {run.width}>({', '.join(arguments)});"
        )

    def _window(self, tensor: Tensor, offset: Index, mask: Value, *, exact: bool) -> Window | None:
        lanes = [lane for lane in self._lanes if lane in offset.free - mask.free]
        for choice in [lanes, *([lane] for lane in reversed(lanes))]:
            run = window(tensor, offset, choice)
            if run and not (exact and run.count != size(run.position.free).constant):
                return run
        return None

    def _operands(self, index: Lookup) -> str:
        return f"{self.text(index.value)}, {self.text(index.extent)}"

    def _atom(self, atom: Quotient | Remainder | Extremum | Clamped | Lookup) -> str:
        if isinstance(atom, Lookup):
            return f"wrap_and_clamp<{_lookup_type(atom)}>({self._operands(atom)})"
        sides = [side for side in atom.children if isinstance(side, Index)]
        left, right = map(self.text, sides)
        if isinstance(atom, Clamped):
            function, right = "min", f"{right} - 1"
        elif isinstance(atom, Extremum):
            function = atom.kind
        elif atom.numerator.lo >= 0:
            function = "quotient" if isinstance(atom, Quotient) else "remainder"
        else:
            function = "floor_div" if isinstance(atom, Quotient) else "floor_mod"
        return f"{function}<{index_type(*sides)}>({left}, {right})"

    def _sum(self, index: Sum) -> str:
        terms = []
        for monomial, factor in index.terms.items():
            parts = [self.text(atom) for atom in monomial]
            if parts and index_type(index) != index_type(monomial[0]):
                parts[0] = f"i64({parts[0]})"
            terms.append(" * ".join(parts + ([str(factor)] if factor != 1 or not parts else [])))
        return " + ".join(terms).replace("+ -", "- ") or "0"

    # Bookkeeping.

    def _pointer(self, tensor: Tensor) -> str:
        return self._shared.get(tensor) or self.parameters.tensor(tensor)

    def _unroll(self, var: Var, name: str, lanes: bool) -> Var:
        self._unrolled[var] = name
        self._lanes += [var] if lanes else []
        return var

    def _dims(self, *nodes: Node) -> tuple[Var, ...]:
        free = frozenset().union(*(node.free for node in nodes))
        dims = [var for var in self._unrolled if var in free]
        # The schedule's own lanes go last: that is where values lie in pairs.
        return tuple(sorted(dims, key=lambda var: var in self._lanes and var not in self._reduced))

    def _loops(self, dims: Sequence[Var]) -> str:
        return "".join(f"RF_EACH({self._unrolled[dim]}, {dim.extent.constant}) " for dim in dims)

    def _guard(self, mask: Value) -> str:
        return "" if mask is TRUE else f"if ({self.text(mask)}) "

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"


def _lookup_type(index: Lookup) -> str:
    is_small = dtypes.holds("int32", before_widening(index.value).dtype)
    return index_type(index.extent) if is_small else "i64"


def _extents(dims: Sequence[Var]) -> str:
    return "".join(f"[{dim.extent.constant}]" for dim in dims)
