"""A step that updates its state is one CUDA graph, which is replayed only where that is right."""

import numpy as np
import pytest
import tvm
from support.cuda_graphs import with_graphs
from support.graphs import bind, uniform
from support.updates import put, updating
from tvm import relax
from tvm.relax import op

from relax_fuse import get_pipeline, with_updates
from relax_fuse.errors import UsageError
from relax_fuse.target.options import resolve_target

TARGET = resolve_target(None)


def compiled(mod, device):
    """Its `main`, how to make a tensor for that, and on the emulator what it captures."""
    vm, memory, graphs = with_graphs(mod, TARGET, device)
    return vm["main"], lambda array: tvm.runtime.tensor(array, memory), graphs


def step(cache, x, position, weights):
    early = bind(op.exp(x))
    cache = put(cache, position, op.matmul(x, weights))
    is_seen = op.less_equal(op.arange(0, 16, dtype="int32"), position)
    total = op.sum(op.where(op.expand_dims(is_seen, 1), cache, relax.const(0.0)), 0)
    return relax.Tuple([cache, op.add(total, x), early])


def stepping(rows=1):
    specs = ((16, 8), "float32"), ((rows, 8), "float32"), ((1,), "int32"), ((8, 8), "float32")
    mod = updating(step, *specs)
    mod["main"] = mod["main"].with_attr("num_input", 3)
    return mod


def test_all_of_a_steps_kernels_are_in_one_graph():
    main = get_pipeline(TARGET, cuda_graph=True)(stepping())["main"]
    callees = []
    relax.analysis.post_order_visit(main, lambda expr: callees.append(getattr(expr, "op", None)))
    names = [x.name_hint for x in callees if isinstance(x, tvm.ir.GlobalVar)]
    assert names == ["digest_addresses", "copy_inputs", "copy_results"]
    assert main.script().count("run_or_capture") == 1


def test_a_replay_follows_its_inputs_its_state_and_its_weights(device):
    main, tensor, graphs = compiled(stepping(), device)
    matrices = [uniform(8, 8, seed=seed) for seed in range(2)]
    weights, caches = [*map(tensor, matrices)], [tensor(np.zeros((16, 8), "float32")) for _ in "ab"]
    expected, results = np.zeros((2, 16, 8), "float32"), []
    for position in range(5):
        for which, model in ((0, 0), (1, 0), (1, 1)):
            x = uniform(1, 8, seed=len(results))
            expected[which, position] = x @ matrices[model]
            arguments = tensor(x), tensor(np.array([position], "int32")), weights[model]
            cache, *outputs = main(caches[which], *arguments)
            assert cache.same_as(caches[which])
            results.append((outputs, [expected[which, : position + 1].sum(0) + x, np.exp(x)]))
    for outputs, values in results:
        np.testing.assert_allclose([x.numpy() for x in outputs], values, atol=1e-5)
    np.testing.assert_allclose([cache.numpy() for cache in caches], expected, atol=1e-5)
    assert graphs is None or (len(graphs.captured), graphs.runs) == (3, 15)


def test_a_batch_that_may_be_captured_has_a_graph_for_each_size(device):
    def add_up(total, x):
        return relax.Tuple([new := bind(op.add(total, op.sum(op.exp(x), 0))), op.multiply(x, new)])

    mod = updating(add_up, ((8,), "float32"), (("batch", 8), "float32"))
    hints = {
        "tir_var_upper_bound": {"batch": 4},
        "relax.rewrite_cuda_graph.capture_symbolic_vars": ["batch"],
    }
    mod["main"] = mod["main"].with_attrs(hints)
    main, tensor, graphs = compiled(mod, device)
    total = tensor(expected := np.zeros(8, "float32"))
    for seed, batch in enumerate((2, 4, 2, 4, 2)):
        x = uniform(batch, 8, seed=seed)
        expected = expected + np.exp(x).sum(0)
        np.testing.assert_allclose(main(total, tensor(x))[1].numpy(), x * expected, rtol=1e-5)
    assert graphs is None or (len(graphs.captured), graphs.runs) == (2, 5)


@pytest.mark.parametrize("also_returns_its_input", [False, True])
def test_a_function_may_make_nothing_but_its_state(device, also_returns_its_input):
    def add(total, x):
        return relax.Tuple([op.add(total, x), x]) if also_returns_its_input else op.add(total, x)

    main, tensor, graphs = compiled(updating(add, *[((8,), "float32")] * 2), device)
    total, x = (tensor(np.zeros(8, "float32")) for _ in range(2))
    for step in (1, 2, 4):
        result = main(total, x.copyfrom(np.full(8, step, "float32")))
        returned = list(result) if also_returns_its_input else [result]
        assert all(new.same_as(old) for new, old in zip(returned, (total, x), strict=False))
    assert total.numpy().tolist() == [7] * 8
    assert graphs is None or (len(graphs.captured), graphs.runs) == (1, 3)


def test_the_switch_is_true_or_false():
    with pytest.raises(UsageError, match="cuda_graph must be True or False"):
        get_pipeline(TARGET, cuda_graph="yes")


def test_an_input_that_is_only_returned_is_no_state(device):
    mod = updating(lambda total, x: relax.Tuple([op.add(total, x), x]), *[((8,), "float32")] * 2)
    main, tensor, graphs = compiled(mod, device)
    total, *inputs = (tensor(np.full(8, number, "float32")) for number in range(4))
    assert all(main(total, x)[1].same_as(x) for x in inputs)
    assert total.numpy().tolist() == [6] * 8
    assert graphs is None or len(graphs.captured) == 1


def test_an_assertion_on_an_input_stays_outside():
    builder, ty = relax.BlockBuilder(), relax.TensorType([8], "float32")
    params = total, is_fine = relax.Var("total", ty), relax.Var("ok", relax.TensorType([], "bool"))
    with builder.function("main", list(params), pure=False):
        builder.emit(op.assert_op(is_fine, format="not fine"))
        builder.emit_func_output(op.exp(total))
    mod = builder.get()
    mod["main"] = with_updates(mod["main"], {0: 0})
    assert "not fine" in get_pipeline(TARGET, cuda_graph=True)(mod)["main"].script()


def test_a_model_may_have_hundreds_of_weights(device):
    def step(total, *weights):
        return op.add(total, op.add(weights[0], weights[-1]))

    mod = updating(step, *[((8,), "float32")] * 300)
    mod["main"] = mod["main"].with_attr("num_input", 1)
    main, tensor, graphs = compiled(mod, device)
    total, one, two = (tensor(np.full(8, number, "float32")) for number in range(3))
    for last in (one, two, one):
        main(total, *[one] * 298, last)
    assert total.numpy().tolist() == [7] * 8
    assert graphs is None or len(graphs.captured) == 2
