"""Races random everyday ops against eager PyTorch, to find the next cliff."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from relax_fuse.frontend.backend import compile_graph

from ..contenders import in_torch
from ..measure import measure
from ..results import OURS, Row
from ..timing import Card, input_set_count
from ..whole_models import judge_against
from .families import Case, draw_case

ROUNDS = 5


@torch.no_grad()
def race(card: Card, case: Case, rounds: int) -> Row:
    first = [operand.draw(card.device) for operand in case.operands]
    count = input_set_count(card, sum(tensor.nbytes for tensor in first))
    others = [[operand.draw(card.device) for operand in case.operands] for _ in range(count - 1)]
    exact = case.function(*map(_widened, first))
    torch.compiler.reset()
    ours = torch.compile(case.function, backend=compile_graph, dynamic=False, fullgraph=True)
    rivals = {OURS: in_torch(ours), "eager": in_torch(case.function)}
    judge = judge_against(exact, case.function(*first))
    return Row(str(case), "", results=measure(card, rivals, [first, *others], judge, rounds))


def _widened(tensor: Any) -> Any:
    if not tensor.is_floating_point():
        return tensor
    return tensor.double() if tensor.dtype == torch.float32 else tensor.float()


def print_table(seed: int, numbers: Iterable[int], rounds: int) -> bool:
    """False if a result of ours was wrong or any contender failed."""
    card, rows = Card(), []
    for number in numbers:
        rows.append(row := race(card, draw_case(seed, number), rounds))
        print(f"{number}: {_line(row)}", file=sys.stderr)
    print(f"{card.name}, seed {seed}\n{table(rows)}")
    return not any(row.problems() for row in rows)


def table(rows: Sequence[Row]) -> str:
    """The worst first."""
    ordered = sorted(rows, key=lambda row: 0 if row.problems() else row.speedup("eager") or 0)
    lines = [f"{'speed':>6} {OURS:>8} {'eager':>8}  (microseconds)", *map(_line, ordered)]
    ratios = [ratio for row in rows if not row.problems() and (ratio := row.speedup("eager"))]
    if len(ratios) > 1:
        low = statistics.quantiles(ratios, n=20, method="inclusive")[0]
        mean = statistics.geometric_mean(ratios)
        lines.append(f"{len(ratios)} cases: geometric mean {mean:.2f}x, 5th percentile {low:.2f}x")
    return "\n".join(lines)


def _line(row: Row) -> str:
    if problems := row.problems():
        return f"{row.workload}: {' '.join(problems[0].split())[:240]}"
    ours, eager = row.microseconds(OURS), row.microseconds("eager")
    return f"{row.speedup('eager'):5.2f}x {ours:8.1f} {eager:8.1f}  {row.workload}"
