"""A slice of ONNX's own node tests. `tools/onnx_node_tests.py` runs them all."""

import copy
from collections import Counter
from dataclasses import replace

import pytest

pytest.importorskip("onnx", "1.23")  # Older releases expect other values in places.

from tools import onnx_node_tests as suite


def test_a_slice_of_the_node_tests(device):
    """One test, as loading the cases takes seconds in each process."""
    cases, _ = suite.load_cases()
    # One of these is disputed, which only ONNX Runtime can show.
    names = [name for name in suite.shuffled(cases) if "averagepool_3d_dilations" not in name]
    verdicts = {name: suite.judge(cases[name], "reference") for name in names[3:60]}
    verdicts |= {name: suite.judge(cases[name], device) for name in names[:3]}
    assert not {name: cause for name, (verdict, cause) in verdicts.items() if verdict == "wrong"}
    counts = Counter(verdict for verdict, _ in verdicts.values())
    assert counts["pass"] + counts["pass with constants"] >= 0.8 * len(verdicts)

    # The runner tells its verdicts apart.
    assert suite.judge(cases["test_reshape_one_dim"], "reference")[0] == "pass with constants"
    assert suite.judge(cases["test_bernoulli"], "reference")[0] == "refused"
    altered = copy.deepcopy(cases["test_abs"].test)
    altered.model.graph.node[0].op_type = "Neg"
    assert suite.judge(replace(cases["test_abs"], test=altered), "reference")[0] == "disputed"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suite, "evaluate", lambda _, inputs: inputs[0])
        assert suite.judge(cases["test_abs"], "reference")[0] == "wrong"
