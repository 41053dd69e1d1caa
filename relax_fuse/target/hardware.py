"""What the schedules know of a GPU."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

import tvm
from tvm.target import Target

#: The widest access that one thread can make.
VECTOR_BYTES = 16

# Targets all claim 48 KB; this is what a block may opt into.
_SHARED_KB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163} | dict.fromkeys(
    (90, 100, 101, 103, 110), 227
)
# Any other has the least of its era: 86, 88, 89, 120 and 121 just that, and a later one no less.
_SHARED_KB_SINCE_AMPERE, _SHARED_KB_BEFORE = 99, 48
_H100, _H100_SM_COUNT = "nvidia/nvidia-h100", 132
_ARCH_OF_NO_GPU = "sm_50"


@functools.cache
def default_gpu() -> tuple[Target, int]:
    """The target and the SM count of the GPU present, else an H100's.

    They are remembered, as a fork of a process that has used CUDA cannot ask it.
    """
    gpu = tvm.cuda(0)
    if not gpu.exist:
        return Target(_H100), _H100_SM_COUNT
    return Target.from_device(gpu), int(gpu.multi_processor_count)


def default_target() -> Target:
    return default_gpu()[0]


def with_arch(target: Target, arch: str) -> Target:
    """`target` for another architecture, and so without the tag that named it."""
    attrs = {key: value for key, value in target.export().items() if key != "tag"}
    return Target({**attrs, "arch": arch})


def with_default_arch(target: Target) -> Target:
    """`target`, with the default architecture if it named none and TVM had no GPU to ask.

    TVM then fills in sm_50. The only trace of that is that it lists that attribute first, while an
    architecture that was given comes after the warp size.
    """
    if next(iter(target.attrs)) != "arch" or target.attrs["arch"] != _ARCH_OF_NO_GPU:
        return target
    default = default_target()
    return Target({**default.export(), **target.export(), "arch": default.attrs["arch"]})


@dataclass(frozen=True)
class Hardware:
    arch: int
    warp_size: int
    sm_count: int

    @classmethod
    def of(cls, target: Target, sm_count: int | None = None) -> Hardware:
        if target.kind.name != "cuda":
            raise ValueError(f"relax-fuse generates CUDA, but the target is {target.kind.name}")
        name = str(with_default_arch(target).attrs["arch"])
        if not (arch := re.fullmatch(r"sm_(\d{2,})[af]?", name)):
            raise ValueError(f"{name} is not an architecture, such as sm_80 or sm_90a")
        warp_size = int(target.attrs["thread_warp_size"])
        return cls(int(arch[1]), warp_size, sm_count or default_gpu()[1])

    @property
    def shared_bytes(self) -> int:
        least = _SHARED_KB_SINCE_AMPERE if self.arch >= 80 else _SHARED_KB_BEFORE
        return 1024 * _SHARED_KB.get(self.arch, least)

    @property
    def has_wgmma(self) -> bool:
        return self.arch == 90 and self.warp_size == 32

    @property
    def overlaps_launches(self) -> bool:
        return self.arch >= 90 and self.warp_size == 32

    @property
    def has_clusters(self) -> bool:
        return self.arch >= 90 and self.warp_size == 32

    @property
    def has_acquire(self) -> bool:
        """Whether it has the acquiring loads, and the naps, with which blocks wait for others."""
        return self.arch >= 70

    @property
    def has_mma(self) -> bool:
        return self.arch >= 80 and self.warp_size == 32
