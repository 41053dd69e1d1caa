"""Which architectures have an instruction, as the PTX ISA's target notes say."""

from __future__ import annotations

import re

_NUMBER = r"f16|f64|bf16|[su]\d+"

# The first architecture that has what the pattern finds in an instruction. The highest counts.
_SINCE = {
    53: [r"^(add|sub|mul|fma|neg|abs|setp?)\.\S*f16"],
    60: [r"^(atom|red)\S*\.(cta|gpu|sys|f64)\b"],
    70: [
        r"^(nanosleep|fence)\b",
        r"^(ld|st|atom|red)\S*\.(relaxed|acquire|release|acq_rel|L1::\w+)\b",
        r"^(atom|red)\S*\.[bf]16\b",
    ],
    75: [r"^(ldmatrix|mma|tanh)\.", r"^ex2\S*\.f16", r"\.L2::(64|128)B"],
    80: [
        r"^(cp\.async|mbarrier|createpolicy)\.",
        r"^mma\S*\.m16n8k(16|32)\.",
        r"^(min|max)\S*\.(NaN|f16)",
        r"^cvt\S*\.f16x2\.f32",
        r"^prefetch\S*\.L2::evict",
        r"\.(bf16|tf32|L2::256B|L2::cache_hint)",
    ],
    89: [r"\.(e4m3|e5m2)"],
    90: [
        r"^(wgmma|setmaxnreg|stmatrix|griddepcontrol|elect|mapa|cp\.async\.bulk)\b",
        r"^fence\S*\.(proxy\.async|mbarrier_init)\b",
        r"^mbarrier\S*\.(try_wait|expect_tx|relaxed)\b",
        r"^mbarrier\.arrive\S*\s.*\]\s*,",  # With a count.
        r"^(add|sub|mul|setp?|ex2|tanh|atom|red)\.\S*bf16",
        r"^(atom|red)\S*\.v[248]\.",
        rf"^cvt\S*\.(bf16\.({_NUMBER})|({_NUMBER})\.bf16)\b",
        r"^cvt\S*\.ftz\.f32\.bf16",
        r"^cvt\.r[nz]\b\S*\.tf32",
        r"(\.|::|%n?)cluster",
        r"\.tensormap",
    ],
    100: [
        r"^(ld|st)\S*\.(v8\.\w32|v4\.\w64)",
        r"^cvt\.r[nz]\.satfinite\.tf32",
        r"\.cta_group::",
    ],
}
_HOPPER = 90


def why_lacking(instruction: str, arch: int) -> str | None:
    """Why `arch` cannot assemble an instruction (an opcode and its operands), if it cannot.

    An architecture has the features of its "a" suffix, as TVM adds that for the GPU present.
    """
    opcode = instruction.split()[0]
    if opcode.startswith("wgmma.") and arch != _HOPPER:
        return f"sm_{arch} lacks the PTX instruction {opcode}, which only sm_90a has"
    found = (n for n, patterns in _SINCE.items() if re.search("|".join(patterns), instruction))
    if (since := max(found, default=0)) > arch:
        return f"sm_{arch} lacks the PTX instruction {opcode}, which needs sm_{since}"
    return None
