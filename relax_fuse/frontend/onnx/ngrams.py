"""TfIdfVectorizer of token ids, which compares each window with each n-gram of the pool."""

from __future__ import annotations

import functools

import numpy as np
from tvm import relax, tirx

from ..extents import as_tensor, shape_of, simplified, wide
from .node import Converter, Node
from .slicing import positions

R = relax.op


def _occurrences(tokens: relax.Expr, grams: np.ndarray, step: int) -> relax.Expr:
    """Of each row of `grams`, with its tokens `step` apart."""
    spare = shape_of(tokens)[-1] - (grams.shape[1] - 1) * step
    starts = positions(simplified(tirx.max(wide(spare), wide(0))))
    matches = [
        R.equal(
            R.expand_dims(R.take(tokens, starts + as_tensor(at * step), -1, mode="clip"), -2),
            relax.const(column[:, None], "int64"),
        )
        for at, column in enumerate(grams.T)
    ]
    return R.sum(R.astype(functools.reduce(R.logical_and, matches), "float32"), -1)


def _vectorise(node: Node) -> relax.Expr:
    attrs, tokens = node.attrs, node.builder.emit(R.astype(node.inputs[0], "int64"))
    rows, places = shape_of(tokens)[:-1], np.array(attrs["ngram_indexes"], "int64")
    counts = R.zeros([*rows, int(places.max()) + 1], "float32")
    pools = np.split(np.array(attrs["pool_int64s"], "int64"), attrs["ngram_counts"][1:])
    for length, pool in enumerate(pools, 1):
        grams = pool.reshape(-1, length)
        own, places = np.split(places, [len(grams)])
        if len(grams) and attrs["min_gram_length"] <= length <= attrs["max_gram_length"]:
            steps = range(1, attrs["max_skip_count"] + 2) if length > 1 else [1]
            found = functools.reduce(R.add, (_occurrences(tokens, grams, step) for step in steps))
            targets = R.broadcast_to(relax.const(own, "int64"), [*rows, len(own)])
            counts = R.scatter_elements(counts, targets, found, len(rows), "add")
    mode = node.text("mode", "")
    counts = R.minimum(counts, relax.const(1, "float32")) if mode == "IDF" else counts
    if mode == "TF" or "weights" not in attrs:
        return counts
    # By their places in the result, as in ONNX's reference.
    return counts * relax.const(np.array(attrs["weights"], "float32"))


CONVERTERS: dict[str, Converter] = {"TfIdfVectorizer": _vectorise}
