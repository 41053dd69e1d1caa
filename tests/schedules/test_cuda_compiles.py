"""The CUDA that we generate passes NVIDIA's compiler, with the flags that TVM gives it.

Without a GPU `tvm.compile` stops at the source text, and the emulator uses the host's compiler.
"""

import re
from pathlib import Path

import pytest
from support import attention, parallel_graphs
from support.graphs import bind, module
from support.nvidia import NO_LOCAL_MEMORY, assert_holds_kernels, cuda_source
from tvm.relax import op

from relax_fuse import schedules
from relax_fuse.bench import workloads
from relax_fuse.emit.source import included

ROOT = Path(schedules.__file__).parent
HEADERS = [str(path.relative_to(ROOT)) for path in sorted(ROOT.rglob("*.cuh"))]
each_arch = pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])


def float_graphs(dtype):
    def functions(x):
        waves = op.sin(x) + op.cos(x) + op.tanh(x) + op.erf(x)
        return op.power(op.abs(x), waves) * op.rsqrt(op.exp(x)) + op.log(op.sigmoid(x))

    def gathered_product(x, ids, weight, bias):
        return op.nn.relu(op.matmul(op.take(x, ids, axis=0), weight) + bias)

    rows, vector = (("n", 264), dtype), ((264,), dtype)
    return [
        module(functions, rows),
        module(op.nn.softmax, ((5, "n"), dtype)),
        module(lambda x, gamma, beta: op.nn.layer_norm(x, gamma, beta, -1), rows, vector, vector),
        module(lambda x: (op.sum(x, 0), op.argmax(x, 1)), ((300, 40), dtype)),
        module(lambda x: op.permute_dims(op.negative(x)), ((100, 72), dtype)),
        module(gathered_product, rows, (("m",), "int64"), ((264, 264), dtype), vector),
    ]


def fp8_graphs(dtype):
    def quantise(x):
        return op.astype(x / op.max(op.abs(x), 1, keepdims=True), dtype)

    narrow = ((48, 128), dtype)
    return [
        module(quantise, ((48, 128), "float32")),
        module(lambda x, ids: op.take(x + x, ids, axis=0), narrow, ((7,), "int32")),
        module(lambda x: op.astype(x, "bfloat16"), narrow),
    ]


def integer_graphs(dtype):
    def arithmetic(x, y):
        mixed = bind(op.floor_divide(x, y) + op.floor_mod(x, y) * op.bitwise_xor(x, y))
        return op.where(x < y, mixed, op.maximum(x, y)), op.astype(mixed, "float16")

    x, ids = (("n", 33), dtype), (("n", 5), "int64")
    return [
        module(arithmetic, x, x),
        module(lambda x, ids: op.min(op.gather_elements(x, ids, axis=1), 1), x, ids),
        module(lambda x: op.astype(x, dtype), ((64,), "float32")),
    ]


def moving_graphs():
    x, ids = ((9, 16), "float16"), ((4,), "int64")
    return [
        module(lambda x: op.nn.pad(op.concat([x, op.flip(x, 1)]), [1, 2, 3, 0]), x),
        module(lambda x, ids: op.gather_nd(x, op.expand_dims(ids, 1)), x, ids),
        module(lambda x, ids: op.index_tensor(x, [ids, ids]), x, ids),
        module(lambda x, ids, new: op.index_put(x, [ids, ids], new), x, ids, ((4,), "float16")),
        module(lambda x, y: op.logical_and(x, op.logical_not(y)), *[((33,), "bool")] * 2),
    ]


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90a"])
def test_graphs_of_every_dtype_compile(arch, compile_cuda):
    mods = moving_graphs()
    for dtype in ("float16", "bfloat16", "float32"):
        mods += float_graphs(dtype)
    for dtype in ("float8_e4m3fn", "float8_e5m2"):
        mods += fp8_graphs(dtype)
    for dtype in ("int8", "uint8", "int32", "int64"):
        mods += integer_graphs(dtype)
    assert_holds_kernels(compile_cuda(cuda_source(mods, arch), arch), len(mods))


