"""What a schedule returns: the launches of a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from relax_fuse.ir.index import Index
from relax_fuse.ir.value import FALSE, TRUE, Tensor, Value, op
from relax_fuse.target.hardware import Hardware

from .spelling import Parameters

#: What a block may have without asking.
_DEFAULT_SHARED_BYTES = 48 << 10
#: The most that the reductions of row kernels take, where they run in a product's blocks.
STATIC_SHARED_BYTES = 2 << 10


@dataclass(frozen=True)
class TensorMap:
    """A tensor as TMA sees it. Axes come innermost first; strides are in elements."""

    name: str
    tensor: Tensor
    extents: tuple[Index, ...]
    strides: tuple[Index, ...]
    box: tuple[Index, ...]


@dataclass(frozen=True)
class MainLoop:
    """The call of a hand-written loop that ends a kernel. Its hooks can be replaced until then."""

    function: str
    #: The arguments in order: C++ expressions over what the launch's `lines` define.
    hooks: Mapping[str, str]
    #: Statements that run just before the call.
    prologue: tuple[str, ...] = ()
    #: Whether one thread loads every operand by TMA, which leaves warps free for an errand.
    has_idle_warps: bool = False

    @classmethod
    def over(cls, function: str, *names: str, has_idle_warps: bool = False) -> MainLoop:
        """Each hook is the C++ variable of its name."""
        return cls(function, {name: name for name in names}, has_idle_warps=has_idle_warps)

    def with_hooks(self, *prologue: str, **hooks: str) -> MainLoop:
        assert hooks.keys() <= self.hooks.keys()
        return replace(self, hooks={**self.hooks, **hooks}, prologue=self.prologue + prologue)


@dataclass(frozen=True)
class Frame:
    """What stands around a kernel's own work."""

    opening: Sequence[str] = ()
    #: Tensors that are no arguments: for each, C++ that follows `opening` and acts as its pointer.
    pointers: Mapping[Tensor, str] = field(default_factory=dict)
    closing: Sequence[str] = ()


@dataclass(frozen=True)
class Launch:
    """One CUDA kernel. `schedule` describes it for the report."""

    schedule: str
    parameters: Parameters
    lines: Sequence[str]
    blocks: Index
    threads: int
    condition: Value = TRUE
    #: Paths within schedules/. They bring what they include.
    headers: tuple[str, ...] = ()
    shared_bytes: int = 0
    blocks_per_sm: int | None = None
    cluster: int = 1
    tensor_maps: tuple[TensorMap, ...] = ()
    #: Tensors that it leaves for the launches after it, and that nothing else sees.
    scratch: tuple[Tensor, ...] = ()
    #: Programmatic dependent launch: it may start before the previous kernel ends, as may the next.
    starts_early: bool = False
    #: Whether `lines` have work to do before they wait for that kernel, and call `await_previous`.
    has_prologue: bool = False
    main_loop: MainLoop | None = None
    frame: Frame | None = None
    #: If it is all of a product of few rows, the most that it is run for. It can then take tails.
    few_rows: int = 0

    @property
    def arguments(self) -> dict[Tensor, str]:
        """The tensors that are passed to it, and their names there."""
        defined = self.frame.pointers if self.frame else {}
        return {x: name for x, name in self.parameters.tensors.items() if x not in defined}


def with_room_for_static(dynamic: int) -> int:
    """TVM lifts the limit only for a dynamic size that reaches it, but static arrays count too."""
    is_near = _DEFAULT_SHARED_BYTES - STATIC_SHARED_BYTES < dynamic <= _DEFAULT_SHARED_BYTES
    return _DEFAULT_SHARED_BYTES if is_near else dynamic


def when(condition: Value, launches: Sequence[Launch]) -> list[Launch]:
    narrowed = (replace(x, condition=op("logical_and", condition, x.condition)) for x in launches)
    return [launch for launch in narrowed if launch.condition is not FALSE]


def overlapped(launches: Sequence[Launch], hardware: Hardware) -> list[Launch]:
    return [replace(launch, starts_early=hardware.overlaps_launches) for launch in launches]
