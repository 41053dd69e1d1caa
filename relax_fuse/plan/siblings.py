"""Joins the products of one input into one kernel, with the row kernel that makes that input and
the small kernels that read their results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from relax_fuse.ir.node import find
from relax_fuse.ir.value import TRUE, Load, Lookup, Tensor
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.matrix_vector import as_product
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.kinds.siblings import InTwoSteps, SiblingKernel

from .abilities import Abilities
from .counters import can_check_ahead, launches_spared, with_counters
from .followers import as_epilogues, is_plain_matrix
from .steps import Step

#: How many other kernels a product may move past, which keeps planning linear.
_FURTHEST = 8
# Limits on one kernel. They bound its parameters and its compile time.
_MOST_MEMBERS, _MOST_TENSORS = 8, 96


@dataclass(eq=False)
class _Family:
    """Kernels that will run as one. A kernel that is no product has no members."""

    planned: list[Kernel]
    members: list[GemmKernel]
    prologue: Kernel | None = None
    for_tiles: InTwoSteps | None = None
    tails: tuple[Kernel, ...] = ()

    @property
    def kernel(self) -> Kernel:
        if len(self.planned) == 1:
            return self.planned[0]
        return SiblingKernel.of(self.members, self.prologue, self.for_tiles, self.tails)


def join_siblings(
    steps: Sequence[Step], aliases: Mapping[Tensor, Tensor], abilities: Abilities
) -> list[Step]:
    """Nothing moves past a step that is no kernel."""
    joiner = _Joiner(steps, aliases, abilities)
    runs = [list(run) for _, run in groupby(steps, lambda step: isinstance(step, Kernel))]

    def joined(*, takes_tails: bool) -> list[Step]:
        return [x for run in runs for x in joiner.join(run, takes_tails=takes_tails)]

    ordered = joined(takes_tails=True)
    # Their counter takes a launch itself.
    if (spared := sum(map(launches_spared, ordered))) > 1:
        return with_counters(ordered, joiner.storage)
    return joined(takes_tails=False) if spared else ordered


class _Joiner:
    def __init__(
        self, steps: Sequence[Step], aliases: Mapping[Tensor, Tensor], abilities: Abilities
    ) -> None:
        self._aliases, self._abilities = aliases, abilities
        self._viewed = set(aliases.values())
        self._readers: dict[Tensor, list[Step]] = defaultdict(list)
        for step in steps:
            for tensor in step.inputs:
                self._readers[tensor].append(step)

    def join(self, run: Sequence[Step], *, takes_tails: bool) -> Sequence[Step]:
        if not (kernels := [step for step in run if isinstance(step, Kernel)]):
            return run
        families: list[_Family] = []
        for kernel in kernels:
            product = as_product(kernel)
            families.append(_Family([kernel], [product] if product else []))
            if product:
                self._join_last(families)
        for at in reversed(range(len(families))):
            self._take_followers(families, at)
        # A prologue waits for nothing, but with a symbolic M it would serve only the fewest rows.
        families = self._with_prologues(families, are_static=True)
        for at in reversed(range(len(families) * takes_tails)):
            self._take_tails(families, at)
        return [family.kernel for family in self._with_prologues(families, are_static=False)]

    def _with_prologues(self, families: Sequence[_Family], *, are_static: bool) -> list[_Family]:
        joined: list[_Family] = []
        for family in families:
            if family.members and bool(family.members[0].axes[1].extent.constant) == are_static:
                self._take_prologue(family, joined)
            joined.append(family)
        return joined

    def _join_last(self, families: list[_Family]) -> None:
        last = families[-1]
        for at in reversed(range(len(families) - 1)[-_FURTHEST:]):
            family = families[at]
            if not self._are_siblings(family, last):
                continue
            both = _Family([*family.planned, *last.planned], [*family.members, *last.members])
            if moved := self._gathered(families[at:], [family, last], both):
                families[at:] = moved
                return

    def _are_siblings(self, family: _Family, other: _Family) -> bool:
        members = [*family.members, *other.members]
        return (
            len(members) > 1
            and _fit_one_kernel(members)
            and members[0].axes[1] is members[-1].axes[1]
            and not _left_tensors(members[0]).isdisjoint(_left_tensors(members[-1]))
            and self._commutes(family, [other])
            and self._abilities.can_share_launch(members, None)
        )

    def _take_followers(self, families: list[_Family], at: int) -> None:
        family, later = families[at], families[at + 1 : at + 1 + _FURTHEST]
        near = {id(x.planned[0]) for x in later if _could_follow(x)}
        products = [x for x in family.members if self._is_read_only_by(x, near)]
        readers = {id(reader) for x in products for reader in self._readers[x.outputs[0]]}
        followers = [x for x in later if id(x.planned[0]) in readers]
        if not followers or not self._are_independent(family, products, followers):
            return
        steps = InTwoSteps(tuple(family.members), tuple(x.planned[0] for x in followers))
        indices = find(Lookup, [root for x in steps.followers for root in x.roots])
        if any(use.tensor in steps.between for use in find(Load, indices)):
            return  # The guard could not tell that both forms look up the same.
        if not (parts := as_epilogues(products, steps.followers)):
            return
        members = [*parts, *(x for x in family.members if all(x is not y for y in products))]
        if not _fit_one_kernel(members) or not self._abilities.can_join_steps(members, steps):
            return
        whole = _Family([*family.planned, *steps.followers], members, for_tiles=steps)
        span = [family, *later[: later.index(followers[-1]) + 1]]
        if moved := self._gathered(span, [family, *followers], whole):
            families[at : at + len(span)] = moved

    def _take_tails(self, families: list[_Family], at: int) -> None:
        family = families[at]
        for later in families[at + 1 : at + 1 + _FURTHEST] if family.members else ():
            if not _could_be_tail(later) or not (tail := self._as_tail(later, family)):
                continue
            whole = replace(family, planned=family.planned + later.planned)
            whole.tails = (*family.tails, tail)
            start, end = families.index(family, at), families.index(later, at) + 1
            if (
                start < end
                and _fit_one_kernel(whole.members, whole.tails)
                and self._abilities.can_take_tails(whole.members, whole.tails, False)
                and (moved := self._gathered(families[start:end], [family, later], whole))
            ):
                families[start:end], family = moved, whole
        if (steps := family.for_tiles) and family.members[0].axes[1].extent.constant is None:
            kernels = (*steps.followers, *family.tails)
            family.for_tiles = replace(
                steps,
                are_tails=_are_checked_ahead(kernels, steps.between)
                and self._abilities.can_take_tails(steps.products, kernels, True),
            )

    def _as_tail(self, later: _Family, family: _Family) -> Kernel | None:
        """With the family's results under their own names. None unless it reads one."""
        made = {x for kernel in (*family.members, *family.tails) for x in kernel.outputs}
        (kernel,), (read, written) = later.planned, self._accessed(family)
        results = {x: result for x in kernel.inputs for result in self._names(x) if result in made}
        # Within one launch, no storage may go by two pointers if either is stored to.
        others = self.storage([*(x for x in kernel.inputs if x not in results), *kernel.outputs])
        is_apart = written.isdisjoint(others) and read.isdisjoint(self.storage(kernel.outputs))
        is_known = _are_checked_ahead([kernel], results)
        return kernel.reading(results) if results and is_apart and is_known else None

    def _names(self, tensor: Tensor) -> list[Tensor]:
        """Itself, and what it is a view of."""
        names = [tensor]
        while names[-1] in self._aliases:
            names.append(self._aliases[names[-1]])
        return names

    def _is_read_only_by(self, product: GemmKernel, kernels: set[int]) -> bool:
        result = product.outputs[0]
        readers = {id(reader) for reader in self._readers[result]}
        is_own = is_plain_matrix(product) and result not in self._viewed
        return is_own and bool(readers) and readers <= kernels

    def _are_independent(
        self, family: _Family, products: Sequence[GemmKernel], followers: Sequence[_Family]
    ) -> bool:
        """Whether the results of `products` are all that ties these kernels to each other."""
        read, written = self._accessed(family)
        kept = written - {product.outputs[0] for product in products}
        return all(
            self._commutes(follower, followers[:at])
            and kept.isdisjoint(its_read)
            and its_written.isdisjoint(read | written)
            # Its stores may go to different blocks, so none may load what another overwrites.
            and its_written.isdisjoint(self.storage(x.tensor for x in follower.planned[0].loads))
            for at, follower in enumerate(followers)
            for its_read, its_written in [self._accessed(follower)]
        )

    def _gathered(
        self, span: list[_Family], parts: Sequence[_Family], whole: _Family
    ) -> list[_Family] | None:
        """`span` with `whole` in place of its `parts`. None if a kernel must run between them."""

        def can_precede(others: Sequence[_Family]) -> bool:
            return all(
                self._commutes(part, (x for x in span[: span.index(part)] if x in others))
                for part in parts
            )

        others = [x for x in span if x not in parts]
        if can_precede(others):
            return [whole, *others]
        later: list[_Family] = []
        for other in others:
            ahead = (x for x in span[: span.index(other)] if x in parts or x in later)
            later += [] if self._commutes(other, ahead) else [other]
        earlier = [x for x in others if x not in later]
        return [*earlier, whole, *later] if can_precede(later) else None

    def _take_prologue(self, family: _Family, earlier: list[_Family]) -> None:
        for at in reversed(range(len(earlier))[-_FURTHEST:]):
            maker, *others = earlier[at].planned
            if others or not isinstance(maker, RowKernel) or not self._makes_left(maker, family):
                continue
            overwritten = self.storage(x for kernel in family.planned for x in kernel.overwritten)
            if (
                overwritten.isdisjoint(self.storage(maker.inputs))
                and self._commutes(earlier[at], earlier[at + 1 :])
                and self._abilities.can_share_launch(family.members, maker)
            ):
                family.planned.append(maker)
                family.prologue = maker
                del earlier[at]
                return

    def _makes_left(self, maker: Kernel, family: _Family) -> bool:
        """Whether its one result goes into the members' left operands, and nowhere else."""
        result, *others = maker.outputs
        is_own = not (others or result.overwrites or result in self._viewed)
        readers = self._readers[result]
        return (
            is_own
            and all(any(reader is x for x in family.planned) for reader in readers)
            and all(result in _left_tensors(member) for member in family.members)
            and not any(result in _right_tensors(member) for member in family.members)
            and not any(result in tail.inputs for tail in family.tails)
        )

    def _commutes(self, family: _Family, others: Iterable[_Family]) -> bool:
        read, written = self._accessed(family)
        return all(
            written.isdisjoint(its_read | its_written) and read.isdisjoint(its_written)
            for its_read, its_written in map(self._accessed, others)
        )

    def _accessed(self, family: _Family) -> tuple[set[Tensor], set[Tensor]]:
        read = self.storage(x for kernel in family.planned for x in kernel.inputs)
        return read, self.storage(x for kernel in family.planned for x in kernel.outputs)

    def storage(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """For each, the first of the tensors that have lain where it does."""
        firsts = set()
        for tensor in tensors:
            while earlier := self._aliases.get(tensor, tensor.overwrites):
                tensor = earlier
            firsts.add(tensor)
        return firsts


def _fit_one_kernel(members: Sequence[GemmKernel], tails: Sequence[Kernel] = ()) -> bool:
    tensors = sum(len(part.inputs) + len(part.outputs) for part in (*members, *tails))
    return len(members) <= _MOST_MEMBERS and tensors <= _MOST_TENSORS


def _could_follow(family: _Family) -> bool:
    kernel = family.planned[0]
    is_elementwise = type(kernel) is PointwiseKernel and not kernel.reductions
    return is_elementwise and kernel.live is TRUE and all(x.onto is None for x in kernel.stores)


def _are_checked_ahead(tails: Sequence[Kernel], made: Collection[Tensor]) -> bool:
    """A check calls the driver, which would serialise the wgmmas of their launch."""
    return all(can_check_ahead(index, made) for tail in tails for index in tail.checks)


def _could_be_tail(family: _Family) -> bool:
    kernel = family.planned[0]
    is_own_launch = type(kernel) in (PointwiseKernel, RowKernel) and not family.members
    return is_own_launch and kernel.live is TRUE and all(x.onto is None for x in kernel.stores)


def _left_tensors(product: GemmKernel) -> set[Tensor]:
    sides = (side for x in product.products for side in x.body.children)
    return {use.tensor for use in find(Load, (x for x in sides if product.axes[2] not in x.free))}


def _right_tensors(product: GemmKernel) -> set[Tensor]:
    sides = (side for x in product.products for side in x.body.children)
    return {use.tensor for use in find(Load, (x for x in sides if product.axes[2] in x.free))}
