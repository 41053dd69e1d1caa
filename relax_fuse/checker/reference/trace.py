"""A run of a module as a graph of steps, any part of which can be bounded again."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm

from .attention import ATTENTION_OPS, attend
from .bounds import Bounded, is_float
from .interpreter import Interpreter, as_value
from .packed_attention import PACKED_ATTENTION, attend_packed
from .registry import Kind
from .replay import Replay, Steps
from .steps import Deferred, Step
from .trees import leaves, map_leaves

# Integers may be indices, which are looked at as the run goes.
_LARGEST_FLOATS, _LARGEST_INTEGERS = 2**20, 2**24
# These are recorded as their inner steps, which can be bounded in part and with hidden keys.
_IN_STEPS = {**dict.fromkeys(ATTENTION_OPS, attend), PACKED_ATTENTION: attend_packed}


def _is_large(shape: Sequence[int], dtype: str) -> bool:
    return math.prod(shape) > (_LARGEST_FLOATS if is_float(dtype) else _LARGEST_INTEGERS)


class _Recorder(Interpreter):
    def __init__(
        self, mod: tvm.IRModule, steps: Steps, defers: bool, watch: Callable[[Step], None]
    ) -> None:
        super().__init__(mod, contraction=steps.contraction, observe=watch)
        self._steps, self._defers = steps, defers
        self.inputs: list[Bounded] = []

    def _inputs(self, given: Sequence[Any]) -> Any:
        values = super()._inputs(given)
        self.inputs = leaves(values)
        self._steps.variables.update(self.inputs)
        return values

    def _value(self, given: Any) -> Any:
        if isinstance(given, tuple | list):
            return tuple(map(self._value, given))
        array = given.numpy() if isinstance(given, tvm.runtime.Tensor) else given
        if self._defers and isinstance(array, np.ndarray):
            shape, dtype = array.shape, str(array.dtype)
            return Deferred.of(shape, dtype, array) if _is_large(shape, dtype) else as_value(array)
        return as_value(array)

    def _computed(self, value: Any) -> Any:
        replay = Replay(self._steps, {})
        return map_leaves(lambda x: replay.bounds(x) if isinstance(x, Deferred) else x, value)

    def _result(self, step: Step, like: Any) -> Any:
        if step.op in _IN_STEPS and step.prim_func is None:
            return self._in_steps(step)
        is_large = self._defers and any(_is_large(x.shape, x.dtype) for x in leaves(like))
        if like is not None and (is_large or step.is_deferred):
            result = like
        elif step.op == "shape_of":
            result = super()._result(step, like)
        else:
            result = super()._result(replace(step, operands=self._computed(step.operands)), like)
        self._steps.add(replace(step, result=result))
        return result

    def _in_steps(self, step: Step) -> Bounded:
        dtype = step.operands[0].dtype

        def perform(inner: Step, shape: tuple[int, ...]) -> Bounded:
            return self._result(replace(inner, variable=step.variable), Deferred.of(shape, dtype))

        mixed = _IN_STEPS[step.op](perform, step.attrs, step.operands)
        cast = replace(step, op="astype", kind=Kind.POINTWISE, operands=(mixed,))
        return self._result(
            replace(cast, compute=lambda xs: xs[0]), Deferred.of(mixed.shape, dtype)
        )


class Trace:
    """Runs `main` on `inputs`, with the bounds that hold if nothing else is known.

    With `defers`, large tensors and all that follows from them are left for a `Replay` to work
    out. `watch` sees each op.
    """

    def __init__(
        self,
        mod: tvm.IRModule,
        inputs: Sequence[Any],
        *,
        contraction: bool = False,
        defers: bool = False,
        watch: Callable[[Step], None] = lambda _: None,
    ) -> None:
        self.steps = Steps(contraction)
        recorder = _Recorder(mod, self.steps, defers, watch)
        self.outputs = recorder.run(inputs)
        #: The tensors among the inputs, in order.
        self.inputs = recorder.inputs
        #: By size and dtype, the values that a kernel might store.
        self.alike: dict[tuple[int, str], list[Bounded]] = defaultdict(list)
        for x, step in self.steps.producers.items():
            if not step.is_inner:
                self.alike[x.value.size, x.dtype].append(x)
