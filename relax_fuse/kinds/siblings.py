"""Products of one input, which run as one launch whatever their widths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import Self

from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import Tensor

from .gemm import GemmKernel
from .kernel import Kernel


@dataclass(frozen=True)
class SiblingKernel(Kernel):
    """Its axes and stores are those of all of its parts. No member depends on another."""

    members: tuple[GemmKernel, ...] = ()
    #: A row kernel, such as a norm, whose one result only the members read.
    prologue: Kernel | None = None

    name = GemmKernel.name
    has_own_elements = False
    shows_its_threads = False

    @classmethod
    def of(cls, members: Sequence[GemmKernel], prologue: Kernel | None) -> Self:
        parts = [*([prologue] if prologue else []), *members]
        saved = [part.bytes_saved for part in parts]
        number = sum(x for x in saved if isinstance(x, int))
        formulas = [x for x in saved if isinstance(x, str)]
        return cls(
            tuple(dict.fromkeys(axis for part in parts for axis in part.axes)),
            tuple(store for part in parts for store in part.stores),
            tuple(sorted({op for part in parts for op in part.ops})),
            bytes_saved=" + ".join(formulas + [str(number)] * bool(number)) if formulas else number,
            members=tuple(members),
            prologue=prologue,
        )

    @property
    def inputs(self) -> list[Tensor]:
        own = self.prologue.outputs if self.prologue else []
        return [tensor for tensor in super().inputs if tensor not in own]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for member in self.members for tensor in member.outputs]

    def rewritten(self, rewrite: Rewriter) -> Self:
        members = [member.rewritten(rewrite) for member in self.members]
        return self.of(members, self.prologue and self.prologue.rewritten(rewrite))

    def __str__(self) -> str:
        parts = [*([self.prologue] if self.prologue else []), *self.members]
        return "\n".join(["as one kernel:", *(indent(str(part), "  ") for part in parts)])
