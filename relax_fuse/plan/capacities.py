"""Which of a function's exchanges kernels may make, by the bounds that it states for its sizes."""

from __future__ import annotations

from tvm import relax

from relax_fuse.bridge.entry import stated_bounds
from relax_fuse.ir.exchange import LABELLED_OPS, MOST_RANKS, SIZE_BITS, Exchange
from relax_fuse.ir.index import Index, Symbol, Var
from relax_fuse.ir.node import find, substitute
from relax_fuse.target.hardware import Hardware


class Capacities:
    """The bounds that a function states for its symbols."""

    def __init__(self, func: relax.Function) -> None:
        self._bounds = stated_bounds(func, "upper")

    def of(self, symbol: Symbol) -> int | None:
        return self._bounds.get(str(symbol.source.name))

    def largest(self, size: Index) -> int | None:
        bounds = {symbol: self.of(symbol) for symbol in find(Symbol, [size])}
        ranges = {s: Var("n", bound + 1) for s, bound in bounds.items() if bound is not None}
        return int(substitute(size, ranges).hi) if len(ranges) == len(bounds) else None

    def objection(self, exchange: Exchange, hardware: Hardware, obstacle: str | None) -> str | None:
        """Why kernels cannot make `exchange`. Nothing that it depends on differs between ranks.

        `obstacle` is why these ranks cannot reach each other's memory, if they cannot.
        """
        if exchange.name not in LABELLED_OPS:
            return "it has no fused form"
        if exchange.ranks > MOST_RANKS:
            return f"kernels reach at most {MOST_RANKS} ranks"
        if not hardware.has_acquire:
            return f"kernels for sm_{hardware.arch} cannot wait for a peer"
        if obstacle:
            return obstacle
        if (size := self.largest(exchange.result.size)) is None:
            symbols = find(Symbol, [exchange.result.size])
            names = " and ".join(str(s.source.name) for s in symbols if self.of(s) is None)
            return f"the function's tir_var_upper_bound states no capacity for {names}"
        return "it is too large" if size * exchange.result.itemsize >> SIZE_BITS else None
