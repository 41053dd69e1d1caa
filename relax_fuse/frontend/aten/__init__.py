"""Turns a graph of ATen ops into Relax. Importing this package imports PyTorch."""

from .composites import decompositions, own_composites
from .flex import flex_spelled_out
from .importer import import_graph

__all__ = ["decompositions", "flex_spelled_out", "import_graph", "own_composites"]
