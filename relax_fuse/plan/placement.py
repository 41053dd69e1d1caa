"""Gives each exchange to the kernels next to it, within the rules of link.cuh.

An exchange is made by one kernel, in one of three ways:
  sent      the kernel that computes the source stores it to the peers, and ends with a barrier
  pushed    the one kernel that reads the result starts by sending a source that is in memory
  gathered  a GEMM fetches an all-gather's result into ordinary memory while it multiplies
What is sent or pushed lands in the ring, and must be read before the next exchange is signalled.
Where no neighbour can do these things, a copy does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from relax_fuse.ir.exchange import Exchange
from relax_fuse.ir.node import Node, Rewriter
from relax_fuse.ir.value import Load, Tensor, load
from relax_fuse.kinds.attention import AttentionKernel
from relax_fuse.kinds.gemm import GemmKernel, is_operand
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import RowKernel

from .steps import Linked, Outside, Step


def place_exchanges(
    steps: Sequence[Step], aliases: Mapping[Tensor, Tensor], is_fused: Callable[[Exchange], bool]
) -> list[Step]:
    """`aliases` maps tensors to the ones that they reshape. Exchanges that are not fused remain."""
    fused = [step for step in steps if isinstance(step, Exchange) and is_fused(step)]
    if not fused:
        return list(steps)
    placement = _Placement(steps, aliases)
    makers = [placement.choose_maker(exchange) for exchange in fused]
    for exchange, maker, following in zip(fused, makers, [*makers[1:], None], strict=True):
        placement.connect(exchange, maker, following)
    return placement.finish()


@dataclass(frozen=True)
class _Maker:
    step: Linked
    #: Whether it makes the exchange as it ends, rather than as it starts.
    sends: bool


class _Placement:
    def __init__(self, steps: Sequence[Step], aliases: Mapping[Tensor, Tensor]) -> None:
        self._aliases = aliases
        self._steps: list[Exchange | Outside | Linked] = [
            Linked(step) if isinstance(step, Kernel) else step for step in steps
        ]
        self._latest: _Maker | None = None

    def choose_maker(self, exchange: Exchange) -> _Maker:
        at = self._steps.index(exchange)
        del self._steps[at]
        self._read_without_aliases(exchange.result)
        readers = self._readers(exchange.result)
        if gemm := self._gemm_to_gather(exchange, at, readers):
            gemm.gathered, maker = exchange, _Maker(gemm, sends=False)
        elif producer := self._producer(exchange, at):
            producer.sent, maker = exchange, _Maker(producer, sends=True)
        else:
            reader = readers[0] if len(readers) == 1 else None
            if reader not in self._ahead(at) or not _can_push(reader):
                exchange, reader = self._copy_out(exchange, at)
            assert isinstance(reader, Linked)
            reader.pushed, maker = exchange, _Maker(reader, sends=False)
        maker.step.ops.add(exchange.op)
        self._latest = maker
        return maker

    def connect(self, exchange: Exchange, maker: _Maker, following: _Maker | None) -> None:
        """Lets readers read a sent exchange in the ring if they all can, and else copies it out."""
        if not maker.sends:
            return
        start = self._steps.index(maker.step) + 1
        end = self._steps.index(following.step) + following.sends if following else None
        in_time = _up_to_fence(self._steps[start:end])
        readers = self._readers(exchange.result)
        if not all(step in in_time and _can_receive(step, exchange) for step in readers):
            exchange, copy = self._copy_out(exchange, start)
            maker.step.sent, readers = exchange, [copy]
        for reader in readers:
            assert isinstance(reader, Linked)
            reader.received = exchange
            reader.ops.add(exchange.op)

    def finish(self) -> list[Step]:
        for step in self._steps:
            if isinstance(step, Linked) and step.sent:
                self._redirect_store(step, step.sent)
        return [
            step.kernel if isinstance(step, Linked) and not step.exchanges else step
            for step in self._steps
        ]

    def _root(self, tensor: Tensor) -> Tensor:
        while tensor in self._aliases:
            tensor = self._aliases[tensor]
        return tensor

    def _readers(self, tensor: Tensor) -> list[Exchange | Outside | Linked]:
        return [step for step in self._steps if tensor in map(self._root, step.inputs)]

    def _ahead(self, at: int) -> list[Exchange | Outside | Linked]:
        """The steps that could still make the exchange that stood at `at`."""
        ahead = _up_to_fence(self._steps[at:])
        # A write in place may take the source's storage.
        ends = (
            isinstance(s, Exchange) or (isinstance(s, Linked) and s.kernel.overwritten)
            for s in ahead
        )
        return ahead[: next((n for n, is_end in enumerate(ends) if is_end), None)]

    def _gemm_to_gather(self, exchange: Exchange, at: int, readers: Sequence[Any]) -> Linked | None:
        """The first GEMM, unless something else needs the result sooner."""
        for step in self._ahead(at) if exchange.name == "allgather" else []:
            if isinstance(step, Linked) and isinstance(_whole_kernel(step), GemmKernel):
                return step
            if step in readers:
                break
        return None

    def _producer(self, exchange: Exchange, at: int) -> Linked | None:
        source, owners = self._root(exchange.source), map(self._root, exchange.inputs[1:])
        needed = set(owners)
        for step in _up_to_fence(self._steps[:at][::-1]):
            if not isinstance(step, Linked):
                continue
            if step.sent or not needed.isdisjoint(step.outputs):
                return None
            if source in step.kernel.outputs:
                return step if _whole_kernel(step) else None
            if self._latest and step is self._latest.step:
                return None
        return None

    def _copy_out(self, exchange: Exchange, at: int) -> tuple[Exchange, Linked]:
        landed = replace(exchange.result)
        copy = Linked(PointwiseKernel.filling(exchange.result, lambda at: load(landed, [at])))
        self._steps.insert(at, copy)
        return replace(exchange, result=landed), copy

    def _read_without_aliases(self, tensor: Tensor) -> None:
        def visit(node: Node) -> Node:
            if isinstance(node, Load) and self._root(node.tensor) is tensor:
                return load(tensor, node.indices, node.mask)
            return node

        for step in self._readers(tensor):
            if isinstance(step, Linked):
                step.kernel = step.kernel.rewritten(Rewriter(visit=visit))

    def _redirect_store(self, step: Linked, exchange: Exchange) -> None:
        kernel, source = step.kernel, self._root(exchange.source)
        step.outbox = outbox = replace(source)
        kept = [s for s in kernel.stores if s.tensor is not source or self._readers(source)]
        sent = [replace(s, tensor=outbox) for s in kernel.stores if s.tensor is source]
        step.kernel = replace(kernel, stores=(*kept, *sent))


def _up_to_fence(steps: list[Any]) -> list[Any]:
    fences = (n for n, step in enumerate(steps) if isinstance(step, Outside) and step.is_fence)
    return steps[: next(fences, None)]


def _whole_kernel(step: Any) -> Kernel | None:
    """None unless one launch stores all of the kernel's results, so that it has one end."""
    kernel = step.kernel if isinstance(step, Linked) else None
    if kernel is None or not kernel.has_own_elements or isinstance(kernel, AttentionKernel):
        return None
    is_plain = not kernel.overwritten and all(store.onto is None for store in kernel.stores)
    return kernel if is_plain else None


def _can_push(step: Any) -> bool:
    return isinstance(_whole_kernel(step), PointwiseKernel | RowKernel)


def _can_receive(step: Any, exchange: Exchange) -> bool:
    """The ring's address is known only on the device, and a GEMM's operand may need it sooner."""
    if not isinstance(step, Linked) or not step.kernel.can_read_peers or step.kernel.overwritten:
        return False
    loads = [x for x in step.kernel.loads if x.tensor is exchange.result]
    return not any(map(is_operand, loads)) and not (step.gathered or step.pushed)
