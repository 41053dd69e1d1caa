"""Matrix instructions. Accumulators are float32, or int32 for int8."""

from __future__ import annotations

from .memory import SPACE, shared_address
from .statement import Instruction, Models, Unmodelled, elements

MODELS = Models()

_MATRICES = rf"\.sync\.aligned(\.(m8n8|x[124]|(?P<transposed>trans)|{SPACE}))+\.b16"
_TYPES = r"f32\.(?P<a>b?f16|tf32|e4m3|e5m2)\.(?P<b>b?f16|tf32|e4m3|e5m2)"
_INTEGER_TYPES = r"s32\.(?P<a>s8)\.(?P<b>s8)"
_ELEMENT_BYTES = {"s8": 1, "e4m3": 1, "e5m2": 1, "f16": 2, "bf16": 2, "tf32": 4}

MODELS.add_call(r"wgmma\.fence\.sync\.aligned", "wgmma_fence")
MODELS.add_call(r"wgmma\.commit_group\.sync\.aligned", "wgmma_commit")
MODELS.add_call(r"wgmma\.wait_group\.sync\.aligned", "wgmma_wait")


def _words(op: Instruction, name: str, operand: str) -> str:
    values = ", ".join(f"::emu::u32({op.read(x)})" for x in elements(operand))
    return f"::emu::u32 {name}[] = {{{values}}};"


def _move_arguments(op: Instruction, address: str) -> str:
    return f"{shared_address(op, address)}, words, sizeof words / 4, {int(bool(op['transposed']))}"


@MODELS.add(f"ldmatrix{_MATRICES}")
def _load_matrices(op: Instruction) -> str:
    registers, address = op.operands
    targets = elements(registers)
    return " ".join(
        [
            f"::emu::u32 words[{len(targets)}];",
            f"::emu::load_matrices({_move_arguments(op, address)});",
            *(op.write(target, f"words[{i}]") for i, target in enumerate(targets)),
        ]
    )


@MODELS.add(f"stmatrix{_MATRICES}")
def _store_matrices(op: Instruction) -> str:
    address, registers = op.operands
    return (
        f"{_words(op, 'words', registers)} ::emu::store_matrices({_move_arguments(op, address)});"
    )


@MODELS.add(rf"mma\.sync\.aligned\.m16n8k(?P<k>4|8|16|32)\.row\.col\.{_TYPES}\.f32")
def _mma(op: Instruction) -> str:
    d, a, b, c = op.operands
    depth = int(op["k"]) * _ELEMENT_BYTES[op["a"]]
    counts = [len(elements(x)) for x in op.operands]
    if depth not in (16, 32) or counts != [4, depth // 8, depth // 16, 4]:
        raise Unmodelled
    formats = f"::emu::Format::{op['a']}, ::emu::Format::{op['b']}"
    sums = ", ".join(f"::emu::f32({op.read(x, 'f32')})" for x in elements(c))
    return " ".join(
        [
            f"{_words(op, 'a', a)} {_words(op, 'b', b)} float d[] = {{{sums}}};",
            f"::emu::mma({formats}, {op['k']}, a, b, d);",
            *(op.write(x, f"::emu::f32_result(d[{i}])") for i, x in enumerate(elements(d))),
        ]
    )


@MODELS.add(rf"mma\.sync\.aligned\.m16n8k32\.row\.col\.{_INTEGER_TYPES}\.s32")
def _integer_mma(op: Instruction) -> str:
    if [len(elements(x)) for x in op.operands] != [4, 4, 2, 4]:
        raise Unmodelled
    d, a, b, c = op.operands
    return " ".join(
        [
            f"{_words(op, 'a', a)} {_words(op, 'b', b)} {_words(op, 'd', c)}",
            "::emu::mma(::emu::Format::s8, ::emu::Format::s8, 32, a, b, (float*)d);",
            *(op.write(x, f"d[{i}]") for i, x in enumerate(elements(d))),
        ]
    )


@MODELS.add(rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k(?P<k>32)\.{_INTEGER_TYPES}")
@MODELS.add(rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k(?P<k>8|16|32)\.{_TYPES}")
def _wgmma(op: Instruction) -> str:
    unscaled = ["1", "1"] if op["a"] == "s8" else []
    d, a, b, accumulate, scale_a, scale_b, *transposes = *op.operands, *unscaled
    n, size, in_registers = int(op["n"]), _ELEMENT_BYTES[op["a"]], a.startswith("{")
    if n % 8 or n > 256 or int(op["k"]) * size != 32 or len(elements(d)) != n // 2:
        raise Unmodelled
    if len(transposes) != (2 - in_registers if size == 2 else 0):
        raise Unmodelled
    transpose_a, transpose_b = ["0", "0", *transposes][-2:]

    def describe(ptx_type: str, place: str, scale: str, transposed: str) -> str:
        options = f"::emu::s32({op.read(scale)}), {op.read(transposed)} != 0"
        return f"{{::emu::Format::{ptx_type}, {place}, {options}}}"

    place_of_a = "0, emu_fragment" if in_registers else f"{op.read(a)}, nullptr"
    arguments = [
        describe(op["a"], place_of_a, scale_a, transpose_a),
        describe(op["b"], f"{op.read(b)}, nullptr", scale_b, transpose_b),
        op.read(accumulate),
        str(n),
        *(f"&({op.statement.variable(x)})" for x in elements(d)),
    ]
    fragment = _words(op, "emu_fragment", a) if in_registers else ""
    return f"{fragment} ::emu::wgmma({', '.join(arguments)});"
