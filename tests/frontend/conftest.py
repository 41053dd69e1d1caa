import pytest


@pytest.fixture
def fresh_torch():
    """PyTorch, seeded, with nothing compiled yet and no gradients."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
