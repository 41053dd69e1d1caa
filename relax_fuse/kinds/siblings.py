"""Products of one input, which run as one launch whatever their widths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Self

from relax_fuse.ir.index import Index
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import Tensor

from .gemm import GemmKernel
from .kernel import Kernel


@dataclass(frozen=True)
class InTwoSteps:
    """Whole products, and the pointwise kernels that alone read the results of some."""

    products: tuple[GemmKernel, ...]
    followers: tuple[Kernel, ...]
    #: Whether, while the rows are still few, those run in the products' launch.
    are_tails: bool = False

    @property
    def between(self) -> tuple[Tensor, ...]:
        read = {tensor for follower in self.followers for tensor in follower.inputs}
        return tuple(x for product in self.products for x in product.outputs if x in read)

    def rewritten(self, rewrite: Rewriter) -> InTwoSteps:
        products = tuple(product.rewritten(rewrite) for product in self.products)
        followers = tuple(follower.rewritten(rewrite) for follower in self.followers)
        return replace(self, products=products, followers=followers)


@dataclass(frozen=True)
class SiblingKernel(Kernel):
    """Its axes and stores are those of all of its parts. No member depends on another."""

    members: tuple[GemmKernel, ...] = ()
    #: A row kernel, such as a norm, whose one result only the members read.
    prologue: Kernel | None = None
    #: What the members were made from, if they take their columns in an order that suits few rows.
    for_tiles: InTwoSteps | None = None
    #: Small row and pointwise kernels that come after the members, in order.
    tails: tuple[Kernel, ...] = ()
    #: A zero, in which a launch with tails counts its blocks. It is zero again afterwards.
    counter: Tensor | None = None

    name = GemmKernel.name
    has_own_elements = False
    shows_its_threads = False

    @classmethod
    def of(
        cls,
        members: Sequence[GemmKernel],
        prologue: Kernel | None = None,
        for_tiles: InTwoSteps | None = None,
        tails: Sequence[Kernel] = (),
    ) -> Self:
        parts = [*([prologue] if prologue else []), *members, *tails]
        whole = cls(
            tuple(dict.fromkeys(axis for part in parts for axis in part.axes)),
            tuple(store for part in parts for store in part.stores),
            (),
            members=tuple(members),
            prologue=prologue,
            for_tiles=for_tiles,
            tails=tuple(tails),
        )
        saved = [part.bytes_saved for part in whole.planned]
        number = sum(x for x in saved if isinstance(x, int))
        formulas = [x for x in saved if isinstance(x, str)]
        return replace(
            whole,
            ops=tuple(sorted({op for part in whole.planned for op in part.ops})),
            bytes_saved=" + ".join(formulas + [str(number)] * bool(number)) if formulas else number,
        )

    @property
    def rows(self) -> Index:
        return self.members[0].axes[1].extent

    @property
    def planned(self) -> list[Kernel]:
        """The kernels that it stands for."""
        steps = self.for_tiles or InTwoSteps(self.members, ())
        ahead = [self.prologue] if self.prologue else []
        return [*ahead, *steps.products, *steps.followers, *self.tails]

    @property
    def inputs(self) -> list[Tensor]:
        own = {store.tensor for store in self.stores}
        read = [tensor for tensor in super().inputs if tensor not in own]
        return [*read, self.counter] if self.counter else read

    @property
    def outputs(self) -> list[Tensor]:
        return list(dict.fromkeys(x for part in (*self.members, *self.tails) for x in part.outputs))

    def rewritten(self, rewrite: Rewriter) -> Self:
        members = [member.rewritten(rewrite) for member in self.members]
        tails = [tail.rewritten(rewrite) for tail in self.tails]
        prologue = self.prologue and self.prologue.rewritten(rewrite)
        for_tiles = self.for_tiles and self.for_tiles.rewritten(rewrite)
        return replace(self.of(members, prologue, for_tiles, tails), counter=self.counter)

    def __str__(self) -> str:
        parts = [*([self.prologue] if self.prologue else []), *self.members, *self.tails]
        return "\n".join(["as one kernel:", *(indent(str(part), "  ") for part in parts)])
