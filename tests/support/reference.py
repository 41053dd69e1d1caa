"""Asks the checker's reference about one small graph."""

from relax_fuse.checker.compare import compare
from relax_fuse.checker.reference import enclose, evaluate

from .graphs import module


def f32(*shape):
    return shape, "float32"


def i32(*shape):
    return shape, "int32"


def value_of(build, *inputs):
    return evaluate(module(build, *inputs), list(inputs))


def accepts(build, inputs, outputs, **options):
    expected = enclose(module(build, *inputs), inputs, **options)
    return all(comparison.ok for comparison in compare(outputs, expected))


def each(*functions):
    return lambda *operands: tuple(function(*operands) for function in functions)
