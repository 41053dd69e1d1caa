"""Norms, softmax, attention and losses."""

import numpy as np
import torch
import torch.nn.functional as F
from tvm import tirx

from .cases import Case, Symbolic, exact, family, in_torch

_FLOATS = ("float32", "float16", "float64", "bfloat16")


def _affine(draw, shape, dtype, center, scale):
    """Gamma and beta, and then what PyTorch is given for them."""
    gamma, beta = (draw.tensor(*shape, dtype=dtype) for _ in range(2))
    weight = in_torch(gamma) if scale else torch.ones(shape, dtype=torch.float64)
    return gamma, beta, weight, in_torch(beta) * center


@family
def norms(draw):
    switches = {"center": (True, False), "scale": (True, False)}
    for choice in draw.settings(axes=([-1], [2, 1], [-1, 0], [1, 2, 0]), **switches, dtype=_FLOATS):
        axes, center, scale, dtype = choice.values()
        x, last = draw.tensor(2, 3, 3, dtype=dtype), list(range(-len(axes), 0))
        t, shape = in_torch(x).movedim(axes, last), [x.shape[axis] for axis in axes]
        gamma, beta, *affine = _affine(draw, shape, dtype, center, scale)
        want = F.layer_norm(t, shape, *affine, 0.01).movedim(last, axes)
        yield Case("nn.layer_norm", x, gamma, beta, axes, 0.01, center, scale, want=want)
        want = F.rms_norm(t, shape, in_torch(gamma), 0.01).movedim(last, axes)
        yield Case("nn.rms_norm", x, gamma, axes, 0.01, want=want)
    for choice in draw.settings(
        axes=((1, [2, 3]), (-1, [2, 1]), (2, [-1, 1])), **switches, dtype=_FLOATS[:3]
    ):
        (channel, axes), center, scale, dtype = choice.values()
        x = draw.tensor(2, 4, 2, 6, dtype=dtype)
        t, count = in_torch(x).movedim(channel, 1), x.shape[channel]
        gamma, beta, *affine = _affine(draw, [count], dtype, center, scale)
        given, rest = (x, gamma, beta), (0.01, center, scale)
        want = F.group_norm(t, 2, *affine, 0.01).movedim(1, channel)
        yield Case("nn.group_norm", *given, 2, channel, axes, *rest, want=want)
        want = F.instance_norm(t, None, None, *affine, eps=0.01).movedim(1, channel)
        yield Case("nn.instance_norm", *given, channel, axes, *rest, want=want)
        moving = [draw.tensor(count, dtype=dtype), np.abs(draw.tensor(count, dtype=dtype))]
        is_training, rows = channel != 2, t.movedim(1, 0).flatten(1)
        mean, variance = statistics = [*map(in_torch, moving)]
        if is_training:  # Unlike PyTorch, Relax keeps a moving average of the biased variance.
            statistics = [mean.lerp(rows.mean(1), 0.3), variance.lerp(rows.var(1, False), 0.3)]
        y = F.batch_norm(t, mean.clone(), variance.clone(), *affine, is_training, eps=0.01)
        want = (y.movedim(1, channel), *statistics)
        yield Case("nn.batch_norm", *given, *moving, channel, *rest, 0.3, is_training, want=want)


@family
def softmaxes(draw):
    for name in ("softmax", "log_softmax"):
        for choice in draw.settings(axis=(0, -1, -2), dtype=_FLOATS[:3]):
            axis, dtype = choice.values()
            x = draw.tensor(3, 2, 5, dtype=dtype, specials=(-np.inf, np.nan, 60000))
            yield Case(f"nn.{name}", x, axis, want=getattr(F, name)(in_torch(x), axis))
    yield Case("nn.softmax", draw.tensor(3, 1), want=np.ones((3, 1)))


