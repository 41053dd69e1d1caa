"""The index algebra against brute force: whatever it simplifies or proves holds at every point."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from relax_fuse.ir import axes, index
from relax_fuse.ir.index import Symbol, Var, as_index
from relax_fuse.ir.node import substitute
from relax_fuse.ir.value import FALSE, TRUE, less

seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)

SYMBOLS = {name: Symbol(name, is_extent=True) for name in "nm"}
SIZES = [(0, 2), (1, 1), (2, 3), (3, 0), (4, 2), (5, 1)]
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
OPERATORS |= {"//": operator.floordiv, "%": operator.mod}

# An expression is a number, a name, or (operator, left, right).
extents = st.sampled_from(
    [1, 2, 3, 4, 6, 8, "n", "m", ("*", "n", 2), ("*", "n", "m"), ("+", "n", 1), ("//", "n", 2)]
)
divisors = st.one_of(st.sampled_from([2, 3, 4, 12, ("+", ("*", "n", 2), 2)]), extents)
expressions = st.recursive(
    st.one_of(st.sampled_from("ijij" + "nm"), st.integers(-9, 9)),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["+", "+", "-", "min", "max"]), inner, inner),
        st.tuples(st.sampled_from(["*", "//", "%"]), inner, divisors),
        st.tuples(st.just("+"), st.tuples(st.just("*"), inner, divisors), inner),
    ),
    max_leaves=5,
)
nests = st.tuples(extents, extents)


def build(tree, names):
    if not isinstance(tree, tuple):
        return names[tree] if isinstance(tree, str) else as_index(tree)
    left, right = (build(side, names) for side in tree[1:])
    combine = OPERATORS.get(tree[0])
    return combine(left, right) if combine else index.extremum(tree[0], left, right)


def meaning(tree, point):
    """None where it divides by zero, which no index that is used does."""
    if not isinstance(tree, tuple):
        return point.get(tree, tree)
    left, right = (meaning(side, point) for side in tree[1:])
    if left is None or right is None or (tree[0] in ("//", "%") and right == 0):
        return None
    return {**OPERATORS, "min": min, "max": max}[tree[0]](left, right)


def value(node, point):
    """What a kernel would compute for `node`."""
    if node in point:
        return point[node]
    if isinstance(node, index.Sum):
        terms = ([c, *(value(atom, point) for atom in m)] for m, c in node.terms.items())
        return sum(itertools.starmap(_product, terms))
    left, right = (value(side, point) for side in node.children)
    if isinstance(node, index.Extremum):
        return {"min": min, "max": max}[node.kind](left, right)
    return left // right if isinstance(node, index.Quotient) else left % right


def _product(first, *rest):
    return first * _product(*rest) if rest else first


def scope(nest):
    return {**SYMBOLS, **{v: Var(v, build(e, SYMBOLS)) for v, e in zip("ij", nest, strict=True)}}


def points(nest, names):
    """Each point of the nest at several sizes, both by name and by variable."""
    for n, m in SIZES:
        for i, j in itertools.product(*(range(meaning(e, {"n": n, "m": m})) for e in nest)):
            point = {"i": i, "j": j, "n": n, "m": m}
            yield point | {names[name]: number for name, number in point.items()}


@seeded
@given(nests, expressions)
def test_simplifying_keeps_the_value_and_bounds_hold_it(nest, tree):
    node = build(tree, names := scope(nest))
    for point in points(nest, names):
        if (expected := meaning(tree, point)) is not None:
            assert value(node, point) == expected
            assert node.lo <= expected <= node.hi
            assert expected % node.factor == 0 if node.factor else expected == 0


@seeded
@given(nests, expressions, st.one_of(extents, expressions))
def test_what_is_proved_of_an_order_is_true(nest, left, right):
    names = scope(nest)
    a, b = build(left, names), build(right, names)
    is_at_most, is_less = index.at_most(a, b), less(a, b)
    for point in points(nest, names):
        x, y = meaning(left, point), meaning(right, point)
        if x is not None and y is not None:
            assert x <= y or not is_at_most
            said = is_less is TRUE if is_less in (TRUE, FALSE) else value(is_less.index, point) < 0
            assert said == (x < y)


@seeded
@given(nests, expressions)
def test_an_expression_of_loop_variables_is_at_most_what_is_proved_of_sizes(nest, tree):
    """`at_most` between two unrelated expressions is seldom provable; against these it often is."""
    node = build(tree, names := scope(nest))
    n, m = SYMBOLS.values()
    limits = [size + shift for size in (as_index(0), n, m, n * m, n * 2) for shift in (-1, 0, 1)]
    above = [limit for limit in limits if index.at_most(node, limit)]
    below = [limit for limit in limits if index.at_most(limit, node)]
    for point in points(nest, names):
        if (number := meaning(tree, point)) is not None:
            assert all(number <= value(limit, point) for limit in above)
            assert all(number >= value(limit, point) for limit in below)


@seeded
@given(nests, expressions, divisors, divisors)
def test_substituting_digits_keeps_the_value(nest, tree, high, low):
    """Reshapes put quotients and remainders in for variables, and those are joined again."""
    names = scope(nest)
    digits = {"i": ("%", ("//", tree, low), high), "j": ("%", tree, low)}
    inner = scope((high, low))
    joined = ("+", ("*", "i", low), "j")
    node = substitute(build(joined, inner), {inner[v]: build(digits[v], names) for v in "ij"})
    for point in points(nest, names):
        i, j = (meaning(digits[v], point) for v in "ij")
        if i is not None and j is not None:
            assert value(node, point) == meaning(joined, {**point, "i": i, "j": j})


@seeded
@given(st.lists(extents, min_size=1, max_size=3))
def test_unravelling_gives_the_digits_and_ravelling_undoes_it(shape):
    sizes = [build(extent, SYMBOLS) for extent in shape]
    offset = Var("offset", index.product(sizes))
    digits = index.unravel(offset, sizes)
    again = index.ravel(digits, sizes)
    for n, m in SIZES:
        ranges = (range(meaning(extent, {"n": n, "m": m})) for extent in shape)
        for number, expected in enumerate(itertools.product(*ranges)):
            point = {offset: number, SYMBOLS["n"]: n, SYMBOLS["m"]: m}
            assert tuple(value(digit, point) for digit in digits) == expected
            assert value(again, point) == number
    if all(isinstance(extent, int | str) for extent in shape) and offset.hi > 0:
        assert again is offset


@seeded
@given(nests, expressions)
def test_a_stride_is_the_distance_of_every_step(nest, tree):
    node = build(tree, names := scope(nest))
    step = axes.stride(node, names["j"])
    for point in points(nest, names) if step is not None else ():
        here, start = meaning(tree, point), meaning(tree, {**point, "j": 0})
        if here is not None:
            assert here - start == value(step, point) * point["j"]


@seeded
@given(nests, expressions, divisors)
def test_refined_axes_visit_the_same_points_in_the_same_order(nest, tree, divisor):
    names = scope(nest)
    coarse = [names["i"], names["j"]]
    roots = [build(each, names) for each in (tree, ("%", "j", divisor), ("//", "i", divisor))]
    finer, mapping = axes.refine(coarse, roots)
    for n, m in SIZES:
        sizes = {SYMBOLS["n"]: n, SYMBOLS["m"]: m}
        walks = [
            list(itertools.product(*(range(value(axis.extent, sizes)) for axis in each)))
            for each in (finer, coarse)
        ]
        visited = ({**sizes, **dict(zip(finer, at, strict=True))} for at in walks[0])
        assert [tuple(value(mapping[axis], at) for axis in coarse) for at in visited] == walks[1]


@seeded
@given(nests, divisors, divisors, st.one_of(st.just(0), expressions))
def test_a_bijection_meets_each_offset_once(nest, divisor, scale, extra):
    names = scope(nest)
    linear = ("+", ("*", "i", nest[1]), "j")
    transposed = ("+", ("*", ("%", linear, divisor), scale), ("//", linear, divisor))
    loops = [names["i"], names["j"]]
    for tree in (("+", linear, extra), ("+", transposed, extra)):
        if axes.is_bijection(build(tree, names), loops, axes.size(loops)):
            offsets = {}
            for point in points(nest, names):
                offsets.setdefault((point["n"], point["m"]), []).append(meaning(tree, point))
            for each in offsets.values():
                assert None in each or sorted(each) == list(range(len(each)))


def test_a_length_padded_to_whole_chunks_has_one_form():
    n = SYMBOLS["n"]
    padded = n + (as_index(8) - n % 8) % 8
    assert padded is n + (n * -1) % 8 and padded % 8 is index.ZERO
    assert padded // (padded // 8) is as_index(8)
    assert (n // (n // 8)).constant is None
