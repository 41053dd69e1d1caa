"""Under `torch.compile`, memory and streams are PyTorch's. Elsewhere, memory stays bounded."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from support.graphs import module, uniform
from support.pytorch_helpers import STRICT, torch
from torch.multiprocessing.reductions import reduce_tensor
from tvm import relax
from tvm.relax import op

import relax_fuse
from relax_fuse import runner
from relax_fuse.frontend.backend import compile_graph

#: In cycles: long enough for the host to get well ahead.
STALL = 400_000_000


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, fullgraph=True, options=STRICT, **options)


def test_symbolic_storage_comes_in_few_sizes_and_wastes_little(device):
    program = runner.build(module(op.exp, (("n",), "float32")), device=device)
    sizes = []

    def note(function, name, before, result, *arguments):
        if before and name == "vm.builtin.alloc_storage":
            sizes.append(arguments[1][0])

    program.vm.set_instrument(note)
    lengths = np.arange(0, 4096, 7)
    for length in lengths:
        program(np.zeros(length, "float32"))
    assert np.all((4 * lengths <= sizes) & (sizes <= 5 * lengths))
    assert len(set(sizes)) < 40


@pytest.mark.gpu
def test_a_library_reuses_its_memory_as_sizes_change(tmp_path):
    path, blocks = tmp_path / "softmax.so", set()
    relax_fuse.build_library(module(op.nn.softmax, (("n", 4096), "float32")), path)
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())
    for rows in range(1800, 2048):
        blocks.add(vm["main"](tvm.runtime.empty((rows, 4096), "float32", tvm.cuda())).data_ptr())
    assert len(blocks) <= 2  # The VM holds the last result while it makes the next.


@pytest.mark.gpu
def test_a_run_gives_its_memory_back():
    """A pool would keep 20 GB of these. Other processes may share the card, hence the margin."""
    x, before = uniform(1024), torch.cuda.mem_get_info()[0]
    for rows in range(500_000, 500_005):
        mod = module(lambda x, n=rows: op.max(op.cumsum(op.broadcast_to(x, (n, 1024)), 1)), x)
        np.testing.assert_allclose(relax_fuse.run(mod, [x], device="cuda"), x.cumsum().max(), 1e-4)
    assert before - torch.cuda.mem_get_info()[0] < 10e9


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_torch")
class TestUnderTorchCompile:
    @pytest.fixture
    def model(self):
        """It has an intermediate, a sort's scratch, and a float that is dynamic if sizes are."""
        first, second = (torch.randn(256, 256, device="cuda").half() / 16 for _ in range(2))
        return lambda x, scale=0.5: (torch.relu(x @ first) @ second).sort().values * scale

    @staticmethod
    def rows(count=128):
        return torch.randn(count, 256, device="cuda").half()

    @staticmethod
    def assert_close(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=4e-3, atol=4e-3)

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_graphs_are_captured_again_and_replay_harms_nothing(self, model, dynamic):
        fast, double, x = compiled(model, dynamic=dynamic), compiled(lambda x: x * 2), self.rows()
        fast(x, 0.5), double(x)
        graphs, results = [torch.cuda.CUDAGraph() for _ in range(3)], []
        for graph in graphs:
            with torch.cuda.graph(graph):
                results.append(fast(x, 0.5))
        x.normal_()
        kept = [double(x) for _ in range(8)]
        for graph in graphs:
            graph.replay()
        for result in results:
            self.assert_close(result, model(x))
        assert all(torch.equal(result, x * 2) for result in kept)

    def test_streams_are_independent(self):
        fast = compiled(lambda x: x * 2)
        ones, fives, copy = (torch.full((1 << 20,), n, device="cuda") for n in (1.0, 5.0, 0.0))
        slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(quick):
            quick.wait_stream(torch.cuda.default_stream())
            fast(fives)
        copy.copy_(ones), ones.fill_(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(slow):
            result = fast(ones)
            torch.cuda._sleep(STALL)
            copy.copy_(result)
            del result
        with torch.cuda.stream(quick):
            fast(fives)
        torch.cuda.synchronize()
        assert torch.equal(copy, ones * 2)

    def test_kernels_run_on_the_current_stream(self):
        fast, x = compiled(lambda x: x * 2), torch.zeros(1 << 20, device="cuda")
        fast(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(STALL)
            assert fast(x.fill_(1)).sum().item() == 2 << 20

    def test_threads_on_streams_of_their_own(self, model):
        def serve(x):
            with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
                results = [fast(x) for _ in range(100)]
                expected = model(x)
                for result in results:
                    self.assert_close(result, expected)

        fast, inputs = compiled(model), [self.rows() for _ in range(4)]
        fast(inputs[0])
        torch.cuda.synchronize()
        with ThreadPoolExecutor(len(inputs)) as pool:
            list(pool.map(serve, inputs))

    def test_pytorch_counts_the_memory_and_gets_it_back(self):
        fast = compiled(lambda x: (x * 2).softmax(-1), dynamic=True)
        x = torch.randn(2048, 4096, device="cuda")
        before = torch.cuda.memory_allocated()
        result = fast(x)
        assert torch.cuda.memory_allocated() - before == result.nbytes
        del result
        reserved = torch.cuda.memory_reserved()
        for rows in range(1800, 2048):
            fast(x[:rows])
        assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (before, reserved)

    def test_a_result_can_go_to_another_process_as_an_eager_one_can(self):
        x = torch.randn(8, device="cuda")
        try:
            reduce_tensor(x * 2)
        except RuntimeError:
            pytest.skip("this machine cannot share GPU memory between processes")
        rebuild, _ = reduce_tensor(compiled(lambda x: x * 2)(x))
        assert rebuild.__name__ == "rebuild_cuda_tensor"

    def test_tensors_on_the_cpu_come_back_there(self):
        x = torch.randn(3, 5)
        y, flat = compiled(lambda x: (y := x * 2, y.view(-1)))(x)
        assert torch.equal(y, x * 2) and flat.data_ptr() == y.data_ptr()

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
    def test_kernels_run_on_the_gpu_of_their_inputs(self):
        x = torch.randn(8, device="cuda:1")
        assert torch.equal(compiled(lambda x: x * 2)(x), x * 2)
        assert torch.cuda.current_device() == 0
