"""Finds the first pass after which a module computes something else.

What a module computes partway through a pipeline is what it gives when our unfused pipeline takes
it the rest of the way. So any form can be judged, from a graph of ops to scheduled TIR.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relax_fuse.runner.pass_trace import PassPath


def first_wrong_pass(passes: Sequence[PassPath], is_wrong: Callable[[int], bool | None]) -> str:
    """Step 0, the input, is right, step k is what `passes[k - 1]` left, and the last is wrong.

    `is_wrong` gives None for a step that cannot be run. Several passes may then be named.
    """
    right, wrong, unknown = 0, len(passes), set[int]()
    while open_steps := [k for k in range(right + 1, wrong) if k not in unknown]:
        # Each try is a build. The passes that most often err come first, so gallop from there.
        step = open_steps[min(max(right - 1, 0), len(open_steps) // 2)]
        verdict = is_wrong(step)
        if verdict is None:
            unknown.add(step)
        elif verdict:
            wrong = step
        else:
            right = step
    return " or ".join(f"{passes[k - 1]}, at step {k}" for k in range(right + 1, wrong + 1))
