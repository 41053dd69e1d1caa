"""Rewrites the two things in CUDA C++ that a header cannot supply: `asm` and `__shared__`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from . import ptx
from .errors import CompileError, UnsupportedInstruction

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"]+)[>"].*$', re.MULTILINE)
_NARROW_HEADERS = {"cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"}
_COVERED_HEADERS = _NARROW_HEADERS | {
    *("cuda.h", "cuda_runtime.h", "math_constants.h", "sm_61_intrinsics.h", "type_traits"),
    *("cstdint", "stdint.h", "cstdio", "stdio.h", "cmath", "math.h", "cassert", "assert.h"),
}
_HEADER_MARK = "emu_includes"

_LITERAL = r'"(?:\\.|[^"\\\n])*"|(?<!\w)\'(?:\\.|[^\'\\\n])+\''
_DIRECTIVE = r"^#.*$"
_SPECIAL = re.compile(
    rf"{_LITERAL}|{_DIRECTIVE}|(?P<asm>\b(?:asm|__asm__)\b(?:\s*(?:volatile|__volatile__))?\s*\()",
    re.MULTILINE,
)
_TOKEN = re.compile(rf"{_LITERAL}|{_DIRECTIVE}|\w+|::|->|\S", re.MULTILINE)
_SHARED = re.compile(
    rf"{_LITERAL}|(?P<declaration>(?:\b(?:extern|static|volatile)\s+"
    r"|\b(?:__align__|alignas)\(\w+\)\s*)*\b__shared__\b[^;]*;)"
)
_ALIGNMENT = re.compile(r"\b(?:__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)")
_OPERAND = re.compile(r'\s*"([=+]?)&?(\w)"\s*\((.*)\)\s*', re.DOTALL)
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def mark_includes(cuda: str) -> str:
    """Hides includes from the preprocessor, so that `translate` sees those under no false #if."""
    return '#line 1 "kernels.cu"\n' + _INCLUDE.sub(rf'{_HEADER_MARK} "\1"', cuda)


def translate(preprocessed: str, arch: int) -> tuple[str, str]:
    """The header that it needs and host C++, line for line, for CUDA that went through
    `mark_includes` and the preprocessor."""
    mark = re.compile(rf'{_HEADER_MARK} "(.*)"')
    headers = set(mark.findall(preprocessed))
    if unknown := sorted(headers - _COVERED_HEADERS):
        what = "nvcuda::wmma (mma.h)" if "mma.h" in unknown else f"the header {unknown[0]}"
        raise UnsupportedInstruction(f"the emulator has no model of {what}")
    header = "cuda_narrow.h" if headers & _NARROW_HEADERS else "cuda.h"
    return header, _translate_asm(_translate_shared(mark.sub("", preprocessed)), arch)


def _tokens(text: str, start: int) -> Iterator[tuple[re.Match[str], int]]:
    """The tokens from `start` up to and with the bracket that closes what is open there."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += _DEPTH.get(token[0], 0)
        yield token, depth
        if depth < 0:
            return


def _split(text: str, separator: str) -> list[str]:
    parts, start = [], 0
    for token, depth in _tokens(text, 0):
        if depth == 0 and token[0] in (separator, separator * 2):
            parts += [text[start : token.start()], *[""] * (len(token[0]) - 1)]
            start = token.end()
    return [*parts, text[start:]]


def _in_place_of(old: str, new: str) -> str:
    """`new` on one line, then the line breaks and line markers of `old`."""
    rest = [line if line.startswith("#") else "" for line in old.split("\n")[1:]]
    return "\n".join([new.replace("\n", " "), *rest])


def _translate_asm(text: str, arch: int) -> str:
    pieces, done = [], 0
    for found in _SPECIAL.finditer(text):
        if not found["asm"]:
            continue
        *_, (closing, _) = _tokens(text, found.end())
        inside = re.sub(_DIRECTIVE, "", text[found.end() : closing.start()], flags=re.MULTILINE)
        pieces.append(text[done : found.start()])
        done = closing.end()
        statement = _translate_statement(inside, arch)
        pieces.append(_in_place_of(text[found.start() : done], statement))
    return "".join([*pieces, text[done:]])


def _translate_statement(inside: str, arch: int) -> str:
    template, *sections = _split(inside, ":")
    code = "".join(literal[1:-1] for literal in re.findall(_LITERAL, template))
    bindings = []
    for text in (part for section in sections[:2] for part in _split(section, ",") if part.strip()):
        operand = _OPERAND.fullmatch(text)
        if operand is None:
            raise CompileError(f"cannot read the asm operand {text.strip()}")
        bindings.append(ptx.Binding(*operand.groups()))
    return ptx.translate(code.encode().decode("unicode_escape"), bindings, arch)


def _translate_shared(text: str) -> str:
    # A shared variable becomes a member of a struct, which the runtime places in each block. Its
    # uses are rewritten too, since a reference would have to be captured by every lambda.
    position = number = 0
    while found := _SHARED.search(text, position):
        position = found.end()
        if not found["declaration"]:
            continue
        number += 1
        struct = f"emu_shared_{number}"
        definition, uses = _shared_struct(found[0], struct)
        head = text[: found.start()] + _in_place_of(found[0], definition)
        text, position = head + _substitute_in_scope(text[found.end() :], uses), len(head)
    return text


def _shared_struct(declaration: str, struct: str) -> tuple[str, dict[str, str]]:
    alignment = " ".join(_ALIGNMENT.findall(declaration))
    member = re.sub(r"\b(extern|static|__shared__)\b|;", "", _ALIGNMENT.sub("", declaration))
    # Only a declarator's name is left before a comma or the end.
    bare = member
    for brackets in (r"\[[^\[\]]*\]", r"\([^()]*\)", r"<[^<>]*>"):
        while re.search(brackets, bare):
            bare = re.sub(brackets, "", bare)
    names = re.findall(r"(\w+)\s*(?:,|$)", bare)
    if re.search(r"\bextern\b", declaration):
        member = re.sub(r"\[\s*\]", "[1]", member)
        # As a pointer, it has no bound for the sanitizer to check.
        uses = {name: f"(+{struct}::emu_place()->{name})" for name in names}
        place = "::emu::dynamic_shared()"
    else:
        uses = {name: f"({struct}::emu_place()->{name})" for name in names}
        place = f"::emu::static_shared(&key, sizeof({struct}), alignof({struct}))"
    getter = f"static {struct}* emu_place() {{ static char key; return ({struct}*){place}; }}"
    # The last member lets the sanitizer check the array before it, and takes no room.
    return f"struct {struct} {{ {alignment} {member}; char emu_end[0]; {getter} }};", uses


def _substitute_in_scope(text: str, uses: dict[str, str]) -> str:
    pieces, done, previous = [], 0, ""
    for token, _ in _tokens(text, 0):
        if token[0] in uses and previous not in (".", "->", "::"):
            pieces += [text[done : token.start()], uses[token[0]]]
            done = token.end()
        previous = token[0]
    return "".join([*pieces, text[done:]])
