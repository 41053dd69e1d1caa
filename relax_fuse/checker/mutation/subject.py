"""One right program, its mutants, and what the checker and `np.allclose` say of each."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from relax_fuse import runner
from relax_fuse.emulator import CompileError, KernelFault
from relax_fuse.errors import UsageError
from relax_fuse.pipeline import get_pipeline
from relax_fuse.target.options import resolve_target

from ..aiming import is_valid
from ..driver import DEFAULT_TIMEOUT, screen
from ..fuzz.generate import generate
from ..reference import evaluate
from ..result import Result
from ..shapes import trial_sizes
from ..trials import Trial, aimed_trials, trials_for
from .graph_faults import graph_mutants
from .kernel_faults import kernel_mutants
from .models import model
from .score import Mutant, Score
from .witnesses import Program, Witnesses, arrays_in

TARGET = "nvidia/nvidia-h100"
# What each of forty seeds in a row gives. A model has more places for a fault, and gets more.
_MODELS = {4: "attention", 9: "transformer", 19: "MoE", 24: "attention", 39: "convolutional"}
_CYCLE, _RANDOM = 40, "random graph"
_ATTEMPTS = {"graph": (5, 10), "kernel": (3, 8)}
# These many aimed trials find most of what the plain ones miss, which spares running the rest.
_FIRST_AIMS = 8


def _giving(lowered: tvm.IRModule) -> Any:
    return tvm.transform.module_pass(lambda *_: lowered, opt_level=0, name="Mutant")


class Subject:
    """The right program of one seed, and the trials that `check` would give it."""

    def __init__(self, seed: int) -> None:
        self._seed, self._target = seed, resolve_target(TARGET)
        self._name = _MODELS.get(seed % _CYCLE, _RANDOM)
        if self._name == _RANDOM:
            graph, self._sizes = generate(seed)
            self._mod = graph.module()
        else:
            self._mod = model(self._name, seed)
            self._sizes = trial_sizes(self._mod)
        trials = trials_for(self._mod, None, None, 0, "emulator")
        self._plain = [trial for trial in trials if is_valid(self._mod, trial.inputs)]
        self._aimed = aimed_trials(self._mod, trials, None, 0, "emulator", aim=1)[0]
        self._expected = [arrays_in(evaluate(self._mod, trial.inputs)) for trial in self._plain]

    def score(self) -> Score:
        score = Score(self._seed)
        if not self._plain:
            score.set_aside["programs for which no valid inputs were made"] += 1
            return score
        lowered = self._lower(self._mod)
        original = self._build(lowered)
        score.right_distances.append(self._distance(original))
        result, name = self._screen(lowered, [*self._plain, *self._aimed]), self._name
        if result.findings:
            score.false_alarms.append(f"seed {self._seed}, {name}: {result.findings[0].message}")
            return score
        if not result.decided:
            score.undecided.append(f"seed {self._seed}, {name}")
        witnesses = Witnesses(self._mod, original, self._sizes, self._seed)
        for layer, mutants in (
            ("graph", graph_mutants(self._mod, random.Random(self._seed))),
            ("kernel", kernel_mutants(lowered, random.Random(self._seed))),
        ):
            attempts = _ATTEMPTS[layer][self._name != _RANDOM]
            for family, fault, mod in itertools.islice(mutants, attempts):
                try:
                    outcome = self._outcome(layer, mod, witnesses)
                except Exception as error:
                    # A wrong graph is still a valid one, so this is a fault of ours.
                    score.lost.append(f"seed {self._seed}, {fault}: {error!r:.200}")
                    continue
                if isinstance(outcome, str):
                    score.set_aside[outcome] += 1
                else:
                    about = self._seed, self._name, layer, family, fault
                    score.mutants.append(Mutant(*about, *outcome))
        return score

    def _outcome(
        self, layer: str, mod: tvm.IRModule, witnesses: Witnesses
    ) -> tuple[bool, bool, float] | str:
        """The last fields of a `Mutant`, or why it does not count."""
        try:
            lowered = self._lower(mod) if layer == "graph" else mod
            program = self._build(lowered)
        except (UsageError, CompileError):
            return "mutants that do not compile"
        if not witnesses.tell_apart(program):
            return "mutants that change nothing beyond rounding"
        plainly = self._screen(lowered, self._plain).findings
        parts = filter(None, (self._aimed[:_FIRST_AIMS], self._aimed[_FIRST_AIMS:]))
        fails = bool(plainly) or any(self._screen(lowered, part).findings for part in parts)
        has_stopped = any(finding.kind != "mismatch" for finding in plainly)
        return bool(plainly), fails, math.inf if has_stopped else self._distance(program)

    def _lower(self, mod: tvm.IRModule) -> tvm.IRModule:
        return get_pipeline(self._target)(mod.clone())

    def _build(self, lowered: tvm.IRModule) -> Program:
        return runner.build(
            self._mod, pipeline=_giving(lowered), device="emulator", target=self._target
        )

    def _screen(self, lowered: tvm.IRModule, trials: Sequence[Trial]) -> Result:
        """Only values and the emulator count here: the guard would know a changed graph anyway."""
        return screen(
            self._mod,
            trials,
            pipeline=_giving(lowered),
            device="emulator",
            target=self._target,
            isolate=False,
            timeout=DEFAULT_TIMEOUT,
            guard=False,
            out_of_range="trap",
        )

    def _distance(self, program: Program) -> float:
        try:
            results = [arrays_in(program(*trial.inputs)) for trial in self._plain]
        except KernelFault:
            # An overrun or a race is to the baseline's credit too, though a GPU may well hide it.
            return math.inf
        pairs = zip(itertools.chain(*results), itertools.chain(*self._expected), strict=True)
        return max(allclose_distance(*pair) for pair in pairs)


def allclose_distance(got: np.ndarray, expected: np.ndarray) -> float:
    """The least `t` for which `np.allclose(got, expected, t, t, equal_nan=True)` holds."""
    a, b = got.astype("float64"), expected.astype("float64")
    with np.errstate(all="ignore"):
        needed = np.nan_to_num(np.abs(a - b) / (1 + np.abs(b)), nan=np.inf, posinf=np.inf)
    return float(needed.max(initial=0, where=(a != b) & ~(np.isnan(a) & np.isnan(b))))
