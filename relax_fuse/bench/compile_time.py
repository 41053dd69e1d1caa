"""How compile time grows with the graph: `relax-fuse bench compile-time`."""

from __future__ import annotations

import cProfile
import pstats
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import tvm
from tvm import relax
from tvm.relax import op

from relax_fuse.disk import uncached
from relax_fuse.pipeline import get_pipeline

_ROWS, _WIDTH = 256, 512

Emit = Callable[[relax.Expr], relax.Var]
Params = dict[str, relax.Var]


def _mixed(emit: Emit, x: relax.Var, p: Params) -> relax.Var:
    """A gather, views, a reduction, a product and pointwise ops."""
    x = emit(op.tanh(emit(op.take(x, p["ids"], axis=0))))
    x = emit(x - emit(op.mean(x, axis=1, keepdims=True)))
    halves = emit(op.flip(emit(op.reshape(x, (_ROWS, 2, _WIDTH // 2))), axis=1))
    product = emit(op.matmul(emit(op.reshape(halves, (_ROWS, _WIDTH))), p["weight"]))
    return emit(op.nn.softmax(emit(product + p["bias"])))


def _residual(emit: Emit, x: relax.Var, p: Params) -> relax.Var:
    """A normalised MLP whose input is added to its output."""
    normed = emit(op.nn.rms_norm(x, p["bias"], axes=-1))
    hidden = emit(op.nn.gelu(emit(op.matmul(normed, p["weight"]))))
    return emit(x + emit(op.matmul(hidden, p["weight"])))


def _diamond(emit: Emit, x: relax.Var, p: Params) -> relax.Var:
    """As a tree, the expression would double with each one."""
    return emit(emit(op.abs(x)) + emit(x * p["bias"]))


def _shifted_diamond(emit: Emit, x: relax.Var, p: Params) -> relax.Var:
    """The two sides read different elements, so sharing nodes does not stop the doubling."""
    return emit(emit(op.abs(x)) + emit(op.take(x, p["ids"], axis=0)))


def _gather(emit: Emit, x: relax.Var, p: Params) -> relax.Var:
    """Each index is read through all those before it."""
    return emit(op.take(x, p["ids"], axis=0))


GRAPHS = {
    "mixed": _mixed,
    "residual": _residual,
    "diamonds": _diamond,
    "shifted-diamonds": _shifted_diamond,
    "gathers": _gather,
}


def make_graph(name: str, ops: int) -> tvm.IRModule:
    """Repeats the named layer until there are at least `ops` ops."""
    types = {
        "x": relax.TensorType((_ROWS, _WIDTH), "float16"),
        "weight": relax.TensorType((_WIDTH, _WIDTH), "float16"),
        "bias": relax.TensorType((_WIDTH,), "float16"),
        "ids": relax.TensorType((_ROWS,), "int32"),
    }
    params = {key: relax.Var(key, ty) for key, ty in types.items()}
    builder, emitted = relax.BlockBuilder(), []

    def emit(expr: relax.Expr) -> relax.Var:
        emitted.append(builder.emit(expr))
        return emitted[-1]

    with builder.function("main", list(params.values())):
        with builder.dataflow():
            x = params["x"]
            while len(emitted) < ops:
                x = GRAPHS[name](emit, x, params)
            x = builder.emit_output(x)
        builder.emit_func_output(x)
    return builder.get()


def measure(name: str, ops: int, target: str | None = None, **options: Any) -> float:
    """The CPU seconds that the Relax pipeline takes, up to but not including nvcc."""
    mod, pipeline = make_graph(name, ops), get_pipeline(target, **options)
    start = time.process_time()
    with uncached():
        pipeline(mod)
    return time.process_time() - start


def print_table(
    graphs: Sequence[str], sizes: Sequence[int], *, profile: bool = False, **options: Any
) -> None:
    """Each graph at each number of ops. The other options are `get_pipeline`'s."""
    print(f"{'graph':18}{'ops':>7}{'seconds':>10}{'ms per op':>11}")
    for name in graphs:
        measure(name, 10)  # Imports and caches are no part of the growth.
        for ops in sizes:
            with cProfile.Profile() if profile else nullcontext() as profiler:
                seconds = measure(name, ops, **options)
            print(f"{name:18}{ops:7}{seconds:10.2f}{1000 * seconds / ops:11.2f}", flush=True)
            if profiler:
                pstats.Stats(profiler).sort_stats("cumulative").print_stats(40)


if __name__ == "__main__":
    sys.argv[1:1] = ["bench", "compile-time"]
    runpy.run_module("relax_fuse", run_name="__main__")