def _attended(q, k, v, bias, scale, causal_mask, window_size):
    rows, columns = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])
    age = rows + (len(columns) - len(rows)) * (causal_mask == "BottomRight") - columns
    is_visible = ((age >= 0) & (age < (window_size or np.inf))) | (causal_mask is None)
    mask = in_torch(np.where(is_visible, 0.0 if bias is None else exact(bias), -np.inf))
    q, k, v = (in_torch(x).transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


@family
def attention(draw):
    masks = [(None, None), ("TopLeft", None), ("TopLeft", 2), ("BottomRight", None)]
    for choice in draw.settings(
        heads=((4, 4), (2, 2), (1, 1), (2, 1)),
        lengths=((5, 5), (3, 7), (1, 6)),
        mask=(*masks, ("BottomRight", 3)),
        bias=(None, "full", "keys", "heads"),
        scale=(None, 0.7, -0.2),
        dtype=_FLOATS,
    ):
        (k_heads, v_heads), (rows, columns), mask, kind, scale, dtype = choice.values()
        q = draw.tensor(2, rows, 4, 8, dtype=dtype)
        k = draw.tensor(2, columns, k_heads, 8, dtype=dtype)
        v = draw.tensor(2, columns, v_heads, 6, dtype=dtype)
        shapes = {"full": (2, 4, rows), "keys": (1, 1, 1), "heads": (1, 4, 1)}
        bias = kind and draw.tensor(*shapes[kind], columns, dtype=dtype, specials=[-np.inf])
        want = _attended(q, k, v, bias, scale, *mask)
        factor = scale and tirx.FloatImm("float64", scale)
        window = mask[1] and tirx.IntImm("int32", mask[1])
        yield Case("nn.attention", q, k, v, bias, factor, mask[0], window, want=want, units=16)
    q, k = draw.tensor(1, 5, 2, 4), draw.tensor(1, 3, 1, 4)
    bias = np.where(np.arange(5)[:, None] == 1, -np.inf, draw.tensor(1, 1, 5, 3)).astype("float32")
    want = _attended(q, k, k, bias, None, "TopLeft", None)
    loose = Symbolic(q, (1,)), *[Symbolic(k, (1,))] * 2, Symbolic(bias, (2, 3))
    yield Case("nn.attention", *loose, causal_mask="TopLeft", want=want, units=16)


@family
def packed_attention(draw):
    """One sequence has no queries and one no keys. The first and last tokens are in none."""
    rows, columns = (np.array(x, "int32") for x in ([1, 4, 4, 6, 8], [1, 6, 7, 7, 9]))
    for mask, window in [(None, None), ("TopLeft", None), ("BottomRight", 2)]:
        q, k, v = draw.tensor(1, 9, 2, 8), draw.tensor(1, 10, 1, 8), draw.tensor(1, 10, 1, 6)
        want = np.zeros((1, 9, 2, 6))
        for at in (0, 3):
            own, seen = (np.s_[:, x[at] : x[at + 1]] for x in (rows, columns))
            want[own] = _attended(q[own], k[seen], v[seen], None, None, mask, window)
        sequences = rows, np.array(3, "int32"), columns, np.array(5, "int32")
        attrs = {"causal_mask": mask, "window_size": window and tirx.IntImm("int32", window)}
        yield Case("nn.attention_var_len", q, k, v, *sequences, **attrs, want=want, units=16)


@family
def losses(draw):
    for choice in draw.settings(
        shape=((4,), (5, 4), (2, 4, 3), (2, 4, 1, 3)),
        reduction=("none", "sum", "mean"),
        ignored=(-100, 2, -1, 255),
        is_weighted=(True, False),
        dtype=("float32", "float16"),
    ):
        shape, reduction, ignored, is_weighted, dtype = choice.values()
        x = draw.tensor(*shape, dtype=dtype)
        targets = draw.integers(0, 2, *(shape[:1] + shape[2:] if shape[1:] else ()))
        targets.flat[1::3] = ignored
        weights = np.abs(draw.tensor(4, dtype=dtype)) if is_weighted else None
        leaf, given = in_torch(x).requires_grad_(), (x, targets, weights, reduction, ignored)
        options = {"ignore_index": ignored, "reduction": reduction}
        loss = F.nll_loss(
            leaf, in_torch(targets), in_torch(weights) if is_weighted else None, **options
        )
        yield Case("nn.nll_loss", *given, want=loss, units=16)
        gradient = draw.tensor(*loss.shape, dtype=dtype)
        want = torch.autograd.grad(loss, leaf, in_torch(gradient))
        yield Case("grad.nll_loss_backward", gradient, *given, want=want)
    for shape in [(4,), (3, 2, 4)]:
        x, labels = -np.abs(draw.tensor(*shape)), np.abs(draw.tensor(*shape))
        want = -np.sum(exact(x) * labels) / (shape[0] if shape[1:] else 1)
        yield Case("nn.cross_entropy_with_logits", x, labels, want=want)
