"""The mutation suite: its mutants, its own judge of them, and a slice of its score."""

import itertools
import json
import math
import random

import numpy as np
import pytest
from support.graphs import module
from tvm import relax
from tvm.relax import op

from relax_fuse import cli, get_pipeline
from relax_fuse.checker.inputs import make_inputs
from relax_fuse.checker.mutation import Score, graph_faults, kernel_faults, mutate
from relax_fuse.checker.mutation.models import MODELS, model
from relax_fuse.checker.mutation.score import Mutant
from relax_fuse.checker.mutation.subject import Subject, allclose_distance
from relax_fuse.checker.mutation.witnesses import Witnesses
from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError

c = relax.const
X = ((8, 32), "float32")


def in_numpy(mod):
    return lambda *inputs: evaluate(mod, inputs)


def lower(mod):
    return get_pipeline("nvidia/nvidia-h100")(mod)


def masked_gather(table, ids):
    return op.nn.softmax(op.where(table > c(0.5), op.take(table, ids, 0) * c(0.3), c(-9.0)))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_finite_and_its_mutants_keep_its_type(name):
    mod = model(name, 1)
    inputs = make_inputs(mod)
    right = evaluate(mod, inputs)
    assert np.isfinite(right.astype("f4")).all()
    for _, _, mutant in itertools.islice(graph_faults.graph_mutants(mod, random.Random(0)), 2):
        wrong = evaluate(mutant, inputs)
        assert (wrong.shape, wrong.dtype) == (right.shape, right.dtype)


def test_an_op_whose_shape_is_unknown_gets_no_fault():
    specs = (("n",), "float32"), (("m",), "float32")
    mod = module(lambda x, y: op.add(op.exp(x), y), *specs)
    faults = [fault for _, fault, _ in graph_faults.graph_mutants(mod, random.Random(0))]
    assert faults and all("= exp:" in fault for fault in faults)


def test_every_family_applies_to_a_graph_and_to_its_kernels():
    mod = module(masked_gather, ((7, 32), "float32"), ((7,), "int32"))
    for families, mutants in (
        (set(graph_faults.FAMILIES), graph_faults.graph_mutants(mod, random.Random(0))),
        (
            set(kernel_faults.FAMILIES) - {"attention"},
            kernel_faults.kernel_mutants(lower(mod), random.Random(0)),
        ),
    ):
        assert {family for family, *_ in itertools.islice(mutants, len(families))} == families


def test_every_fault_of_attention_still_fits_the_generated_hooks():
    def attention(q, k, v):
        return op.nn.attention(q, k, v, causal_mask="TopLeft")

    mod = module(attention, *[((1, 200, 2, 64), "float16")] * 3)
    source = "".join(kernel_faults.sources_of(lower(mod)))
    for pattern, _ in kernel_faults.FAMILIES["attention"]:
        assert kernel_faults.matches_in(source, pattern), pattern


@pytest.mark.parametrize(
    ("right", "other", "differs"),
    [
        (lambda x: x * c(0.3) * c(7.0), lambda x: x * c(7.0) * c(0.3), False),
        (lambda x: x * c(0.3), lambda x: x * c(0.3001), True),
        (lambda x: op.clip(x, -500, 500), lambda x: x, True),
        (op.nn.relu, lambda x: op.where(x > c(0.0), x, c(0.0)), True),
        (lambda x: x > c(1.0), lambda x: x >= c(1.0), True),
    ],
    ids=["reassociated", "constant", "far clip", "NaN", "tie"],
)
def test_witnesses_tell_a_change_from_rounding(right, other, differs):
    right, other = module(right, X), module(other, X)
    assert Witnesses(right, in_numpy(right), [{}], 0).tell_apart(in_numpy(other)) == differs


def test_the_distance_is_the_least_tolerance_of_allclose():
    got, expected = np.array([1.0, 30.5, np.nan, np.inf]), np.array([1.01, 30, np.nan, np.inf])
    least = allclose_distance(got, expected)
    for factor in (0.99, 1.01):
        tolerance = least * factor
        assert np.allclose(got, expected, tolerance, tolerance, equal_nan=True) == (factor > 1)
    assert allclose_distance(np.array([np.nan]), np.array([1.0])) == math.inf


def test_the_baseline_gets_its_best_tolerance_and_survivors_are_named():
    def mutant(distance, fails):
        return Mutant(7, "MoE", "graph", "op", "lv = add: became subtract", fails, fails, distance)

    mutants = [mutant(0.0, False), mutant(0.02, True), mutant(0.5, True), mutant(math.inf, True)]
    score = Score(7, mutants, right_distances=[0.0, 0.001, 0.01, 0.01, 0.01, 0.9])
    assert (score.share, score.best_tolerance) == (0.75, 0.01)
    assert "survived: seed 7, MoE, in a graph: lv = add: became subtract" in str(score)
    assert json.loads(score.to_json())["mutants"][-1]["distance"] == "inf"


def test_a_slice_of_the_suite_all_fails(capsys):
    assert cli.main(["mutate", "--count", "10", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert len(record["mutants"]) == 10 and record["share"] == 1
    assert {mutant["layer"] for mutant in record["mutants"]} == {"graph", "kernel"}


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), list(zip((9, 4, 19, 39), MODELS, strict=True)))
def test_the_mutants_of_a_model_all_fail(seed, name):
    score = Subject(seed).score()
    assert {mutant.subject for mutant in score.mutants} == {name}
    assert not (score.survivors or score.false_alarms or score.undecided or score.lost), str(score)


def test_a_count_of_zero_is_refused():
    with pytest.raises(UsageError, match="count and jobs must be 1 or more"):
        mutate(0)
