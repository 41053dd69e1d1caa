import pytest

from relax_fuse.target.devices import resolve_device


@pytest.fixture
def fresh_torch():
    """PyTorch, seeded, with nothing compiled yet and no gradients."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Modules(list):
    """The Relax modules that `backend` has compiled. It takes tensors on `device`."""

    backend = device = None


@pytest.fixture
def backend_modules(monkeypatch, fresh_torch):
    from relax_fuse.frontend import backend

    modules, compile_kernels = Modules(), backend.compile_kernels
    modules.backend = backend.compile_graph
    modules.device = "cuda" if resolve_device("auto") == "cuda" else "cpu"

    def record(mod, *rest):
        modules.append(mod)
        return compile_kernels(mod, *rest)

    monkeypatch.setattr(backend, "compile_kernels", record)
    return modules
