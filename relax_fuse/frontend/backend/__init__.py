"""`torch.compile(model, backend="relax_fuse")`. PyTorch finds `compile_graph` by entry point."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from relax_fuse.errors import UsageError

from ..aten import decompositions, flex_spelled_out, own_composites
from ..aten.constants import Constants, tensors_held
from ..aten.refusals import label_of, refusals
from .compiled import Compiled
from .partition import partitioned
from .results import only_viewed
from .specialising import fix_heads, fix_loose_integers

#: PyTorch's. Kernels are chosen by rule, so there is nothing to tune.
_MODES = ("default", "lite", "max-autotune-no-cudagraphs")
_MODES_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")
_PLACES = ("pytorch", "error")


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are those of `get_pipeline`, and `unsupported`: "pytorch" or "error"."""
    if mode in _MODES_WITH_CUDA_GRAPHS:
        _warn_once(f"relax_fuse captures no CUDA graphs, so mode={mode!r} changes nothing.")
    elif mode not in (None, *_MODES):
        known = ", ".join((*_MODES, *_MODES_WITH_CUDA_GRAPHS))
        raise UsageError(f"torch.compile has no mode {mode!r}: its modes are {known}")
    settings = dict(options or {})
    if (place := settings.pop("unsupported", "pytorch")) not in _PLACES:
        raise UsageError(f"unsupported is {place!r}, and must be 'pytorch' or 'error'")

    def backward(graph: GraphModule, _: Any) -> Any:
        return _compile(graph, settings, is_strict=place == "error")

    def forward(graph: GraphModule, inputs: Any) -> Any:
        # A backward graph is compiled too late to add guards.
        graph.graph.eliminate_dead_code()
        fix_heads(graph.graph)
        fix_loose_integers(graph.graph)
        return backward(graph, inputs)

    with own_composites(), flex_spelled_out(module):
        return aot_autograd(
            fw_compiler=forward,
            bw_compiler=backward,
            partition_fn=min_cut_rematerialization_partition,
            decompositions=dict(decompositions().items()),
        )(module, example_inputs)


def _compile(module: GraphModule, options: Mapping[str, Any], *, is_strict: bool) -> Any:
    constants = Constants(module.graph, tensors_held(module.graph))
    refused = refusals(module.graph, constants)
    if only_viewed(module.graph).issuperset(refused):
        return Compiled(module, options)
    reasons = sorted({f"{label_of(node)}: {reason}" for node, reason in refused.items()})
    if is_strict:
        raise UsageError(f"these PyTorch ops cannot be compiled: {'; '.join(reasons)}")
    for reason in reasons:
        _warn_once(f"relax_fuse leaves to PyTorch {reason}.")
    return partitioned(module, refused, constants, lambda part: Compiled(part, options))


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("relax_fuse").warning(message)
