"""What the tests of PyTorch models share. Importing it skips a test file if PyTorch is missing."""

import copy

import numpy as np
import pytest

from relax_fuse.frontend.pytorch import from_torch
from relax_fuse.runner import build

torch = pytest.importorskip("torch")

#: Options under which a test of the backend cannot pass by leaving its ops to PyTorch.
STRICT = {"unsupported": "error"}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def copies_made(function, *args):
    """How many tensors PyTorch copies during the call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return sum(event.name == "aten::copy_" for event in profile.events())


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        return tensor.float().numpy().astype(dtype_name(tensor.dtype))
    return tensor.contiguous().numpy()


def assert_same_results(function, args, device, dynamic_shapes=None, later=(), tolerance=1e-5):
    """`function` returns a dict. `later` holds more arguments for the same program."""
    model = Function(lambda *args: tuple(function(*args).values()))
    program = build(from_torch(model, args, dynamic_shapes and (dynamic_shapes,)), device=device)
    for given in [args, *later]:
        assert_close(program(*map(to_numpy, given)), function(*given), tolerance)


def assert_close(results, expected, tolerance):
    """`expected` holds PyTorch's results by name. Integers must be equal."""
    for actual, (name, exact) in zip(results, expected.items(), strict=True):
        exact = to_numpy(exact)
        assert (name, actual.dtype, actual.shape) == (name, exact.dtype, exact.shape)
        if "float" in exact.dtype.name:
            actual, exact = actual.astype("float64"), exact.astype("float64")
            np.testing.assert_allclose(actual, exact, tolerance, tolerance, err_msg=str(name))
        else:
            np.testing.assert_array_equal(actual, exact, err_msg=str(name))


def assert_as_accurate_as_pytorch(actual, model, *args):
    """Hold both to the model in float32."""
    with torch.no_grad():
        theirs = to_numpy(model(*args))
        wide = [arg.float() if arg.is_floating_point() else arg for arg in args]
        exact = to_numpy(copy.deepcopy(model).float()(*wide))
    assert_errs_like_pytorch(actual, exact, theirs, exact)


def assert_errs_like_pytorch(actual, exact_for_us, theirs, exact_for_them):
    """Each row of ours may err twice as much as their worst."""

    def worst_row(values, exact):
        error = np.linalg.norm(values.astype("float32") - exact, axis=-1)
        return np.max(error / np.linalg.norm(exact, axis=-1))

    assert (actual.shape, actual.dtype) == (theirs.shape, theirs.dtype)
    ours, pytorch = worst_row(actual, exact_for_us), worst_row(theirs, exact_for_them)
    assert ours <= 2 * pytorch < 0.1, f"we err by {ours:.3g}, PyTorch by {pytorch:.3g}"


def imported(function, *args):
    """The module of a function that may call ops which only a GPU has."""
    from torch.fx.experimental.proxy_tensor import make_fx

    from relax_fuse.frontend.aten import decompositions, import_graph

    traced = make_fx(
        lambda *args: function(*args), dict(decompositions().items()), tracing_mode="fake"
    )
    module = traced(*(x.to("meta") for x in args))
    module.graph.eliminate_dead_code()
    inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
    return import_graph(module, inputs, outputs)
