"""The paged rows compute the Llama that PyTorch does."""

import pytest

torch = pytest.importorskip("torch")

from support.cuda_graphs import with_graphs  # noqa: E402
from support.host_card import HostCard  # noqa: E402
from support.paged_cache import without_spares  # noqa: E402

from relax_fuse.bench.decoders import Decoder, Served  # noqa: E402
from relax_fuse.bench.paged_llama import paged_llama  # noqa: E402
from relax_fuse.bench.serving import Step  # noqa: E402
from relax_fuse.target.options import resolve_target  # noqa: E402


@pytest.mark.slow
@pytest.mark.parametrize("is_int4", [False, True])
def test_each_step_agrees_with_the_reference(is_int4):
    sizes = Decoder(3, 2, 128, 192, 96, heads=2, kv_heads=1, length=21, is_int4=is_int4)
    target = resolve_target(None)
    mod, parameters = paged_llama(sizes, target)
    vm, *_ = with_graphs(without_spares(mod), target, "emulator")
    for function in ("prefill", "decode", "batch_decode"):
        assert 0 < Step(HostCard(), Served(sizes, function), vm, parameters).error() < 4e-3
