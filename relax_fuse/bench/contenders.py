"""The programs that a benchmark compares, each made ready to call on PyTorch's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import tvm
from tvm import relax

from relax_fuse.pipeline import get_pipeline
from relax_fuse.target.hardware import with_arch

from .timing import Call, Card
from .workloads import Workload

MakeCall = Callable[[Sequence[Any]], Call]

COMPILE_MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class Contender:
    """`prepare` compiles, and returns what binds one set of inputs into a call to time."""

    prepare: Callable[[], MakeCall]
    computes_workload: bool = True


def in_relax(
    card: Card, mod: tvm.IRModule, pipeline: tvm.transform.Pass, target: tvm.target.Target
) -> Contender:
    """`mod` compiled through `pipeline`; it shares the memory of the inputs."""

    def prepare() -> MakeCall:
        main = card.load(mod, pipeline, target)
        return lambda inputs: functools.partial(main, *map(tvm.runtime.from_dlpack, inputs))

    return Contender(prepare)


def in_torch(function: Callable[..., Any], *, computes_workload: bool = True) -> Contender:
    def bind(inputs: Sequence[Any]) -> Call:
        return functools.partial(function, *inputs)

    return Contender(lambda: bind, computes_workload)


def stock_pipeline(target: tvm.target.Target) -> tuple[tvm.target.Target, tvm.transform.Pass]:
    """TVM's own pipeline at its best, and the target that it needs."""
    # dlight takes "sm_90a" for a GPU with no tensor cores, and "sm_90" for one with them.
    target = with_arch(target, str(target.attrs["arch"]).rstrip("af"))
    passes = [relax.transform.FuseTransposeMatmul(), relax.get_default_pipeline(target)]
    return target, tvm.transform.Sequential(passes)


def stock(card: Card, mod: tvm.IRModule, target: tvm.target.Target) -> Contender:
    target, pipeline = stock_pipeline(target)
    return in_relax(card, mod, pipeline, target)


def named(
    card: Card,
    names: Iterable[str],
    mod: tvm.IRModule,
    target: tvm.target.Target,
    workload: Workload | None = None,
    out_of_range: str = "trap",
) -> dict[str, Contender]:
    """Return the contenders in `names` that apply: PyTorch's need `mod` to be a workload's."""
    found = {}
    for name in names:
        if name in ("fused", "unfused", "clamp"):
            indices = "clamp" if name == "clamp" else out_of_range
            pipeline = get_pipeline(target, fuse=name != "unfused", out_of_range=indices)
            found[name] = in_relax(card, mod, pipeline, target)
        elif name == "stock":
            found[name] = stock(card, mod, target)
        elif workload is None:
            continue
        elif name == "eager":
            found[name] = in_torch(workload.torch_function)
        elif name == "cublas":
            if workload.library_gemm is not None:
                found[name] = in_torch(workload.library_gemm, computes_workload=False)
        else:
            better = workload.for_compiler and workload.for_compiler(card.device)
            found[name] = in_torch(compiled(better or workload.torch_function, name))
    return found


def compiled(function: Callable[..., Any], peer: str) -> Callable[..., Any]:
    """`function` under `torch.compile`, in the mode that `peer` names."""
    # Workloads share code, and Dynamo gives up on a function that it has seen at eight shapes.
    # This is safe for this workload's other contenders: each compiles at its first call.
    torch.compiler.reset()
    return torch.compile(function, mode=COMPILE_MODES[peer], dynamic=False, fullgraph=True)
