"""Recovers what an export assumed of its sizes, and does not hold among its guards."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

#: Symbols of dynamic sizes.
Symbols = frozenset[Any]
_PYTORCH = Path(torch.__file__).parent


def replay_guards(program: ExportedProgram) -> None:
    """A file holds its guards as Python. Running that on the symbolic inputs records them again."""
    if program._guards_code and program.example_inputs:
        program.module()._guards_fn(*_traced_inputs(program))


@contextlib.contextmanager
def watch_branches() -> Iterator[set[Symbols]]:
    """Collects the sizes at which, were they all 1, the model's own code would branch otherwise.

    A trace answers `if length > 1` without a guard, as it takes each size to be at least 2.
    """
    found: set[Symbols] = set()
    decide = torch.SymBool.__bool__

    def note(truth: Any) -> bool:
        answer, expr = decide(truth), truth.node.expr
        try:
            at_one = expr.subs(dict.fromkeys(expr.free_symbols, 1))
        except ZeroDivisionError:  # As in `x % (length - 1)`: there the question has no answer.
            return answer
        if at_one == (not answer) and _is_asked_by_the_model():
            found.add(frozenset(expr.free_symbols))
        return answer

    torch.SymBool.__bool__ = note  # type: ignore[method-assign, assignment]
    try:
        yield found
    finally:
        torch.SymBool.__bool__ = decide  # type: ignore[method-assign]


def _is_asked_by_the_model() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename in (__file__, torch.__file__):
        frame = frame.f_back
    return frame is not None and not Path(frame.f_code.co_filename).is_relative_to(_PYTORCH)


def agrees_at_one(model: Any, program: ExportedProgram, symbols: Symbols) -> bool:
    """Whether the branch not traced is only a short cut, such as no causal mask for one token."""
    leaves, structure = pytree.tree_flatten(program.example_inputs)
    generator = torch.Generator().manual_seed(0)

    def shortened(x: Any, traced: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        for axis, size in enumerate(traced.shape):
            if isinstance(size, torch.SymInt):
                length = size.node.expr.subs(dict.fromkeys(symbols, 1))
                x = x.narrow(axis, 0, int(length)) if length.is_Integer else x
        # An example may be all ones, on which different branches agree by chance.
        noise = torch.randn(x.shape, generator=generator, device="cpu")
        return noise.to(x.dtype) if x.is_floating_point() else x.contiguous()

    given = pytree.tree_unflatten(map(shortened, leaves, _traced_inputs(program)), structure)
    exported = program.module(check_guards=False)
    try:
        results = (_effects(function, given) for function in (exported, model))
        torch.testing.assert_close(*results, equal_nan=True)
    except Exception:  # Whatever either raises at this size, main must raise as well.
        return False
    return True


@torch.no_grad()
def _effects(module: Any, given: Any) -> list[Any]:
    """What a call returns and leaves in its tensors. The module's own stay as they were."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, given)
    state = {name: buffer.clone() for name, buffer in sorted(module.named_buffers())}
    results = torch.func.functional_call(module, state, args, kwargs)
    return [x for x in pytree.tree_leaves((results, args, kwargs, state)) if torch.is_tensor(x)]


def _traced_inputs(program: ExportedProgram) -> list[Any]:
    specs, nodes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    is_given = (spec.kind is torch.export.graph_signature.InputKind.USER_INPUT for spec in specs)
    return [node.meta["val"] for node, given in zip(nodes, is_given, strict=True) if given]
