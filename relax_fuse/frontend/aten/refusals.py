"""Which calls cannot be imported, and why. Nothing is converted to find that out."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from relax_fuse.ir.dtypes import SUPPORTED

from .constants import Constants, attribute
from .op import CONVERTERS, OBJECTIONS, RESULTS, dtype_name, name_of
from .scalars import is_computable
from .sizes import is_expressible
from .strided import views_under

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: The importer follows these itself.
_STRUCTURAL = ("getitem", "cond", "_assert_scalar.default")
#: Their converters have the host read a size from a tensor.
_READ_SIZES = ("_local_scalar_dense.default", "masked_select.default")


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _NUMBERS)


def label_of(node: Node) -> str:
    return str(node.target) if hasattr(node.target, "_schema") else name_of(node)


def is_known(node: Node) -> bool:
    name = name_of(node)
    return name in CONVERTERS or name in OBJECTIONS or name in _STRUCTURAL or is_number(node)


def objection_to(node: Node) -> str | None:
    """What its converter has against this use of an op."""
    name = name_of(node)
    if name in OBJECTIONS and (reason := OBJECTIONS[name](node)):
        return reason
    parts = (user for user in node.users if user.users and _is_part(user))
    beyond = [part.args[1] for part in parts if name in RESULTS and part.args[1] >= RESULTS[name]]
    return f"its result {min(beyond)} is not computed" if beyond else None


def refusals(graph: Graph, constants: Constants) -> dict[Node, str]:
    calls = (node for node in graph.nodes if node.op == "call_function" and not _is_part(node))
    found = {node: reason for node in calls if (reason := _refusal(node, constants))}
    return (
        dict.fromkeys(_placing_views(graph), "it says where a view that is returned lies") | found
    )


def _placing_views(graph: Graph) -> set[Node]:
    """A view of what is already stored is made on the host, which must know where it lies."""
    needed = set()
    for node in graph.output_node().all_input_nodes:
        if isinstance(x := node.meta.get("val"), torch.Tensor) and x.layout == torch.strided:
            is_of_input = views_under(node)[-1].op == "placeholder"
            if node.op != "placeholder" and _read_sizes(x.storage_offset(), *x.shape * is_of_input):
                needed.add(node)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return {x for x in needed if x.op == "call_function" and name_of(x) in _READ_SIZES}


def _read_sizes(*examples: Any) -> set[Any]:
    """The symbols in these sizes and shapes that only data can give."""
    sizes = (x.shape if isinstance(x, torch.Tensor) else [x] for x in tree_leaves(examples))
    symbolic = (n for shape in sizes for n in shape if isinstance(n, torch.SymInt))
    return {symbol for n in symbolic for symbol in free_unbacked_symbols(n)}


def _has_size_of_its_own(node: Node) -> bool:
    """As has a slice whose bound is data, and may lie on either side of zero."""
    own = _read_sizes(node.meta.get("val"))
    if not own or is_number(node) or name_of(node) in _READ_SIZES:
        return False
    return not own <= _read_sizes(*(x.meta.get("val") for x in node.all_input_nodes))


def _is_part(node: Node) -> bool:
    return node.op == "call_function" and name_of(node) == "getitem"


def _refusal(node: Node, constants: Constants) -> str | None:
    is_of_numbers = is_number(node) and all(map(is_number, node.all_input_nodes))
    if is_of_numbers or name_of(node) == "_assert_scalar.default":
        return None
    if not constants.is_folded(node):
        # A size is read from the trace. Any other number must be computed by its op.
        is_size = is_number(node) and name_of(node).startswith("sym_")
        is_foreign = is_number(node) and name_of(node) not in CONVERTERS and not is_size
        if is_foreign or not is_known(node):
            return "it has no converter"
        if reason := objection_to(node):
            return reason
        if _has_size_of_its_own(node):
            return "its size depends on data"
    if name_of(node) == "cond":
        for branch in (attribute(x).graph for x in node.args[1:3]):
            for call, reason in refusals(branch, Constants(branch, {})).items():
                return f"it branches to {label_of(call)}, where {reason}"
    return _against_types(node)


def _against_types(node: Node) -> str | None:
    results = [user for user in node.users if _is_part(user)] or [node]
    for each in (*node.all_input_nodes, *results):
        if is_number(each) and not is_computable(each):
            return "it takes a number that only Python can work out"
        for x in tree_leaves(each.meta.get("val")):
            if not isinstance(x, torch.Tensor):
                continue
            if dtype_name(x.dtype) not in SUPPORTED:
                return f"kernels hold no {dtype_name(x.dtype)}"
            if x.layout != torch.strided and each in results:
                return "its result is sparse"
            if not all(map(is_expressible, x.shape)):
                return "it has a size that is not integer arithmetic on others"
    return None
