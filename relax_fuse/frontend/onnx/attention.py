"""The standard domain's `Attention`, which TVM mistakes for Microsoft's op of the same name."""

from __future__ import annotations

from typing import Any

import onnx
from tvm import relax

from ..extents import are_equal, as_tensor, is_provable, shape_of, simplified, wide
from ..limits import Condition
from ..scores import Scores, moved
from .agreement import matched, stretched
from .node import Converter, Node, has_shape

R = relax.op

#: What the importer calls the op, to tell it from Microsoft's.
STANDARD_ATTENTION = "ai.onnx.Attention"
_MASK, _PAST_KEY, _PAST_VALUE, _LENGTHS = range(3, 7)
_SWAPPED = [0, 2, 1, 3]


def _attention(node: Node) -> relax.Expr:
    query, key, value = _operands(node)
    emit, mode = node.builder.emit, node.attrs.get("qk_matmul_output_mode", 0)
    if mode not in range(4):
        raise ValueError(f"there is no qk_matmul_output_mode {mode}")
    scores = Scores.of(node.builder, query, key, node.attrs.get("scale"))
    steps = [scores.values]
    if (softcap := node.attrs.get("softcap", 0)) > 0:
        scores.cap(softcap)
    steps.append(scores.values)
    if node.has(_MASK):
        scores.mask(_mask(node, scores))
    _mask_by_positions(node, scores, shape_of(query)[0])
    steps.append(scores.values)
    if node.attrs.get("softmax_precision") == onnx.TensorProto.DOUBLE:
        scores = Scores(node.builder, R.astype(scores.values, "float64"))
    steps.append(scores.weights())

    result = emit(R.astype(scores.mix(value, steps[-1]), node.dtype))
    if node.inputs[0].ty.ndim == 3:
        batch, heads, length, width = shape_of(result)
        result = R.reshape(R.permute_dims(result, _SWAPPED), [batch, length, heads * width])
    return relax.Tuple([emit(result), key, value, emit(R.astype(steps[mode], node.dtype))])


def _operands(node: Node) -> list[relax.Expr]:
    """As (batch, head, position, feature), with the past ahead of the new keys and values."""
    if not all(x is None or has_shape(x) for x in node.inputs):
        raise ValueError("the shapes of its inputs are not known")
    if {x.ty.ndim for x in node.inputs[:3]} not in ({3}, {4}):
        raise ValueError("Q, K and V must all have three axes, or all four")
    if node.has(_PAST_KEY) != node.has(_PAST_VALUE):
        raise ValueError("past_key and past_value must be given together")
    if node.has(_PAST_KEY) and node.has(_LENGTHS):
        raise ValueError("nonpad_kv_seqlen cannot be combined with a past")
    names = ("q_num_heads", "kv_num_heads", "kv_num_heads")
    query, key, value = map(_by_heads, [node] * 3, node.inputs, names)
    batch, _, _, width = shape_of(query)
    key = _with_extents(node, key, [batch, None, None, width])
    value = _with_extents(node, value, [*shape_of(key)[:3], None])
    if not node.has(_PAST_KEY):
        return [query, key, value]
    heads = shape_of(key)[1]
    past_key = _with_extents(node, node.inputs[_PAST_KEY], [batch, heads, None, width])
    extents = [*shape_of(past_key)[:3], shape_of(value)[3]]
    past_value = _with_extents(node, node.inputs[_PAST_VALUE], extents)
    pairs = ([past_key, key], [past_value, value])
    return [query, *(node.builder.emit(R.concat(pair, 2)) for pair in pairs)]


def _by_heads(node: Node, x: relax.Expr, attribute: str) -> relax.Expr:
    if x.ty.ndim == 4:
        return x
    if (heads := node.attrs.get(attribute, 0)) < 1:
        raise ValueError(f"inputs of three axes need {attribute}")
    batch, length, hidden = shape_of(x)
    if isinstance(hidden, int) and hidden % heads:
        raise ValueError(f"{hidden} features do not divide among {heads} heads")
    width = simplified(hidden // heads)
    split = R.reshape(matched(node, x, 2, simplified(width * heads)), [batch, length, heads, width])
    return node.builder.emit(R.permute_dims(split, _SWAPPED))


def _with_extents(node: Node, x: relax.Expr, extents: list[Any]) -> relax.Expr:
    for axis, extent in enumerate(extents):
        x = x if extent is None else matched(node, x, axis, extent)
    return x


def _mask(node: Node, scores: Scores) -> relax.Expr:
    """It broadcasts, except along the keys: those beyond its end are hidden."""
    mask = node.inputs[_MASK]
    for axis in range(-mask.ty.ndim, -1):
        mask = stretched(node, mask, axis, shape_of(scores.values)[axis])
    if not mask.ty.ndim or are_equal(length := shape_of(mask)[-1], scores.keys):
        return mask
    if is_provable(length > scores.keys):
        raise ValueError(f"its mask is for {length} keys, and it has {scores.keys}")
    if not is_provable(fits := wide(length) <= scores.keys):
        node.limits.append(Condition(fits, "for the mask of Attention to fit its keys"))
    scores.mask(R.less(scores.columns(), as_tensor(length)))
    return R.take(mask, scores.columns(), mask.ty.ndim - 1, mode="clip")


def _mask_by_positions(node: Node, scores: Scores, batch: Any) -> None:
    """The queries are the last of the keys in use, or with no cache, the first."""
    diagonal = scores.rows(shape_of(node.inputs[_PAST_KEY])[2] if node.has(_PAST_KEY) else 0)
    if node.has(_LENGTHS):
        lengths = matched(node, node.inputs[_LENGTHS], 0, batch)
        lengths = node.builder.emit(R.reshape(lengths, [batch, 1, 1, 1]))
        scores.mask(R.less(scores.columns(), lengths))
        diagonal = moved(scores.rows(0 - scores.queries), lengths)
    sizes = [node.attrs.get(f"{side}_window_size", -1) for side in ("left", "right")]
    if min(sizes) < -1:
        raise ValueError(f"a window's size cannot be {min(sizes)}")
    before, after = (None if size < 0 else size for size in sizes)
    scores.keep_band(diagonal, before, 0 if node.attrs.get("is_causal") else after)


CONVERTERS: dict[str, Converter] = {STANDARD_ATTENTION: _attention}
