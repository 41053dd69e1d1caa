"""Every Relax op against an oracle that is not TVM, and the checker's reference against both."""

import functools

import numpy as np
import pytest
import tvm
from support.graphs import module, uniform
from support.layers import nn, op
from support.sweeps import FAMILIES, Draw, as_module, mismatches
from tvm import relax, tirx

import relax_fuse
from relax_fuse.bridge.walks import calls_in, op_name
from relax_fuse.checker.compare import compare
from relax_fuse.checker.reference import enclose
from relax_fuse.checker.reference.registry import RULES
from relax_fuse.errors import UsageError

#: Why an op is not swept. A name that ends in a dot stands for all that begin with it.
NOT_SWEPT = {
    "it calls a function, and computes nothing itself": (
        "call_builtin_with_ctx call_dps_packed call_inplace_packed call_pure_packed call_py_func "
        "call_tir call_tir_inplace call_tir_with_grad invoke_closure invoke_pure_closure "
        "make_closure"
    ),
    "it manages memory, devices or the VM": (
        "builtin. memory. vm. hint_on_device to_vdevice null_value assert_op print"
    ),
    "it gives a shape or a field of a tensor's header": "inspect. shape_of tensor_to_shape",
    "TVM lowers it only in a pass of its own, before any pipeline": "dist. wrap_param",
    "TVM's runtime calls NumPy for it": "nonzero unique",
    "it is ours, and test_collectives.py or test_moe.py holds it to NumPy": "ccl. moe.",
    "only the pipeline makes it, and test_direct_steps.py holds it to NumPy": "kv_cache.append",
    "it is refused, as a test below shows": (
        "vision.all_class_non_max_suppression vision.non_max_suppression"
    ),
}


@functools.cache
def cases_of(family):
    with np.errstate(all="ignore"):
        return list(FAMILIES[family](Draw(seed=0)))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_op_gives_what_its_oracle_does(device, family):
    cases = cases_of(family)
    results = relax_fuse.run(*as_module(cases), device=device)
    assert mismatches(cases, results) == []

    # For an op without a rule, the reference only runs TVM's lowering once more.
    ruled = [n for n, case in enumerate(cases) if case.name in RULES]
    expected = enclose(*as_module([cases[n] for n in ruled]))
    disputed = [
        f"{cases[n]}: {comparison}"
        for n, bounds in zip(ruled, expected, strict=True)
        for comparison in compare(results[n], bounds)
        if not comparison.ok or comparison.undecided > comparison.size / 2
    ]
    assert disputed == []


def test_every_op_is_swept_or_has_a_reason_not_to_be():
    registered = {str(name) for name in tvm.ir.Op.list_op_names()}
    names = {name.removeprefix("relax.") for name in registered if name.startswith("relax.")}
    names = {name for name in names if not name.startswith("user.")}  # Other tests define these.
    modules = (as_module(cases_of(family))[0] for family in FAMILIES)
    swept = {op_name(call) for mod in modules for call in calls_in(mod["main"])}
    listed = " ".join(NOT_SWEPT.values()).split()
    prefixes = tuple(name for name in listed if name.endswith("."))
    excused = {name for name in names if name.startswith(prefixes)} | set(listed) - set(prefixes)
    assert names - swept == excused


def attend(**attrs):
    return lambda x: nn.attention(x, x, x, **attrs)


def attend_by_lengths(x):
    return nn.attention_var_len(x, x, x, relax.const([[0, 2]], "int32"), relax.const(2, "int32"))


def suppress(x):
    counts, order = relax.const([1], "int32"), relax.const([[0]], "int32")
    return op.vision.non_max_suppression(op.reshape(x, (1, 1, 8)), counts, order)


def suppress_by_class(x):
    boxes, scores = op.reshape(x, (1, 2, 4)), op.reshape(x, (1, 4, 2))
    return op.vision.all_class_non_max_suppression(boxes, scores, *map(relax.const, (2, 0.5, 0.0)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (attend(window_size=tirx.IntImm("int32", 2)), "only with a causal_mask"),
        (attend(causal_mask="Diagonal"), "has no causal_mask 'Diagonal'"),
        (attend_by_lengths, "takes two vectors of offsets"),
        (suppress, "no GPU kernel for vision.non_max_suppression"),
        (suppress_by_class, "no GPU kernel for vision.all_class_non_max_suppression"),
        (lambda x: nn.pad(x, [1] * 8, "symmetric"), "has no mode 'symmetric'"),
        (lambda x: op.image.resize2d(x, 3, method="area"), "has no method 'area'"),
        (lambda x: op.image.grid_sample(x, x, layout="NHWC"), "NHWC is not supported"),
    ],
)
def test_what_cannot_be_computed_is_refused(build, message):
    with pytest.raises(UsageError, match=message):
        relax_fuse.explain(module(build, uniform(1, 2, 2, 2)))


def test_an_op_that_cannot_be_lifted_goes_to_tvm_only_where_tvm_is_right():
    def on_a_virtual_device(**attrs):
        place = relax.VDevice("cuda")
        x, gain = (relax.Var("x", relax.TensorType(s, "float32", place)) for s in ([2, 4], [4]))
        builder = relax.BlockBuilder()
        with builder.function("main", [x, gain]):
            builder.emit_func_output(builder.emit(nn.layer_norm(x, gain, gain, -1, **attrs)))
        mod = builder.get()
        mod.update_global_info("vdevice", [place])
        return mod

    assert relax_fuse.explain(on_a_virtual_device()).kernels
    with pytest.raises(UsageError, match=r"TVM may get nn\.layer_norm wrong.*virtual device"):
        relax_fuse.explain(on_a_virtual_device(center=False))


def test_what_follows_a_mistyped_call_gets_its_true_shape(device):
    def build(x, y):
        grid = relax.BlockBuilder.current().emit(op.meshgrid([x, y], "xy"))
        return op.sum(op.arange(5, 0, -1)), op.sum(grid[0], 0)

    x, y = np.arange(2), np.arange(3)
    total, columns = relax_fuse.run(module(build, x, y), [x, y], device=device)
    assert (total, columns.tolist()) == (15, [0, 3])
