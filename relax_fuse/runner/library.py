"""Compiles a module to a shared library that needs only TVM's runtime."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from relax_fuse.errors import UsageError
from relax_fuse.pipeline import get_pipeline
from relax_fuse.target.options import machine_code_for, resolve_target
from relax_fuse.threads import compiling
from relax_fuse.transform.collective_limits import relax_functions

#: Constants lie within the library, where code reaches them by 32-bit offsets.
_MOST_CONSTANT_BYTES = 2**31 - 2**27


@compiling()
def build_library(
    mod: tvm.IRModule,
    path: str | Path,
    target: Target | str | None = None,
    *,
    cuda_graph: bool = False,
    progress: Callable[[str], None] = lambda _: None,
    **options: Any,
) -> None:
    """Writes `path`, whole or not at all, for `tvm.runtime.load_module`.

    With `cuda_graph`, kernels of static shape are captured at the first call and replayed after.
    The other options are `get_pipeline`'s.
    """
    path, resolved = Path(path), resolve_target(target)
    if path.suffix != ".so":
        raise UsageError(f"TVM loads a library by its suffix, so {path} must end in .so")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}")
    if (size := constant_bytes(mod)) > _MOST_CONSTANT_BYTES:
        raise UsageError(
            f"a library holds under 2 GB of weights, and this model has {size / 1e9:.1f}: "
            "import it with keep_params_as_input=True"
        )
    if not tvm.cuda(0).exist:
        raise UsageError("build needs a CUDA GPU: without one, TVM leaves the kernels as source")

    progress("fusing")
    lowered = get_pipeline(resolved, cuda_graph=cuda_graph, **options)(mod.clone())
    progress("compiling the kernels")
    with machine_code_for(resolved):
        executable = relax.build(lowered, resolved, relax_pipeline=None)
    progress(f"writing {path}")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        executable.export_library(str(partial))
        partial.replace(path)


def constant_bytes(mod: tvm.IRModule) -> int:
    sizes: dict[int, int] = {}

    def visit(expr: Any) -> None:
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            tensor = expr.value
            sizes[tensor.data_ptr()] = tensor.numel() * np.dtype(str(tensor.dtype)).itemsize

    for function in relax_functions(mod):
        relax.analysis.post_order_visit(function, visit)
    return sum(sizes.values())
