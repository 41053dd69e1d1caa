"""Lets this package be imported from within TVM's own import, where it cannot use TVM yet.

TVM begins by importing PyTorch, and PyTorch imports each package that `TORCH_LOGS` names, with all
of its subpackages.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


def is_tvm_starting() -> bool:
    return "tvm_ffi" in sys.modules and not hasattr(sys.modules["tvm_ffi"], "Object")


def postpone(package: ModuleType) -> None:
    """Leaves `package` empty, and without subpackages, until it is used after TVM's start."""

    def resume(name: str) -> Any:
        if is_tvm_starting():
            raise AttributeError(f"{package.__name__} has no {name} while TVM is being imported")
        del vars(package)["__getattr__"]
        return getattr(importlib.reload(package), name)

    del package.__path__
    vars(package)["__getattr__"] = resume
