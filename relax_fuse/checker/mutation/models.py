"""Small whole models, each varied by a seed in the ways that real ones differ."""

import math
import random
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import op

from relax_fuse import ops

_WIDTH, _HEADS, _VOCABULARY = 32, 2, 50


class _Model:
    """Adds parameters to a function as its layers ask for them."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.dtype = rng.choice(("float16", "bfloat16", "float32"))
        self.params: list[relax.Var] = []
        self.builder = relax.BlockBuilder()

    def pick(self, *options: Any) -> Any:
        return self.rng.choice(options)

    def param(self, *shape: Any, dtype: str = "") -> relax.Var:
        ty = relax.TensorType(shape, dtype or self.dtype)
        self.params.append(relax.Var(f"p{len(self.params)}", ty))
        return self.params[-1]

    def number(self, value: float) -> relax.Expr:
        return relax.const(value, self.dtype)

    def emit(self, expr: relax.Expr) -> relax.Var:
        return self.builder.emit(expr)

    def linear(self, x: relax.Expr, width: int, *, bias: bool = False) -> relax.Var:
        x = self.emit(x)
        y = op.matmul(x, self.param(x.ty.shape[-1], width))
        return self.emit(y + self.param(width) if bias else y)

    def layer_norm(self, x: relax.Var) -> relax.Var:
        return self.emit(op.nn.layer_norm(x, self.param(_WIDTH), self.param(_WIDTH), -1))

    def rms_norm(self, x: relax.Var) -> relax.Var:
        wide = self.emit(op.astype(x, "float32"))
        scale = op.rsqrt(op.mean(wide * wide, -1, True) + relax.const(1e-6))
        return self.emit(op.astype(wide * scale, self.dtype) * self.param(_WIDTH))

    def module(self, body: Callable[["_Model"], relax.Expr]) -> tvm.IRModule:
        with self.builder.function("main"):
            with self.builder.dataflow():
                result = self.builder.emit_output(body(self))
            self.builder.emit_func_output(result, self.params)
        return self.builder.get()


def _mask(m: _Model, kind: str, batch: int, length: Any, window: int = 6) -> relax.Var:
    """Which keys each query sees."""
    if kind == "triangle":
        return m.emit(op.tril(op.ones((length, length), "bool")))
    if kind == "given":
        return m.emit(op.reshape(m.param(batch, length, dtype="bool"), (batch, 1, 1, length)))
    keys = m.emit(op.arange(0, length, 1, "int64"))
    if kind == "lengths":
        return m.emit(op.less(keys, op.reshape(m.param(batch, dtype="int64"), (batch, 1, 1, 1))))
    distance = m.emit(op.expand_dims(keys, 1) - keys)
    is_past = op.greater_equal(distance, relax.const(0, "int64"))
    return m.emit(op.logical_and(is_past, op.less(distance, relax.const(window, "int64"))))


def _attention(m: _Model, x: relax.Var, mask: relax.Var | None, limit: float | None) -> relax.Var:
    """Without a mask it is Relax's own op, which is causal."""
    batch, length, _ = x.ty.shape
    projected = [m.linear(x, _WIDTH) for _ in "qkv"]
    projected = [op.clip(p, -limit, limit) for p in projected] if limit else projected
    q, k, v = (op.reshape(p, (batch, length, _HEADS, _WIDTH // _HEADS)) for p in projected)
    if mask is None:
        mixed = op.nn.attention(q, k, v, causal_mask="TopLeft")
    else:
        scores = op.matmul(op.permute_dims(q, [0, 2, 1, 3]), op.permute_dims(k, [0, 2, 3, 1]))
        scores = op.where(mask, scores * m.number((_WIDTH // _HEADS) ** -0.5), m.number(-1e4))
        mixed = op.matmul(op.nn.softmax(scores), op.permute_dims(v, [0, 2, 1, 3]))
        mixed = op.permute_dims(mixed, [0, 2, 1, 3])
    return m.linear(op.reshape(mixed, (batch, length, _WIDTH)), _WIDTH)


def _transformer(m: _Model) -> relax.Expr:
    batch, length = 2, m.pick(12, 16, 20, tirx.Var("n", "int64"))
    if m.pick(True, False):
        ids = m.param(batch, length, dtype="int32")
        x = m.emit(op.take(m.param(_VOCABULARY, _WIDTH), ids, 0))
    else:
        x = m.param(batch, length, _WIDTH)
    kind = m.pick("triangle", "window", "lengths", "given", None)
    mask = _mask(m, kind, batch, length) if kind else None
    norm, activation = m.pick(m.layer_norm, m.rms_norm), m.pick(op.nn.gelu, op.nn.relu, op.nn.silu)
    limit = m.pick(None, None, 8.0)
    for _ in range(m.pick(1, 2, 3)):
        x = m.emit(x + _attention(m, norm(x), mask, limit))
        x = m.emit(x + m.linear(activation(m.linear(norm(x), _WIDTH, bias=True)), _WIDTH))
    return x


def _long_attention(m: _Model) -> relax.Expr:
    """Several tiles of queries and of keys, so that a mask leaves some whole and hides others."""
    heads, length, width = m.pick(1, 2), m.pick(140, 200, 270), m.pick(32, 64)
    q, k, v = (m.param(1, n, length, width) for n in (2, heads, heads))
    k, v = (op.repeat(x, 2 // heads, 1) for x in (k, v))
    scores = m.emit(op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])) * m.number(width**-0.5))
    if m.pick(True, False, False):
        scores = m.emit(op.tanh(scores / m.number(5)) * m.number(5))
    if m.pick(True, False, False):
        scores = m.emit(scores + m.param(2, 1, length))
    mask = _mask(m, m.pick("triangle", "triangle", "window", "given"), 1, length, window=100)
    return op.matmul(op.nn.softmax(op.where(mask, scores, m.number(m.pick(-math.inf, -1e4)))), v)


def _moe(m: _Model) -> relax.Expr:
    tokens, experts = m.pick(9, 24, 40), m.pick(4, 6)
    x = m.param(tokens, _WIDTH)
    normed = m.rms_norm(x)
    top = m.emit(op.topk(op.astype(m.linear(normed, experts), "float32"), 2, dtype="int32"))
    gate_up, down = m.param(experts, 2 * _WIDTH, _WIDTH), m.param(experts, _WIDTH, _WIDTH)
    weights, repeatable = op.nn.softmax(top[0]), m.pick(True, False)
    return x + ops.moe_layer(normed, top[1], weights, gate_up, down, repeatable=repeatable)


def _convolutional(m: _Model) -> relax.Expr:
    channels, side = 8, m.pick(8, 9, 12)
    activation = m.pick(op.nn.relu, op.nn.leakyrelu, lambda x: op.clip(x, 0, 6))

    def convolved(x: relax.Var, groups: int = 1) -> relax.Var:
        weight = m.param(channels, int(x.ty.shape[1]) // groups, 3, 3)
        y = op.nn.conv2d(x, weight, padding=1, groups=groups)
        return m.emit(
            op.nn.batch_norm(y, *(m.param(channels) for _ in range(4)), 1, training=False)
        )[0]

    x = m.emit(activation(convolved(m.param(2, 3, side, side))))
    x = m.emit(m.pick(op.nn.max_pool2d, op.nn.avg_pool2d)(x, (3, 3), (2, 2), (1, 1)))
    x = m.emit(activation(x + convolved(x, m.pick(1, channels))))
    return m.linear(op.mean(x, [2, 3]), 10, bias=True)


MODELS = {
    "transformer": _transformer,
    "attention": _long_attention,
    "MoE": _moe,
    "convolutional": _convolutional,
}


def model(name: str, seed: int) -> tvm.IRModule:
    return _Model(random.Random(seed)).module(MODELS[name])