def one_graph_of_each_kind():
    def gated_pair(x, gate, up):
        return op.nn.silu(op.matmul(x, gate)) * op.matmul(x, up)

    def with_tails(x, weight, table, ids):
        y = bind(op.matmul(x, weight) + op.take(table, ids, axis=0))
        return op.nn.softmax(y), op.nn.softmax(op.reshape(y, (40, 4, -1)))

    def orderings(x, level, row):
        drawn = op.multinomial_from_uniform(op.astype(x, "float32"), level, row)
        return op.argsort(x), op.sort(x, 0), op.topk(x, 50), op.cumsum(x, 1), drawn

    names = ["embed_layer_norm", "rope", "take_bias_gelu", "swiglu_pair_m1", "int4_uint8_m1"]
    names += ["fp8_per_tensor", "masked_fp8_m16", "moe_fine_scatter", "swiglu_backward"]
    names += ["attn_documents", "attn_paged"]
    collectives = [
        parallel_graphs.gather_gemm(2, 70, "float16"),
        parallel_graphs.reduce_norm(2, 16, "bfloat16"),
        parallel_graphs.experts(2, "bfloat16"),
    ]
    x, ids = ((19, 16), "float32"), ((19, 16), "int64")
    return [
        *(workloads.get(name, "bfloat16", tiny=True).module for name in names),
        *(case.module() for case in collectives),
        *fp8_graphs("float8_e4m3fn"),
        module(gated_pair, *[((2048, 2048), "float16")] * 3),
        module(with_tails, *[((n, 512), "float16") for n in (40, 512, 9)], ((40,), "int32")),
        module(op.matmul, x, ((16, 40), "float32")),  # In TF32.
        module(lambda a, b: op.matmul(a, b, "int32"), ((70, 64), "int8"), ((64, 67), "int8")),
        module(op.matmul, ((3, 4096), "float16"), ((4096, 64), "float16")),
        attention.CASES["float32"].module,
        module(op.matmul, ids, ((16, 40), "int64")),
        module(lambda x: op.permute_dims(x * x + x), ((100, 72), "bfloat16")),
        module(op.nn.softmax, ((200, 50_257), "float16")),
        module(lambda x: op.sum(x), ((1 << 20,), "float16")),
        module(lambda *args: op.scatter_elements(*args, reduction="max"), x, ids, x),
        module(orderings, ((9, 50_000), "int8"), ((1, 1), "float32"), ((1, 1), "int32")),
    ]


