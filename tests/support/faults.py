"""Passes that plant one fault in a graph, and a transformer to plant them in."""

import itertools
import string

import tvm
from tvm import relax

from .graphs import bind, module

op = relax.op
TOKENS, WIDTH, HEADS, HIDDEN = 16, 64, 2, 128


def planted(name, change, occurrence=0, function=None):
    """Gives `change` one call of the op `name`, or the value of one variable so named."""

    @relax.expr_functor.mutator
    class Plant(relax.PyExprMutator):
        def visit_var_binding_(self, binding):
            called = getattr(getattr(binding.value, "op", None), "name", "")
            is_named = name in (
                binding.var.name.rstrip(string.digits),
                called.removeprefix("relax."),
            )
            if not is_named or next(self.count) != occurrence:
                return super().visit_var_binding_(binding)
            wrong = change(self.builder_.normalize(self.visit_expr(binding.value)))
            emit = self.builder_.emit if is_inner(binding.var) else self.builder_.emit_output
            return self.set_var_remap(binding.var, emit(wrong))

    def is_inner(var):
        return isinstance(var, relax.DataflowVar)

    def transform(mod, _):
        mod, plant, main = mod.clone(), Plant(mod), function or "main"
        plant.count = itertools.count()
        mod[main] = plant.visit_expr(mod[main])
        assert next(plant.count) > occurrence, f"{main} has too few of {name}"
        return mod

    return tvm.transform.module_pass(transform, opt_level=0, name="Planted")


def scaled(factor):
    return lambda x: x * relax.const(factor, x.ty.dtype)


#: By name, what to change in a layer of `transformer`, and how.
FAULTS = {
    **{f"scale_{k}": ("nn.gelu", scaled(k)) for k in (1.02, 1.1, 1.3)},
    "drop_bias": ("biased", lambda x: x.args[0]),
    "gelu_to_relu": ("nn.gelu", lambda x: op.nn.relu(x.args[0])),
    "mask_shift": ("tril", lambda x: op.tril(x.args[0], 1)),
}


def transformer(layers, dtype):
    """Pre-norm and causal, with its weights as inputs."""

    def split(x):
        return bind(op.permute_dims(op.reshape(x, (TOKENS, HEADS, WIDTH // HEADS)), [1, 0, 2]))

    def layer(x, g1, b1, wq, wk, wv, wo, bo, g2, b2, up, bu, down, bd):
        normed = bind(op.nn.layer_norm(x, g1, b1, -1))
        q, k, v = (split(op.matmul(normed, w)) for w in (wq, wk, wv))
        scale = relax.const((WIDTH // HEADS) ** -0.5, dtype)
        scores = op.matmul(q, op.permute_dims(k, [0, 2, 1])) * scale
        mask = op.tril(op.ones((TOKENS, TOKENS), "bool"))
        mixed = op.matmul(op.nn.softmax(op.where(mask, scores, relax.const(-1e4, dtype))), v)
        mixed = op.reshape(op.permute_dims(mixed, [1, 0, 2]), (TOKENS, WIDTH))
        x = bind(x + (op.matmul(mixed, wo) + bo))
        inner = op.matmul(op.nn.layer_norm(x, g2, b2, -1), up) + bu
        inner = op.nn.gelu(relax.BlockBuilder.current().emit(inner, "biased"))
        return bind(x + (op.matmul(inner, down) + bd))

    def build(x, *weights):
        for at in range(0, len(weights), len(shapes)):
            x = layer(x, *weights[at : at + len(shapes)])
        return x

    row, square = (WIDTH,), (WIDTH, WIDTH)
    shapes = [row, row, *[square] * 4, row, row, row]
    shapes += [(WIDTH, HIDDEN), (HIDDEN,), (HIDDEN, WIDTH), row]
    return module(build, *((shape, dtype) for shape in [(TOKENS, WIDTH), *shapes * layers]))
