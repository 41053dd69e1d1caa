"""Times what a call under `torch.compile` costs the host, with our backend and with Inductor.
The tensors are so small that the GPU keeps up. It needs one for figures that mean anything.

    python tools/host_time.py
"""

from __future__ import annotations

import argparse
import functools
import timeit
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from relax_fuse.frontend.backend import compile_graph

_WARM_UP_CALLS = 5
_COLUMNS: dict[str, dict[str, Any]] = {
    "Ours": {"backend": compile_graph},
    "Inductor": {},
    "Ours, CUDA graphs": {"backend": compile_graph, "mode": "reduce-overhead"},
    "Inductor, CUDA graphs": {"mode": "reduce-overhead"},
}


def host_microseconds(
    rivals: Sequence[Callable[[], Any]], runs: int = 25, calls: int = 200
) -> list[float]:
    """The mean time of a call in the fastest run of each. Each run starts with the GPU idle.

    They take turns, since a host's speed drifts by more than they differ.
    """
    for call in rivals:
        for _ in range(_WARM_UP_CALLS):  # They compile, and record any CUDA graph.
            call()
    wait = torch.cuda.synchronize if torch.cuda.is_available() else "pass"
    rounds = [[timeit.timeit(call, wait, number=calls) for call in rivals] for _ in range(runs)]
    return [min(times) / calls * 1e6 for times in zip(*rounds, strict=True)]


def _compiled(function: Any, args: Sequence[Any], settings: dict[str, Any]) -> Callable[[], Any]:
    # Dynamo keeps its graphs on the code object, and would try the other backends' guards first.
    own = types.FunctionType(function.__code__.replace(), function.__globals__)
    return functools.partial(torch.compile(own, fullgraph=True, **settings), *args)


def _write_then_sum(x: Any, c: Any, at: Any) -> Any:
    c[at] = x * 2
    return c.sum(0)


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x, w, c = (torch.randn(rows, 256).half() for rows in (8, 256, 64))
        at = torch.arange(8)
    # A graph that writes to any other input would run uncaptured.
    torch._dynamo.mark_static_address(c)
    rows: dict[str, tuple[Any, ...]] = {
        "`x * 2 + 1`": (lambda x: x * 2 + 1, x),
        "`(relu(x @ w) @ w).softmax(-1)`": (lambda x, w: ((x @ w).relu() @ w).softmax(-1), x, w),
        "`c[at] = x * 2`, then `c.sum(0)`": (_write_then_sum, x, c, at),
    }
    print(f"| Function | {' | '.join(_COLUMNS)} |\n|{'---|' * (1 + len(_COLUMNS))}")
    for label, (function, *args) in rows.items():
        torch.compiler.reset()
        rivals = [_compiled(function, args, settings) for settings in _COLUMNS.values()]
        cells = [f"{time:.0f}" for time in host_microseconds(rivals)]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
