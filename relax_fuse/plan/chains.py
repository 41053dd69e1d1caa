"""Finds chains of two products whose scores, in between, need never be stored.

From a first product, everything as large as its result must lead only to reductions along one of
its axes, the keys: a second product, and statistics of each row. Each of those is rewritten to
compute its own scores, as states of a `Running` reduction, and the planner fuses them as usual.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate, size
from relax_fuse.ir.index import ONE, ZERO, Axis, Role
from relax_fuse.ir.node import Rewriter, find, substitute
from relax_fuse.ir.positions import with_positions
from relax_fuse.ir.stage import Scatter, SourceOp, Stage, inline
from relax_fuse.ir.value import Load, Op, Reduce, Tensor, Value, before_widening, const, less, op
from relax_fuse.kinds.attention import AttentionKernel
from relax_fuse.kinds.row import is_short

from .abilities import Abilities
from .cost import ROUND_TRIP_INSTRUCTIONS, chain_costs
from .factoring import Factoring, Unfactorable
from .reductions import epilogue_ends, readers_of
from .refusal import Refusal
from .views import live_stages

#: In stages. It bounds a score's registers, and keeps the search linear.
_LONGEST_CHAIN = 96
#: A statistic may run over this many more terms than there are keys, as with a sink.
_MOST_EXTRA_TERMS = 4
#: With no statistic and no batch, a chain must be this much longer than it is wide.
_LONG_AND_THIN = 4


@dataclass
class _Chain:
    dot: Stage
    #: The stages as large as the scores, the first product among them.
    scores: dict[Tensor, Stage]
    #: Reductions of those other than the second product, and what follows from them alone.
    statistics: dict[Tensor, Stage] = field(default_factory=dict)
    mixes: list[Stage] = field(default_factory=list)


def stream_chains(
    stages: Sequence[Stage], needed: Collection[Tensor], abilities: Abilities
) -> tuple[list[Stage], list[Refusal]]:
    """The stages with each chain rewritten, and why any that has statistics was not."""
    widest = abilities.widest_head
    dots = [s for s in stages if _is_product(s) and s.reduction.axis.extent.hi <= widest]  # type: ignore[union-attr]
    if not dots:
        return list(stages), []
    finder = _Finder(stages, needed, widest)
    refusals = []
    # In a narrow model a projection and the scores are a chain too, which must not claim them.
    for found in sorted(filter(None, map(finder.chain_from, dots)), key=_merit, reverse=True):
        if chain := finder.chain_from(dot := found.dot):
            try:
                finder.rewrite(chain)
            except Unfactorable as reason:
                if chain.statistics:
                    ops = (dot.ops[0], chain.mixes[0].ops[0])
                    refusals.append(Refusal(ops, f"the scores are stored, as {reason}"))
    return live_stages(finder.in_order(), set(needed)), refusals


def _merit(chain: _Chain) -> tuple[bool, float]:
    ops = find(Op, [stage.body for stage in chain.scores.values()])  # type: ignore[misc]
    return any(x.name.startswith("exp") for x in ops), estimate(chain.dot.tensor.size)


def _stands_alone(stage: Stage) -> bool:
    return isinstance(stage.body, Scatter) or stage.ordered is not None


def _is_product(stage: Stage) -> bool:
    reduction = stage.reduction
    if reduction is None or reduction.combine != "add" or reduction.dtype != "float32":
        return False
    body = reduction.body
    is_pair = isinstance(body, Op) and body.name == "mul" and body.args[0] is not body.args[1]
    # A routing's products skip their padding by tiles of rows, which a chain does not.
    is_routed = any(use.tensor.padded_runs or use.tensor.rows_named for use in stage.loads)
    return is_pair and not is_routed and all(reduction.axis in x.free for x in body.children)


class _Finder:
    def __init__(self, stages: Sequence[Stage], needed: Collection[Tensor], widest: int) -> None:
        self._stages, self._needed, self._widest = stages, needed, widest
        self._position = {stage.tensor: at for at, stage in enumerate(stages)}
        self._readers = readers_of(stages)
        self._costs = chain_costs(stages, needed)
        self._ends = epilogue_ends(stages, self._readers, needed)
        self._rewritten: dict[Tensor, Stage] = {}
        self._taken: set[Tensor] = set()
        #: Statistics that move to just before their second product.
        self._moved: dict[Tensor, int] = {}

    def in_order(self) -> list[Stage]:
        def place(stage: Stage) -> tuple[int, bool]:
            moved = self._moved.get(stage.tensor)
            return (self._position[stage.tensor], True) if moved is None else (moved, False)

        return [self._rewritten.get(s.tensor, s) for s in sorted(self._stages, key=place)]

    def chain_from(self, dot: Stage) -> _Chain | None:
        chain = _Chain(dot, {dot.tensor: dot})
        frontier = sorted(self._readers.get(dot.tensor, ()))
        while frontier:
            stage = self._stages[heapq.heappop(frontier)]
            read = {use.tensor for use in stage.loads}
            is_long = len(chain.scores) + len(chain.statistics) > _LONGEST_CHAIN
            if read.isdisjoint(chain.scores):
                is_per_row = any(t.size is stage.tensor.size for t in read & {*chain.statistics})
                if is_long or stage.reduction or stage.ordered or not is_per_row:
                    continue
                chain.statistics[stage.tensor] = stage
            elif is_long or _stands_alone(stage) or stage.tensor in self._taken:
                return None
            elif stage.reduction is None:
                chain.scores[stage.tensor] = stage
            elif _is_product(stage) and sum(self._sides(stage, chain)) == 1:
                chain.mixes.append(stage)
                continue
            else:
                chain.statistics[stage.tensor] = stage
            for reader in set(self._readers.get(stage.tensor, ())) - set(frontier):
                heapq.heappush(frontier, reader)
        is_free = self._taken.isdisjoint(chain.scores)
        return chain if is_free and len(chain.mixes) == 1 else None

    @staticmethod
    def _sides(product: Stage, chain: _Chain) -> list[bool]:
        """Whether each operand reads the scores."""
        assert product.reduction is not None
        sides = product.reduction.body.children
        return [any(use.tensor in chain.scores for use in find(Load, [x])) for x in sides]

    def rewrite(self, chain: _Chain) -> None:
        """Raises `Unfactorable`, and changes nothing, if the scores must be stored."""
        (mix,) = chain.mixes
        assert mix.reduction is not None
        if any(tensor in self._needed for tensor in chain.scores):
            raise Unfactorable("they are a result too")
        if is_short(mix.reduction):
            raise Unfactorable("there are too few keys to fill a tile")
        key = Axis.of(Role.KEY, mix.reduction.axis.extent)
        folded = [source for stage in chain.scores.values() for source in stage.ops]
        reductions = [mix, *(s for s in chain.statistics.values() if s.reduction)]
        terms = {stage: self._term(stage, chain, key, folded) for stage in reductions}
        weight, value = terms[mix].children[:: 1 if self._sides(mix, chain)[0] else -1]
        assert isinstance(weight, Value) and isinstance(value, Value)
        is_normalised = any(use.tensor in chain.statistics for use in find(Load, [weight]))
        largest = max(estimate(tensor.size) for tensor in chain.scores)
        has_peak = is_normalised and any(x.name.startswith("exp") for x in find(Op, [weight]))
        if not has_peak and largest > 2 * estimate(chain.dot.tensor.size):
            raise Unfactorable("they are broadcast, so the first product would be repeated")
        factoring = Factoring(key, chain.statistics, has_peak=has_peak)

        rewritten = {}
        for stage, term in terms.items():
            if stage is mix:
                state = factoring.mix(weight, value)
                # With no keys there is no factor to move.
                state = op("select", less(ZERO, key.extent), state, const(0, "float32"))
            else:
                state = self._statistic(stage, term, chain, factoring)
            body = substitute(stage.body, {stage.reduction: state})
            all_ops = tuple(dict.fromkeys([*stage.ops, *folded]))
            rewritten[stage.tensor] = replace(stage, body=body, ops=all_ops)
        self._require_tiles(rewritten[mix.tensor], bool(chain.statistics))
        if not all(stage.running for stage in rewritten.values()):
            raise Unfactorable("a statistic is not of the scores that are weighed")
        self._rewritten |= rewritten
        self._taken |= {*chain.scores, *rewritten}
        self._move_ahead(chain)

    def _statistic(self, stage: Stage, term: Value, chain: _Chain, factoring: Factoring) -> Value:
        reduction, keys = stage.reduction, chain.mixes[0].reduction.axis.extent  # type: ignore[union-attr]
        assert reduction is not None
        if reduction.combine not in ("add", "max") or reduction.dtype != "float32":
            raise Unfactorable(f"{stage.ops[0].name} takes neither their maximum nor their sum")
        state = factoring.total(term) if reduction.combine == "add" else factoring.maximum(term)
        for extra in range((reduction.axis.extent - keys).constant or 0):
            last = _inlined(
                substitute(reduction.body, {reduction.axis: keys + extra}), chain.scores
            )
            if find(Reduce, [last]):
                raise Unfactorable("only some of their keys are weighed")
            state = op(reduction.combine, state, last)
        return state

    def _term(self, stage: Stage, chain: _Chain, key: Axis, folded: list[SourceOp]) -> Value:
        """The term of `stage`'s reduction at `key`, computed from the query and the key on."""
        reduction, product = stage.reduction, chain.dot.reduction
        assert reduction is not None and product is not None
        if (reduction.axis.extent - key.extent).constant not in range(_MOST_EXTRA_TERMS + 1):
            raise Unfactorable(f"{stage.ops[0].name} reduces them along another axis")
        term = _inlined(substitute(reduction.body, {reduction.axis: key}), chain.scores)
        term = substitute(term, {product.axis: Axis.of(Role.K, product.axis.extent)})
        dots = find(Reduce, [term])
        if len(dots) != 1 or sum(key in side.free for side in dots[0].body.children) != 1:
            raise Unfactorable(f"{stage.ops[0].name} does not read one score for each key")
        query, keyed = sorted(dots[0].body.children, key=lambda side: key in side.free)
        rows = query.free - keyed.free
        operands = {*find(Load, dots)}
        if stage in chain.mixes:
            value = term.children[self._sides(stage, chain)[0]]
            operands |= {*find(Load, [value])}
            if any(use.tensor in chain.statistics for use in operands):
                raise Unfactorable("its values depend on them")
        for _ in range(_LONGEST_CHAIN):
            uses = [use for use in find(Load, [term]) if use not in operands]
            sides = {
                use: side
                for use in uses
                if use.tensor not in chain.statistics
                and (side := self._side_input(use, key in use.free and bool(rows & use.free)))
            }
            if not sides:
                break
            folded += [source for side in sides.values() for source in side.ops]
            term = _replacing(term, {use: side.at(use) for use, side in sides.items()})
        if not find(Reduce, [term := with_positions(term)]):
            raise Unfactorable("a mask hides every key")
        return term

    def _side_input(self, use: Load, is_square: bool) -> Stage | None:
        """The stage of a mask or a bias, if it is better computed within each score than loaded."""
        if use.tensor not in self._position or use.tensor in self._ends:
            return None
        stage, cost = self._stages[self._position[use.tensor]], self._costs[use.tensor]
        if stage.reduction or _stands_alone(stage):
            return None
        if is_square:
            return stage if cost.bytes_read <= max(use.tensor.itemsize, 4) else None
        return stage if cost.instructions <= ROUND_TRIP_INSTRUCTIONS / 2 else None

    def _require_tiles(self, mix: Stage, has_statistics: bool) -> None:
        running = mix.running
        if running is None:
            raise Unfactorable("its weights are not of one score")
        roles, _ = AttentionKernel.roles(mix.axes, running)
        width = size(roles[Role.N])
        if width is ONE or width.hi > self._widest or width.constant is None:
            raise Unfactorable(f"its values do not have a fixed width from 2 to {self._widest}")
        if (depth := running.dot.axis.extent.constant) is None:
            raise Unfactorable("its keys do not have a fixed width")
        is_thin = estimate(running.key.extent) > _LONG_AND_THIN * max(depth, width.constant)
        is_half = all(before_widening(x).dtype in dtypes.HALVES for x in running.operands)
        # With no softmax this may be a perceptron, and float32 is quicker in a GEMM.
        is_layers = not roles[Role.BATCH] and (has_statistics or not (is_half and is_thin))
        if not running.peak and (is_layers or not (is_half or is_thin)):
            raise Unfactorable("two GEMMs serve as well")

    def _move_ahead(self, chain: _Chain) -> None:
        """The planner goes backwards, and should meet the second product before any statistic."""
        at = self._position[chain.mixes[0].tensor]
        for tensor, stage in chain.statistics.items():
            read = (use.tensor for use in self._rewritten.get(tensor, stage).loads)
            is_ready = all(self._moved.get(t) == at or self._position.get(t, 0) < at for t in read)
            if is_ready and self._position[tensor] > at:
                self._moved[tensor] = at


def _inlined(value: Value, stages: dict[Tensor, Stage]) -> Value:
    while any(use.tensor in stages for use in find(Load, [value])):
        value = inline(value, stages)
    return value


def _replacing(value: Value, loads: dict[Load, Value]) -> Value:
    return Rewriter(definitions=loads)(value)  # type: ignore[no-any-return]
