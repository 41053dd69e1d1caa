"""A NumPy interpreter of Relax that shares nothing with the compiler.

Each op is computed in float64 and rounded to its dtype. Beside each value it keeps the range in
which a right program may put that element, so no tolerance has to be chosen.
"""

from collections.abc import Sequence
from typing import Any

import tvm

from .bounds import Bounded
from .interpreter import Interpreter
from .replay import Replay, scale_of
from .steps import Step
from .trace import Trace
from .trees import map_leaves

__all__ = ["Bounded", "Replay", "Step", "Trace", "enclose", "evaluate", "scale_of"]


def evaluate(mod: tvm.IRModule, inputs: Sequence[Any]) -> Any:
    """What `main` returns for `inputs`: an array, or a nested tuple of arrays."""
    return map_leaves(Bounded.numpy, Interpreter(mod).run(inputs))


def enclose(mod: tvm.IRModule, inputs: Sequence[Any], *, contraction: bool = False) -> Any:
    """Like `evaluate`, with a `Bounded` for each array. `contraction` allows fused multiply-adds.

    These bounds span the whole graph, so they widen with its depth.
    """
    trace = Trace(mod, inputs, contraction=contraction, defers=True)
    result = map_leaves(Replay(trace.steps, {}).narrowed, trace.outputs)
    trace.steps.finish_exchanges({})
    return result
