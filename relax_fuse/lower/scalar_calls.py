"""Lets TIR that is not lifted call the scalar functions of our CUDA headers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm.backend.cuda.op import cuda_func_call

from relax_fuse.emit.source import common_headers
from relax_fuse.emit.spelling import c_type


def scalar_call(name: str, expression: str, dtype: str, operands: Mapping[str, Any]) -> Any:
    """TIR for the C++ `expression` of the named `operands`. Calls with one `name` must agree."""
    parameters = ", ".join(f"{c_type(str(x.ty))} {each}" for each, x in operands.items())
    definition = f"RF_INLINE {c_type(dtype)} {name}({parameters}) {{ return {expression}; }}"
    source = f"{common_headers()}\nnamespace rf {{\n{definition}\n}}\n"
    return cuda_func_call(f"rf::{name}", *operands.values(), source_code=source, return_type=dtype)