@pytest.mark.parametrize(
    "arch",
    [
        "sm_80",
        pytest.param("sm_89", marks=pytest.mark.slow),
        "sm_90a",
        pytest.param("sm_120", marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_kernel_assembles(arch, compile_cuda):
    mods = one_graph_of_each_kind()
    source = cuda_source(mods, arch, tf32=True)
    assert_holds_kernels(compile_cuda(source, arch), len(mods))
    used = {header for header in HEADERS if included([header]).splitlines()[-1] in source}
    on_hopper = {"hopper", "awaited", "ring", "warps", "wgmma", "hopper_sink", "swapped"}
    assert {Path(header).stem for header in {*HEADERS} - used} == {
        "sm_90a": {"ampere"},
        "sm_120": on_hopper,
    }.get(arch, {*on_hopper, "cluster_team"})


def test_each_header_includes_what_it_uses(compile_cuda):
    """A namespace and guards of its own keep each from seeing the others."""
    apart = (
        f"namespace header{n} {{\n{included([header])}}}".replace("_CUH", f"_CUH{n}")
        for n, header in enumerate(HEADERS)
    )
    compile_cuda("\n".join(apart), "sm_90a", form="ptx")


def test_a_heavy_workload_of_each_family_does_not_spill(compile_cuda):
    names = ["embed_layer_norm", "cube", "swiglu_pair", "take_bias_gelu", "int4_uint32_m1"]
    names += ["fp8_per_block", "moe_fine_scatter", "masked_fp8_m256", "gemm_m32_down"]
    names += ["swiglu_backward"]
    names += ["attn_d128_causal_gqa", "attn_d256_causal", "attn_decode_b1", "attn_relative_table"]
    for arch, chosen in (("sm_90a", names), ("sm_80", ["cube_sm80"])):
        source = cuda_source([workloads.get(name, "bfloat16").module for name in chosen], arch)
        assert_holds_kernels(compile_cuda(source, arch, NO_LOCAL_MEMORY), len(chosen))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@each_arch
def test_benchmarked_kernels_do_not_spill(arch, dtype, compile_cuda):
    names = [name for name, case in workloads.CASES.items() if (case.arch or "sm_90a") == arch]
    source = cuda_source([workloads.get(name, dtype).module for name in names], arch)
    assert_holds_kernels(compile_cuda(source, arch, NO_LOCAL_MEMORY), len(names))


@pytest.mark.slow
@each_arch
@pytest.mark.parametrize("name", attention.CASES)
def test_no_spelling_of_attention_spills(name, arch, compile_cuda, request):
    if (name, arch) == ("float32_widest", "sm_80"):
        request.applymarker(pytest.mark.xfail(reason="nvcc 13.0 spills 196 bytes of it"))
    source = cuda_source([attention.CASES[name].module], arch, sm_count=1)
    assert_holds_kernels(compile_cuda(source, arch, NO_LOCAL_MEMORY), 1)


def test_a_causal_and_a_padding_mask_over_a_symbolic_length_do_not_spill(compile_cuda):
    def masked(scores, is_kept):
        i, j = attention.places(scores)
        return attention.hidden(scores, op.logical_and(j <= i, op.astype(is_kept, "bool")))

    specs = [*[((8, 12, "n", 128), "float16")] * 3, ((8, 1, 1, "n"), "int64")]
    source = cuda_source([module(attention.attention(masked), *specs)], "sm_90a")
    assert_holds_kernels(compile_cuda(source, "sm_90a", NO_LOCAL_MEMORY), 3)


@pytest.mark.parametrize(("name", "rows"), [("masked_m256", [256]), ("moe_mixtral", [2048, 2048])])
def test_a_band_of_tiles_spans_batches_only_if_they_share_weights(name, rows, monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    source = cuda_source([workloads.get(name, "bfloat16").module], "sm_90a")
    tilings = re.findall(r"gemm::DenseTiles<(\d+), \d+, (\d+)>", source)
    assert [int(tile) * int(band) for tile, band in tilings] == rows


@each_arch
def test_only_a_kernel_that_does_not_start_early_takes_its_inputs_for_constants(arch, compile_cuda):
    # ptxas may move a non-coherent load above the wait for the kernel that writes its data.
    mods = [*integer_graphs("int32"), *float_graphs("float16")[2:]]
    kernels = bytes(compile_cuda(cuda_source(mods, arch), arch, form="ptx")).split(b".entry")[1:]
    assert len(kernels) >= len(mods)
    for kernel in kernels:
        assert (b"griddepcontrol.wait" in kernel) == (arch == "sm_90a")
    assert any(b"ld.global.nc" in kernel for kernel in kernels) == (arch == "sm_80")


def test_a_spill_would_be_noticed(compile_cuda):
    source = """
    extern "C" __global__ void __launch_bounds__(1024) crowded(volatile float* data) {
      float held[128];
      #pragma unroll
      for (int i = 0; i < 128; ++i) held[i] = data[i];
      #pragma unroll
      for (int i = 0; i < 128; ++i) data[i] = held[127 - i];
    }
    """
    assert_holds_kernels(compile_cuda(source, "sm_90a"), 1)
    with pytest.raises(RuntimeError, match="spilled"):
        compile_cuda(source, "sm_90a", NO_LOCAL_MEMORY)
