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
_SHARED_KB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227}
_SHARED_KB_OF_NEWER = 99
_H100_SM_COUNT = 132


@functools.cache
def default_sm_count() -> int:
    """That of the GPU present, else an H100's. It is remembered, as a fork cannot ask CUDA."""
    device = tvm.cuda(0)
    return int(device.multi_processor_count) if device.exist else _H100_SM_COUNT


@dataclass(frozen=True)
class Hardware:
    arch: int
    warp_size: int
    sm_count: int

    @classmethod
    def of(cls, target: Target, sm_count: int | None = None) -> Hardware:
        arch = re.fullmatch(r"sm_(\d+)[a-z]?", str(target.attrs.get("arch", "")))
        if target.kind.name != "cuda" or arch is None:
            raise ValueError(f"relax-fuse generates CUDA, but the target is {target.kind.name}")
        warp_size = int(target.attrs["thread_warp_size"])
        return cls(int(arch[1]), warp_size, sm_count or default_sm_count())

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KB.get(self.arch, _SHARED_KB_OF_NEWER if self.arch > 90 else 48)

    @property
    def has_wgmma(self) -> bool:
        return self.arch == 90 and self.warp_size == 32

    @property
    def overlaps_launches(self) -> bool:
        return self.arch >= 90 and self.warp_size == 32

    @property
    def has_mma(self) -> bool:
        return self.arch >= 80 and self.warp_size == 32
