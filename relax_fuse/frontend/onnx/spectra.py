"""Fourier transforms, as products with a table of the roots of unity."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax

from relax_fuse.ir.dtypes import widened

from ..extents import shape_of, simplified, wide
from ..limits import Limit
from . import folding
from .agreement import matched
from .node import Converter, Node
from .slicing import positions

R = relax.op

#: The table grows with the square of the length.
_LONGEST = 4096


def _static(size: Any, what: str) -> int:
    if not isinstance(size, int):
        raise ValueError(f"{what} must be known while importing")
    return size


def _roots(terms: int, bins: int, length: int) -> np.ndarray:
    """exp(-2 pi i term bin / length). What should be 0 is 0."""
    if not 0 < length <= _LONGEST:
        raise ValueError(f"its length must be from 1 to {_LONGEST}, not {length}")
    return np.exp(-2j * np.pi * np.arange(length) / length).round(15)[
        np.outer(np.arange(terms), np.arange(bins)) % length
    ]


def _product(node: Node, x: relax.Expr, table: np.ndarray, is_real: bool = False) -> relax.Expr:
    """Of `x`, whose last axis has one or both parts of a number, with a complex `table`."""
    *rows, terms, parts = shape_of(node.builder.normalize(x))
    if parts not in (1, 2):
        raise ValueError(f"the last axis of its signal must be 1 or 2, not {parts}")
    weights = np.stack([table, 1j * table][:parts], 1)
    weights = np.stack([weights.real] if is_real else [weights.real, weights.imag], -1)
    dtype = widened(node.dtype)
    flat = R.reshape(R.astype(x, dtype), [*rows, terms * parts])
    result = R.matmul(flat, relax.const(weights.reshape(terms * parts, -1), dtype))
    return R.astype(R.reshape(result, [*rows, *weights.shape[2:]]), node.dtype)


def _dft(node: Node) -> relax.Expr:
    x, rank = node.inputs[0], node.inputs[0].ty.ndim
    axis = node.known(2, [node.attrs.get("axis", 1 if node.opset < 20 else -2)])[0] % rank
    if axis == rank - 1:
        raise ValueError("its axis cannot be the last")
    given = _static(shape_of(x)[axis], "the size of its axis")
    is_inverse, is_onesided = node.attrs.get("inverse"), node.attrs.get("onesided")
    is_real = bool(is_inverse and is_onesided)
    length = _static(node.known(1, [2 * (given - 1) if is_real else given])[0], "its dft_length")
    half = length // 2 + 1
    terms = min(given, half if is_real else length)
    table = _roots(terms, half if is_onesided and not is_inverse else length, length)
    if is_inverse:
        table = table.conj() / length
    if is_real:  # Each of these terms stands for its conjugate too.
        table[1 : (length + 1) // 2] *= 2
    order = [*range(axis), *range(axis + 1, rank - 1), axis, rank - 1]
    x = R.permute_dims(R.strided_slice(x, [axis], [0], [terms]), order)
    return R.permute_dims(_product(node, x, table, is_real), np.argsort(order).tolist())


def _stft(node: Node) -> relax.Expr:
    signal, (step,) = node.inputs[0], node.known(1)
    samples = shape_of(signal)[1]
    (length,) = node.known(3, shape_of(node.inputs[2]) if node.has(2) else [samples])
    length = _static(length, "its frame_length")
    if _static(step, "its frame_step") < 1:
        raise ValueError("its frame_step must be positive")
    node.limits.append(Limit(wide(samples), length, None, "for STFT to have a frame"))
    count = simplified((samples - length) // step + 1)
    starts = positions(count) * relax.const(step, "int64")
    places = R.expand_dims(starts, 1) + R.arange(length, dtype="int64")
    frames = R.astype(R.take(signal, places, 1, mode="clip"), widened(node.dtype))
    if node.has(2):
        window = R.astype(matched(node, node.inputs[2], 0, length), widened(node.dtype))
        frames = frames * R.expand_dims(window, 1)
    bins = length // 2 + 1 if node.attrs.get("onesided", 1) else length
    return _product(node, frames, _roots(length, bins, length))


def _mel_weights(node: Node) -> relax.Expr:
    for at in range(len(node.inputs)):
        node.known(at)
    operands = [
        x.numpy() if x is not None else value
        for x, value in zip(node.stored, node.values, strict=True)
    ]
    weights = folding.evaluate(node.op, operands, node.attrs, node.opset)
    return relax.const(weights, weights.dtype.name)


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "MelWeightMatrix": _mel_weights, "STFT": _stft}
