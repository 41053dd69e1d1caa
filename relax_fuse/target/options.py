"""Checks the user's target and options, and turns them into what the schedules take."""

from __future__ import annotations

from dataclasses import dataclass

from tvm.target import Target

from relax_fuse.errors import UsageError

from .hardware import Hardware, default_target, with_default_arch

OUT_OF_RANGE = ("clamp", "trap")


@dataclass(frozen=True)
class Options:
    hardware: Hardware
    #: Whether an index that is out of range after wrapping stops the kernel, rather than clamping.
    trap: bool = True
    #: Whether float32 products may drop to TF32 on tensor cores.
    tf32: bool = False
    #: Whether scatters of floats add in a fixed order, rather than atomically.
    deterministic: bool = False
    #: Whether what each schedule emits is held against its kernel.
    guard: bool = True
    #: Whether the kernel takes part in a collective, and so must be one launch.
    is_linked: bool = False
    #: Whether a product of few rows will have tails, for which it leaves shared memory.
    has_tails: bool = False


def resolve_target(target: Target | str | None) -> Target:
    """None, or `cuda` with no architecture, stands for the GPU present, else an H100."""
    if target in (None, "cuda", {"kind": "cuda"}):  # TVM would announce sm_50 for these.
        target = default_target()
    try:
        resolved = Target(target)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{target!r} is not a TVM target: {str(error).splitlines()[0]}") from error
    try:
        Hardware.of(resolved, sm_count=1)
    except ValueError as error:
        raise UsageError(str(error)) from None
    resolved = with_default_arch(resolved)
    return resolved if resolved.host else resolved.with_host("llvm")


def machine_code_for(target: Target) -> Target:
    """NVRTC compiles for the target in scope, in which Hopper's instructions need the suffix."""
    arch = str(target.attrs["arch"])
    return Target({"kind": "cuda", "arch": "sm_90a" if arch == "sm_90" else arch})


def traps(out_of_range: str) -> bool:
    if out_of_range not in OUT_OF_RANGE:
        raise UsageError(f"out_of_range is {out_of_range!r}: choose from {', '.join(OUT_OF_RANGE)}")
    return out_of_range == "trap"


def make_options(
    target: Target | str | None,
    *,
    out_of_range: str = "trap",
    tf32: bool = False,
    deterministic: bool = False,
    sm_count: int | None = None,
    guard: bool = True,
    **unknown: object,
) -> Options:
    if unknown:
        raise UsageError(
            f"there is no option {min(unknown)!r}: "
            "choose from fuse, out_of_range, tf32, deterministic, sm_count, guard, rules"
        )
    if sm_count is not None and (not isinstance(sm_count, int) or sm_count < 1):
        raise UsageError(f"sm_count must be a positive integer, not {sm_count!r}")
    for name, switch in (("guard", guard), ("tf32", tf32), ("deterministic", deterministic)):
        if not isinstance(switch, bool):
            raise UsageError(f"{name} must be True or False, not {switch!r}")
    hardware = Hardware.of(resolve_target(target), sm_count)
    return Options(
        hardware, trap=traps(out_of_range), tf32=tf32, deterministic=deterministic, guard=guard
    )
