"""Follows a module through a pipeline: which pass changed it, into what, and which one raised."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.transform import Pass

from .own_passes import PREPARE
from .pipelines import FINISH, WHOLE, Form, flaw_in

# These say nothing of where a pass is. `_pipeline` is how TVM names its default ones.
_MERE_LISTS = ("sequential", "_pipeline", "relax_fuse.pipeline", WHOLE)


@dataclass(frozen=True)
class PassPath:
    """A pass, after those that it runs within."""

    names: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.names[-1]

    @property
    def is_added(self) -> bool:
        """Whether it is one of those that we put around a user's."""
        return PREPARE in self.names or FINISH in self.names

    def __str__(self) -> str:
        within = [name for name in self.names[:-1] if name not in _MERE_LISTS]
        return f"{self.name} (in {' > '.join(within)})" if within else self.name


@dataclass(frozen=True)
class Change:
    by: PassPath
    result: tvm.IRModule


class PassTrace:
    """`changes` starts with the input. A pass that both edits the module and runs other passes is
    listed wherever its own edits show. Passes that are run on scratch modules are left out.
    """

    def __init__(self) -> None:
        self.changes: list[Change] = []
        #: Is told of each change as it is made, with its place in `changes`.
        self.changed: Callable[[int, Change], None] = lambda *_: None
        #: Is told whenever another pass is running.
        self.entered: Callable[[PassPath], None] = lambda _: None
        #: The passes that have begun and not ended, and whether each works on our module.
        self._open: list[tuple[Any, bool]] = []

    def run(self, pipeline: Pass, mod: tvm.IRModule, *instruments: Any) -> tvm.IRModule:
        """`pipeline(mod)`, except that `mod` is left as it was."""
        self._note(mod, PassPath(("input",)))
        outer = tvm.transform.PassContext.current()
        with tvm.transform.PassContext(
            outer.opt_level,
            list(outer.required_pass),
            list(outer.disabled_pass),
            [*outer.instruments, _Instrument(self), *instruments],
            dict(outer.config),
        ):
            return pipeline(mod.clone())

    @property
    def running(self) -> PassPath | None:
        names = tuple(str(info.name) for info, follows in self._open if follows)
        return PassPath(names) if names else None

    def culprit(self) -> str:
        """After an exception: who raised it, and who first left the graph unfit for any pass."""
        breaker, flaw = None, None
        for change in reversed(self.changes[1:]):
            is_graph = Form.of(change.result) is Form.GRAPH
            if not (found := is_graph and flaw_in(change.result, self.changes[0].result)):
                break
            breaker, flaw = change.by, found
        raiser = self.running
        if raiser is None or raiser.name == WHOLE:
            return str(breaker or "")
        return f"{raiser}; already after {breaker}, {flaw}" if breaker else str(raiser)

    def before(self, mod: tvm.IRModule, info: Any) -> None:
        caller = self.running
        follows = caller is None or _continues(mod, self.changes[-1].result, caller)
        self._open.append((info, follows))
        if follows and caller:
            self._note(mod, caller)
        if follows and (running := self.running):
            self.entered(running)

    def after(self, mod: tvm.IRModule, info: Any) -> None:
        # Those above it raised exceptions that were caught.
        while not self._open[-1][0].same_as(info):
            self._open.pop()
        if self._open[-1][1] and (ending := self.running):
            self._note(mod, ending)
        if self._open.pop()[1] and (running := self.running):
            self.entered(running)

    def _note(self, mod: tvm.IRModule, by: PassPath) -> None:
        if not self.changes or not _is_unchanged(mod, self.changes[-1].result):
            # Passes may update a module in place.
            self.changes.append(Change(by, mod.clone()))
            self.changed(len(self.changes) - 1, self.changes[-1])


@tvm.instrument.pass_instrument
class _Instrument:
    def __init__(self, trace: PassTrace) -> None:
        self._trace = trace

    def run_before_pass(self, mod: tvm.IRModule, info: Any) -> None:
        self._trace.before(mod, info)

    def run_after_pass(self, mod: tvm.IRModule, info: Any) -> None:
        self._trace.after(mod, info)


def _continues(mod: tvm.IRModule, latest: tvm.IRModule, caller: PassPath) -> bool:
    """Whether `mod` is what has become of `latest`, and no scratch module of `caller`'s."""
    ours, theirs = _public(latest), _public(mod)
    if ours.keys() & theirs.keys():
        return True
    # A pass may also have built it anew. Ours never do, and their scratch modules can look alike.
    if caller.name.startswith("relax_fuse.") and caller.name != WHOLE:
        return False
    return bool(ours) and _signatures(ours) == _signatures(theirs)


def _public(mod: tvm.IRModule) -> dict[tvm.ir.GlobalVar, relax.Function]:
    return {
        var: function
        for var, function in mod.functions.items()
        if isinstance(function, relax.Function)
        and ("global_symbol" in function.attrs or var.name_hint == "main")
    }


def _signatures(functions: dict[tvm.ir.GlobalVar, relax.Function]) -> dict[str, list[str]]:
    return {var.name_hint: [str(p.ty) for p in f.params] for var, f in functions.items()}


def _is_unchanged(new: tvm.IRModule, old: tvm.IRModule) -> bool:
    now, then = ({v.name_hint: f for v, f in mod.functions.items()} for mod in (new, old))
    if now.keys() != then.keys() or not tvm_ffi.structural_equal(new.attrs, old.attrs):
        return False
    return all(now[name].same_as(then[name]) for name in now) or tvm_ffi.structural_equal(new, old)
