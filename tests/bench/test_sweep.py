"""The sweep's cases are valid and repeatable, and its table puts the worst first."""

import pytest

torch = pytest.importorskip("torch")

from support.host_card import HostCard  # noqa: E402

from relax_fuse.bench import sweep  # noqa: E402
from relax_fuse.bench.results import Result, Row  # noqa: E402
from relax_fuse.bench.sweep.families import FAMILIES, draw_case  # noqa: E402


def test_cases_are_valid_of_a_bounded_size_and_follow_from_the_seed():
    for number in range(4 * len(FAMILIES)):
        case = draw_case(7, number)
        assert str(case) == str(draw_case(7, number)) != str(draw_case(8, number))
        operands = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in case.operands]
        assert all(0 < x.numel() <= 1 << 29 for x in (case.function(*operands), *operands))


def test_the_worst_comes_first_and_a_wrong_result_counts_for_no_speed():
    def row(name, ours, correct=True):
        results = {"fused": Result(ours, correct=correct), "eager": Result(8.0)}
        return Row(name, "", results=results)

    _, wrong, slow, fast, summary = sweep.table(
        [row("fast", 1.0), row("slow", 16.0), row("bad", 1.0, correct=False)]
    ).splitlines()
    assert wrong == "bad: fused: wrong result" and slow.endswith("slow") and fast.endswith("fast")
    assert summary.startswith("2 cases: geometric mean 2.00x")


@pytest.mark.slow
def test_a_case_is_judged_and_timed():
    row = sweep.race(HostCard(), draw_case(0, 4, shrink=1 << 14), rounds=2)
    assert row.results["fused"].correct and row.speedup("eager") > 0
