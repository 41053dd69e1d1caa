"""The plan of a function: its kernels, buffers and order, before anything is lowered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

from tvm import relax

from relax_fuse.bridge.walks import op_name
from relax_fuse.ir.exchange import Exchange
from relax_fuse.ir.printer import show_tensor
from relax_fuse.ir.stage import SourceOp, Stage
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel

from .refusal import Refusal


@dataclass(frozen=True, eq=False)
class Outside:
    """A step that is no kernel of ours. Nothing moves past a fence, which may do anything."""

    inputs: Sequence[Tensor]
    is_fence: bool


@dataclass(frozen=True, eq=False)
class Kept(Outside):
    """A binding that stays. If it `is_copied`, it must not stay the view that it would run as."""

    binding: relax.Binding
    is_copied: bool = False

    def __str__(self) -> str:
        return f"{self.binding.var.name} stays as {op_name(self.binding.value) or 'it is'}"


@dataclass(frozen=True, eq=False)
class Named(Outside):
    """Gives a lifted `value`, a tensor or a nested tuple, back to the variable that held it."""

    var: relax.Var
    value: Any

    def __str__(self) -> str:
        return f"{self.var.name} is handed to Relax"


@dataclass(frozen=True, eq=False)
class Branch(Outside):
    var: relax.Var
    condition: relax.Expr
    then: Plan
    otherwise: Plan

    def __str__(self) -> str:
        then, otherwise = (indent(str(side), "  ") for side in (self.then, self.otherwise))
        return f"{self.var.name} is one of\n{then}\nand\n{otherwise}"


@dataclass(eq=False)
class Linked:
    """A kernel and its part in exchanges. It stores what it sends to `outbox`."""

    kernel: Kernel
    gathered: Exchange | None = None
    pushed: Exchange | None = None
    received: Exchange | None = None
    sent: Exchange | None = None
    outbox: Tensor | None = None
    ops: set[SourceOp] = field(default_factory=set)

    @property
    def exchanges(self) -> list[Exchange]:
        return [x for x in (self.gathered, self.pushed, self.received, self.sent) if x]

    @property
    def inputs(self) -> list[Tensor]:
        """Those in ordinary memory."""
        wanted = list(self.kernel.inputs)
        wanted += [tensor for x in (self.gathered, self.pushed) if x for tensor in x.inputs]
        wanted += self.sent.inputs[1:] if self.sent else []
        arriving = [exchange.result for exchange in self.exchanges]
        return [tensor for tensor in dict.fromkeys(wanted) if tensor not in arriving]

    @property
    def outputs(self) -> list[Tensor]:
        stored = [tensor for tensor in self.kernel.outputs if tensor is not self.outbox]
        return [*stored, *([self.gathered.result] if self.gathered else [])]

    def __str__(self) -> str:
        return "\n".join([str(self.kernel), *(f"  with {x}" for x in self.exchanges)])


Step = Kernel | Linked | Exchange | Outside


@dataclass(frozen=True)
class Plan:
    """For a function's body or a branch of it. `steps` are in the order in which they run."""

    stages: Sequence[Stage]
    steps: Sequence[Step]
    #: Where the tensors from outside are.
    sources: Mapping[Tensor, relax.Expr]
    #: Tensors that are only another shape for a buffer.
    aliases: Mapping[Tensor, Tensor]
    #: Those of its branches too.
    refusals: Sequence[Refusal]
    result: relax.Expr
    #: The last version of each parameter that it writes in place.
    updated: Sequence[Tensor] = ()

    @property
    def buffers(self) -> list[Tensor]:
        """The tensors that its steps leave in memory."""
        return [x for step in self.steps if not isinstance(step, Outside) for x in step.outputs]

    @property
    def unreturned(self) -> list[Tensor]:
        """Those of `updated` that only the caller's own handle on the parameter is sure to show."""
        results = set(relax.analysis.free_vars(self.result))
        named = (step for step in self.steps if isinstance(step, Named) and step.var in results)
        returned = {tensor for step in named for tensor in step.inputs}
        return [version for version in self.updated if version not in returned]

    def __str__(self) -> str:
        buffers = (f"buffer {show_tensor(tensor)}" for tensor in self.buffers)
        views = (f"view {show_tensor(view)} of {of.name}" for view, of in self.aliases.items())
        return "\n".join([*buffers, *views, *map(str, self.steps)])
