"""Keeps what our passes make of a module in the disk cache."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.transform import Pass, PassContext
from tvm.target import Target
from tvm_ffi.serialization import from_json_graph_str

import relax_fuse.ops  # noqa: F401  Its ops are among those that are built in.
from relax_fuse import distributed
from relax_fuse.bridge.walks import calls_in
from relax_fuse.disk import KernelCache, digest, own_source
from relax_fuse.target.machine_code import cache_machine_code
from relax_fuse.target.options import make_options

#: An entry holds the module's constants, and its key covers them.
MOST_CONSTANT_BYTES = 32 << 20
_log = logging.getLogger("relax_fuse")


def _legalizer(name: str) -> Any:
    return tvm.ir.Op.get(name).get_attr("FLegalize")


_BUILT_IN = {name: _legalizer(name) for name in tvm.ir.Op.list_op_names() if "relax." in name}


@dataclass(frozen=True)
class Recipe:
    """A module that is slow to make. A `description` holds all that it depends on, but our source.

    It may use only the ops that are built in.
    """

    make: Callable[[], tvm.IRModule]
    description: str | None = None


def run_cached(
    passes: Sequence[Pass], recipe: Recipe, target: Target, **options: Any
) -> tvm.IRModule:
    """`passes` are those that `target` and `options` give."""
    cache_machine_code()
    cache = KernelCache.current()
    # Only the module tells whether it uses an op that the user has legalised anew.
    is_described = cache and recipe.description and not any(map(_is_the_users, _BUILT_IN))
    mod = None if is_described else recipe.make()
    key = cache and _key(recipe.description if mod is None else mod, target, options)
    if cache and key and (saved := cache.get(key)) is not None:
        _log.info(f"The module's kernels come from {cache.directory / key}.")
        # `load_json` would first upgrade it, slowly. The key holds TVM's version.
        return from_json_graph_str(saved.decode())
    mod = recipe.make() if mod is None else mod
    with target:
        mod = tvm.transform.Sequential(passes)(mod)
    if cache and key and not _holds_too_much(mod):
        try:
            # TVM writes some modules that it cannot read, as with a subnormal or an empty tensor.
            from_json_graph_str(text := tvm.ir.save_json(mod))
        except (TypeError, ValueError, tvm.error.InternalError) as error:
            _log.info(f"The module's kernels are not cached, as TVM cannot save them: {error}")
        else:
            cache.put(key, text.encode())
    return mod


def pass_settings() -> list[str]:
    """All that TVM's passes read from their context, but instruments. It may raise `TypeError`."""
    context = PassContext.current()
    passes = context.opt_level, context.required_pass, context.disabled_pass
    return [tvm.ir.save_json(context.config), *map(str, passes)]


def _key(source: tvm.IRModule | str, target: Target, options: dict[str, Any]) -> str | None:
    is_module = isinstance(source, tvm.IRModule)
    if not (reason := _why_not_cached(options) or (is_module and _why_not_saved(source))):
        try:
            texts = [tvm.ir.save_json(source) if is_module else source, *pass_settings()]
        except TypeError as error:
            reason = f"TVM cannot save it or its context: {error}"
        else:
            kind = "kernels" if is_module else "described kernels"
            return digest(kind, *texts, *_settings(target, **options))
    _log.info(f"The module's kernels are planned anew, as {reason}.")
    return None


def _settings(target: Target, fuse: bool = True, rules: Any = (), **options: Any) -> list[str]:
    settings = [own_source(), tvm.__version__, np.__version__, target, fuse]
    return [*map(str, settings), repr(make_options(target, **options))]


def _why_not_cached(options: dict[str, Any]) -> str | None:
    """No key could cover the user's Python, or the other ranks."""
    if options.get("rules") or PassContext.current().instruments:
        return "rules or instruments take part"
    if distributed.current():
        return "other ranks take part"
    return "relax-fuse was edited after it was imported" if own_source() is None else None


def _why_not_saved(mod: tvm.IRModule) -> str | None:
    functions = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    ops = {call.op for func in functions for call in calls_in(func)}
    for name in (op.name for op in ops if isinstance(op, tvm.ir.Op) and "relax." in op.name):
        if _is_the_users(name):
            return f"{name} is defined by the user"
    return "it holds weights or external modules" if _holds_too_much(mod) else None


def _is_the_users(name: str) -> bool:
    return name not in _BUILT_IN or _legalizer(name) != _BUILT_IN[name]


def _holds_too_much(mod: tvm.IRModule) -> bool:
    tensors: list[Any] = []

    def note(expr: Any) -> None:
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.value, tvm_ffi.Tensor):
            tensors.append(expr.value)

    for func in mod.functions.values():
        if isinstance(func, relax.Function):
            tensors.extend(func.attrs.get("params", ()))
            relax.analysis.post_order_visit(func, note)
    size = sum({x.data_ptr(): x.numel() * x.dtype.itemsize for x in tensors}.values())
    is_elsewhere = any(x.device != tvm.cpu() for x in tensors)
    held = ("external_mods", "const_name_to_constant")
    return size > MOST_CONSTANT_BYTES or is_elsewhere or any(name in mod.attrs for name in held)
