"""Runs a handwritten CUDA function as the one kernel of a Relax module."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401  Gives NumPy the names "bfloat16" and "float8_e4m3fn".
import pytest
import tvm
from tvm import relax, tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.relax.backend.cuda import pipeline as stock

from relax_fuse import runner
from relax_fuse.target.options import resolve_target

HOPPER = "nvidia/nvidia-h100"
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
PRELUDE = r"""
#ifndef HANDWRITTEN
#define HANDWRITTEN
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
__device__ inline u32 shared(const void* p) { return (u32)__cvta_generic_to_shared(p); }
__device__ inline void fence_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ inline void init(u64* barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared(barrier)), "r"(count));
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async();
}
__device__ inline void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared(barrier)) : "memory");
}
__device__ inline void expect(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared(barrier)), "r"(bytes) : "memory");
}
__device__ inline void wait(u64* barrier, u32 parity) {
  for (u32 done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.b32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(shared(barrier)), "r"(parity) : "memory");
}
__device__ inline void load_tile(void* to, u64 map, int x, int y, u64* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               :: "r"(shared(to)), "l"(map), "r"(x), "r"(y), "r"(shared(barrier)) : "memory");
}
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
#endif
"""
C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{"float32": "float", "float64": "double", "float16": "half", "bfloat16": "nv_bfloat16"},
}


@dataclass(frozen=True)
class TensorMap:
    """A map of the kernel's argument at `position`. `box` is outermost first, like a shape."""

    position: int
    box: tuple[int, ...]
    swizzle: int = 0


def need_hopper(device):
    if device == "cuda" and tvm.cuda(0).compute_version != "9.0":
        pytest.skip("needs a Hopper GPU")


def run(body, inputs, output, *, device="emulator", target=None, **launch):
    """Run `body`, which sees `in0`, `in1`, ..., `out`, `map0`, ..., and `t` for threadIdx.x."""
    return build(body, inputs, output, device=device, target=target, **launch)(*inputs)


def build(body, inputs, output, *, device="emulator", target=None, **launch):
    if target is None and (device == "emulator" or tvm.cuda(0).compute_version == "9.0"):
        target = HOPPER
    target = resolve_target(target)
    mod = module(body, inputs, output, **launch)
    return runner.build(mod, pipeline=lowering(target), device=device, target=target)


def lowering(target):
    passes = [*stock.dataflow_lower_passes(target), *stock.finalize_passes(target)]
    return tvm.transform.Sequential(passes)


def module(body, inputs, output, **launch):
    specs = [(array.shape, array.dtype.name) for array in inputs]
    params = [relax.Var(f"in{i}", relax.TensorType(*spec)) for i, spec in enumerate(specs)]
    builder = relax.BlockBuilder()
    kernel = builder.add_func(prim_func(body, [*specs, output], **launch), "handwritten")
    with builder.function("main", params):
        builder.emit_func_output(relax.call_tir(kernel, params, relax.TensorType(*output)))
    return builder.get()


def prim_func(
    body, specs, name="body", *, helpers="", grid=1, block=32, cluster=1, dynamic=0, maps=()
):
    names = [*(f"in{i}" for i in range(len(specs) - 1)), "out"]
    buffers = [tirx.decl_buffer(*spec, name) for spec, name in zip(specs, names, strict=True)]
    signature = [f"{C_TYPES[spec[1]]}* {name}" for spec, name in zip(specs, names, strict=True)]
    arguments = [buffer.data for buffer in buffers]
    on_host = []
    for number, tensor_map in enumerate(maps):
        storage = tirx.tvm_stack_alloca("tensormap", 1)
        handle = tirx.Var(f"map{number}", storage.ty)
        position = tensor_map.position
        on_host += [
            tirx.Bind(handle, storage),
            _encode(handle, tensor_map, buffers[position], *specs[position]),
        ]
        signature.append(f"u64 map{number}")
        arguments.append(tirx.address_of(handle))

    function = f"__device__ void {name}({', '.join(signature)})"
    source = f"{PRELUDE}{helpers}\n{function} {{\nconst int t = threadIdx.x;\n{body}\n}}\n"
    launch = tirx.Evaluate(cuda_func_call(name, *arguments, source_code=source))
    launch = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", 1, launch)
    if dynamic:
        launch = tirx.AttrStmt(0, "tirx.dyn_smem_bytes", dynamic, launch)
    extents = {"threadIdx.x": block, **({"clusterCtaIdx.x": cluster} if cluster > 1 else {})}
    extents |= grid if isinstance(grid, dict) else {"blockIdx.x": grid}
    for tag, extent in extents.items():
        axis = tirx.IterVar((0, extent), tirx.Var("i", "int32"), tirx.IterVar.ThreadIndex, tag)
        launch = tirx.AttrStmt(axis, "thread_extent", extent, launch)
    function = tirx.PrimFunc(buffers, tirx.SeqStmt([*on_host, launch]) if on_host else launch)
    return function.with_attr({"s_tir": True, "tirx.is_scheduled": True})


def _encode(handle, tensor_map, buffer, shape, dtype):
    strides, stride = [], tvm.DataType(dtype).bits // 8
    for extent in shape[:0:-1]:
        stride *= extent
        strides.append(stride)
    geometry = [*shape[::-1], *strides, *tensor_map.box[::-1], *[1] * len(shape)]
    options = [0, SWIZZLES[tensor_map.swizzle], 0, 0]
    name = "runtime.cuTensorMapEncodeTiled"
    return tirx.Evaluate(
        tirx.call_packed(name, handle, dtype, len(shape), buffer.data, *geometry, *options)
    )
