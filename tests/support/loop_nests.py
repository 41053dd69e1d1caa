"""Random PrimFuncs of plain loops over small integers, each with a twin in Python."""

import random

import numpy as np
from tvm import s_tir, tirx

SIDE = 8


class _Writer:
    """An expression or a statement is a pair: its TIR, and a function of the names in scope."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        square, line = (SIDE, SIDE), (SIDE,)
        shapes = {"state": square, "x": square, "ids": line, "temp": square, "line": line}
        self.buffers = {
            name: tirx.decl_buffer(shape, "int32", name, layout=None)
            for name, shape in {**shapes, "one": (1,)}.items()
        }

    def index(self, loops, plain):
        var = self.random.choice(loops)
        forms = [
            (var, lambda s: s[var]),
            (SIDE - 1 - var, lambda s: SIDE - 1 - s[var]),
            (tirx.const(2), lambda _: 2),
            (self.buffers["ids"][var], lambda s: s["ids"][s[var]]),
        ]
        is_plain = plain is not None and self.random.random() < 0.75
        return (plain, lambda s: s[plain]) if is_plain else self.random.choice(forms)

    def place(self, name, loops):
        rank = len(self.buffers[name].shape)
        if name == "one":
            return [0], lambda _: (0,)
        exprs, twins = zip(
            *(self.index(loops, [*loops, None][at]) for at in range(rank)), strict=True
        )
        return list(exprs), lambda s: tuple(twin(s) for twin in twins)

    def load(self, loops):
        name = self.random.choice(["x", "x", "x", "state", "temp", "line", "one"])
        indices, at = self.place(name, loops)
        return tirx.BufferLoad(self.buffers[name], indices), lambda s: s[name][at(s)]

    def store(self, loops, names):
        buffer = self.buffers[name := self.random.choice(names)]
        (indices, at), (value, twin) = self.place(name, loops), self.load(loops)
        adds = self.random.random() < 0.3

        def run(s):
            s[name][at(s)] = twin(s) + (s[name][at(s)] if adds else 1)

        value = (tirx.BufferLoad(buffer, indices) + value) if adds else value + 1
        return tirx.BufferStore(buffer, value, indices), run

    def statement(self, loops, names):
        draw = self.random.random()
        if len(loops) < 2 and (not loops or draw < 0.7):
            var = tirx.Var("ij"[len(loops)], "int32")
            body, twin = self.statement([*loops, var], names)
            loop = tirx.For(var, 0, SIDE, tirx.ForKind.SERIAL, body)
            return loop, lambda s: [twin({**s, var: n}) for n in range(SIDE)]
        draw = self.random.random()
        if draw < 0.25:
            return _in_turn([self.statement(loops, names) for _ in range(2)])
        if draw < 0.4:
            (test, holds), (body, twin) = self.load(loops), self.statement(loops, names)
            return tirx.IfThenElse(test > 0, body, None), lambda s: holds(s) > 0 and twin(s)
        return self.store(loops, names)

    def cleared(self, name):
        indices = [tirx.Var("i", "int32") for _ in self.buffers[name].shape]
        stmt = tirx.BufferStore(self.buffers[name], tirx.const(0), indices)
        for var, extent in zip(indices[::-1], self.buffers[name].shape, strict=True):
            stmt = tirx.For(var, 0, extent, tirx.ForKind.SERIAL, stmt)
        return stmt, lambda s: s[name].fill(0)


def _in_turn(parts):
    statements, twins = zip(*parts, strict=True)
    flat = [
        x for part in statements for x in (part.seq if isinstance(part, tirx.SeqStmt) else [part])
    ]
    return tirx.SeqStmt(flat), lambda s: [twin(s) for twin in twins]


def random_nest(seed):
    """A function of (state, x, ids) that updates `state`, and what it leaves there."""
    writer, temporaries = _Writer(seed), ["temp", "line", "one"]
    nests = [writer.statement([], x) for x in (temporaries, ["state", "state", *temporaries])]
    last = writer.statement([], ["state"])
    body, twin = _in_turn([*map(writer.cleared, temporaries), *nests, last])
    params, own = [*writer.buffers.values()][:3], [*writer.buffers.values()][3:]
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body, None, own))

    def expected(state, x, ids):
        scope = {
            name: np.zeros([*map(int, b.shape)], "int32") for name, b in writer.buffers.items()
        }
        with np.errstate(over="ignore"):
            twin(scope := {**scope, "state": state.copy(), "x": x, "ids": ids})
        return scope["state"]

    return tirx.PrimFunc(params, root).with_attr("s_tir", True), expected
