"""Spells the wgmma instruction. It names every accumulator, which no C++ template can do."""

from __future__ import annotations

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.spelling import c_type
from relax_fuse.ir import dtypes

from .operands import Operand


def define_wgmma(
    emitter: Emitter, name: str, width: int, left: Operand | None, right: Operand
) -> None:
    """Defines `name(d, a, b, accumulates)`. With no `left`, a is four registers of fragments."""
    dtype = right.value.dtype
    count, itemsize = width // 2, dtypes.itemsize(dtype)
    element = {"float32": "tf32", "int8": "s8"}.get(dtype, c_type(dtype))
    total, constraint, scales = ("s32", "r", []) if dtype == "int8" else ("f32", "f", [1, 1])
    layouts = [int(not operand.is_k_major) for operand in (left, right) if operand]
    modifiers = "".join(f", {x}" for x in [*scales, *(layouts if itemsize == 2 else [])])
    inputs = ['"l"(a)'] if left else [f'"r"(a[{number}])' for number in range(4)]
    b = count + len(inputs)
    a = f"%{count}" if left else _registers(range(count, b))
    sums = ", ".join(f'"+{constraint}"(d[{number}])' for number in range(count))
    signature = (
        f"{total.replace('s', 'i')}* d, {'u64' if left else 'const u32*'} a, u64 b, int accumulates"
    )
    shape = f"m64n{width}k{32 // itemsize}"
    with emitter.block(f"const auto {name} = []({signature}) {{", "};"):
        emitter.line(f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{b + 1}, 0; "')
        emitter.line(f'  "wgmma.mma_async.sync.aligned.{shape}.{total}.{element}.{element} "')
        emitter.line(f'  "{_registers(range(count))}, {a}, %{b}, p{modifiers}; }}"')
        emitter.line(f'  : {sums} : {", ".join(inputs)}, "l"(b), "r"(accumulates));')


def _registers(numbers: range) -> str:
    return "{" + ", ".join(f"%{number}" for number in numbers) + "}"
