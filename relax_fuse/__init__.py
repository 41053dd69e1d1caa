"""Fuses elementwise work into gathers, reductions and GEMMs for Apache TVM Relax."""

import sys

from . import import_order

if import_order.is_tvm_starting():
    import_order.postpone(sys.modules[__name__])
else:
    from . import extend, ops, schedules, transform
    from .bridge.updates import with_updates
    from .checker import check
    from .frontend.onnx import from_onnx
    from .frontend.pytorch import from_torch
    from .pipeline import get_pipeline, legalize_passes
    from .runner import run
    from .runner.explanation import explain
    from .runner.library import build_library

__all__ = [
    "build_library",
    "check",
    "explain",
    "extend",
    "from_onnx",
    "from_torch",
    "get_pipeline",
    "legalize_passes",
    "ops",
    "run",
    "schedules",
    "transform",
    "with_updates",
]
