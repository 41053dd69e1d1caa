"""Faults that a wrong emitter might leave in a kernel. Each changes one line of generated CUDA."""

import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .graph_faults import in_turns

# What follows this is a kernel's own, and what precedes it are the headers that all share.
_DEFINITION = re.compile(r"^RF_INLINE void kernel_\w+\(.*\n", re.MULTILINE)
_FUNCTIONS = {"add": "sub", "sub": "add", "mul": "add", "max": "min", "min": "max"}
_CONNECTIVES = {"logical_and": "logical_or", "logical_or": "logical_and"}
_NAME = r"v\d+(?:\[\w+\])*"

#: A pattern, and what a match of it becomes.
Edit = tuple[str, Callable[[re.Match[str]], str]]

FAMILIES: dict[str, tuple[Edit, ...]] = {
    "constant": (
        (r"(?<![\w.])\d+\.\d+(?:e-?\d+)?(?=f\b)", lambda m: repr(float(m[0]) * 1.1 or 1.0)),
        (r"(?<=16>\()0x[0-9a-f]{4}(?=\))", lambda m: hex(int(m[0], 16) ^ 0x40)),
        (r"from_bits<f32>\(0x[7f]f800000\)", lambda m: "0.0f"),
    ),
    "operand": (
        (rf"(?<=\()({_NAME}), ({_NAME})(?=\))", lambda m: f"{m[2]}, {m[1]}"),
        (rf"(?<=\()({_NAME}), ({_NAME})(?=\))", lambda m: f"{m[1]}, {m[1]}"),
        (r"(?<=\d\[)(?:lane\d*|u\d*)(?=\][,)])", lambda m: "0"),
    ),
    "op": (
        (rf"\b(?:{'|'.join(_FUNCTIONS)})(?=\()", lambda m: _FUNCTIONS[m[0]]),
        (r"\bmax(?=\(v)", lambda m: "[](auto a, auto b) { return a > b ? a : b; }"),
        (r"\ball_reduce<.*;", lambda m: ";"),
    ),
    "mask": (
        (r" < 0;", lambda m: " <= 0;"),
        (r" < 0;", lambda m: " < -1;"),
        (rf"\b(?:{'|'.join(_CONNECTIVES)})(?=\()", lambda m: _CONNECTIVES[m[0]]),
        (rf"(?<=\bselect\(){_NAME}", lambda m: "true"),
    ),
    "index": (
        (r"(?<=\w \* )\d+\b", lambda m: str(int(m[0]) - 1)),
        (r"(?<=\w \* )\d+\b", lambda m: "0"),
        (r"\bquotient(?=<)", lambda m: "remainder"),
        (rf"(?<=wrap_and_clamp<i\d\d>\(){_NAME}", lambda m: f"{m[0]} < 0 ? 0 : {m[0]}"),
    ),
    "bound": (
        (r"(?<=\w) - 1(?=\);)", lambda m: " - 2"),
        (r"(?<=int\()[1-9]\d*(?=\))", lambda m: str(int(m[0]) - 1)),
        (r"(RF_EACH\(\w+, )(\d+)(?=\) (v\d+) = .*\b\3\b)", lambda m: f"{m[1]}{int(m[2]) - 1}"),
    ),
    # Which steps of keys a tile of queries takes, which of them it masks, and what a row keeps.
    "attention": (
        (r"(?<=attention::Steps\{)int", lambda m: "1 + int"),
        (r"(attention::Steps\{.*)\};", lambda m: f"{m[1]} - 1}};"),
        (r"attention::kSome", lambda m: "attention::kAll"),
        (r"attention::kSome", lambda m: "attention::kNone"),
        (r"attention::kAll", lambda m: "attention::kNone"),
        (r"(?<=if \()is_partial", lambda m: "is_partial && step == 0"),
        (r"(?<=finish, epilogue, )[^,]+", lambda m: f"{m[0]} * 1.05f"),
        (r"(?<=\btotal\[)h", lambda m: "0"),
        (r"\bpeak(?=\.of\[|\[)", lambda m: "total"),
    ),
}


def sources_of(lowered: tvm.IRModule) -> list[str]:
    texts: list[str] = []
    for _, func in sorted(lowered.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(func, tirx.PrimFunc):
            tvm_ffi.structural_walk(func.body, (tvm.ir.StringImm, lambda s: texts.append(s.value)))
    return [str(text) for text in dict.fromkeys(texts) if _DEFINITION.search(text)]


def _with_source(lowered: tvm.IRModule, old: str, new: str) -> tvm.IRModule:
    def replaced(string: Any) -> Any:
        return tvm.ir.StringImm(new) if string.value == old else string

    mutant = lowered.clone()
    for name, func in lowered.functions_items():
        if isinstance(func, tirx.PrimFunc):
            body = tvm_ffi.structural_map(func.body, (tvm.ir.StringImm, replaced))
            mutant[name] = func.with_body(body)
    return mutant


def matches_in(source: str, pattern: str) -> list[re.Match[str]]:
    *_, definition = _DEFINITION.finditer(source)
    return list(re.compile(pattern).finditer(source, definition.end()))


def kernel_mutants(
    lowered: tvm.IRModule, rng: random.Random
) -> Iterator[tuple[str, str, tvm.IRModule]]:
    """As `graph_mutants`, of a module that has been through our pipeline."""
    sources = sources_of(lowered)

    def of_family(family: str) -> Iterator[tuple[str, str, tvm.IRModule]]:
        edits = [
            (match, change(match))
            for pattern, change in FAMILIES[family]
            for source in sources
            for match in matches_in(source, pattern)
        ]
        for match, text in rng.sample(edits, len(edits)):
            before, after = match.string[: match.start()], match.string[match.end() :]
            line = before.rpartition("\n")[2] + text + after.partition("\n")[0]
            mutant = _with_source(lowered, match.string, before + text + after)
            yield family, f"`{match[0].strip()}` changed, giving `{line.strip()}`", mutant

    yield from in_turns([of_family(family) for family in FAMILIES], rng)
