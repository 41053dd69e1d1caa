"""Small pieces of arithmetic that schedules lay out their threads with."""

from __future__ import annotations

import math
from dataclasses import dataclass

from relax_fuse.ir.index import Index, clamped
from relax_fuse.ir.value import Value, less

from .emitter import Emitter


@dataclass(frozen=True)
class Position:
    """Where a thread is on an axis. Past the end it reads the last vector, and is not `live`."""

    index: Index
    live: Value


def position(vector: Index, lane: Index, lanes: int, extent: Index) -> Position:
    vectors = extent // lanes
    return Position(clamped(vector, vectors) * lanes + lane, less(vector, vectors))


@dataclass(frozen=True)
class Lanes:
    """`count` consecutive elements, as parts that are each wholly inside an axis or outside it."""

    part: Index
    lane: Index
    width: int
    count: int

    @classmethod
    def unroll(cls, emitter: Emitter, count: int, extent: Index, prefix: str = "") -> Lanes:
        width = math.gcd(count, extent.factor)
        part = emitter.unroll(f"{prefix}part", count // width)
        return cls(part, emitter.unroll(f"{prefix}lane", width, lanes=True), width, count)

    @property
    def index(self) -> Index:
        return self.part * self.width + self.lane

    def of(self, vector: Index, extent: Index) -> Position:
        return position(
            vector * (self.count // self.width) + self.part, self.lane, self.width, extent
        )
