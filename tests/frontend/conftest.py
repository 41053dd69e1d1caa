import functools

import pytest

from relax_fuse.target.devices import resolve_device
from relax_fuse.transform.cached import Recipe


@pytest.fixture
def fresh_torch():
    """PyTorch, seeded, with nothing compiled yet and no gradients."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Modules(list):
    """The Relax modules that `backend` has compiled. It takes tensors on `device`.

    Only `lenient` may leave an op to PyTorch.
    """

    backend = lenient = device = None


@pytest.fixture
def backend_modules(monkeypatch, fresh_torch):
    from relax_fuse.frontend.backend import compile_graph, compiled

    modules, compile_kernels = Modules(), compiled.compile_kernels
    modules.backend = functools.partial(compile_graph, options={"unsupported": "error"})
    modules.lenient = compile_graph
    modules.device = "cuda" if resolve_device("auto") == "cuda" else "cpu"

    def record(recipe, *rest):
        modules.append(mod := recipe.make())
        return compile_kernels(Recipe(lambda: mod), *rest)

    monkeypatch.setattr(compiled, "compile_kernels", record)
    return modules
