"""The emulator refuses the instructions that a target lacks, and ptxas agrees on which."""

import re

import numpy as np
import pytest
from support import handwritten

from relax_fuse.emulator import CompileError
from relax_fuse.emulator.ptx.availability import why_lacking

#: Those at which some instruction begins or ends, from the oldest that CUDA 13 assembles.
ARCHS = {75: "sm_75", 80: "sm_80", 89: "sm_89", 90: "sm_90a", 100: "sm_100a"}
INSTRUCTIONS = """
nanosleep.u32 64
fence.acq_rel.sys
ld.acquire.sys.global.u64 l, [l]
ld.global.L2::128B.u32 r, [l]
atom.add.noftz.f16 h, [l], h
add.rn.f16x2 r, r, r
tanh.approx.f32 f, f
ex2.approx.f16 h, h
ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [r]
mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {f,f,f,f}, {r,r}, {r}, {f,f,f,f}
mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {f,f,f,f}, {r,r,r,r}, {r,r}, {f,f,f,f}
mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {f,f,f,f}, {r,r}, {r}, {f,f,f,f}
mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {f,f,f,f}, {r,r}, {r}, {f,f,f,f}
mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2.f32 {f,f,f,f}, {r,r,r,r}, {r,r}, {f,f,f,f}
cp.async.cg.shared.global [r], [l], 16
cp.async.wait_all
mbarrier.init.shared::cta.b64 [r], 1
mbarrier.arrive.shared.b64 l, [r]
mbarrier.arrive.shared.b64 l, [r], 2
mbarrier.arrive.release.cta.shared.b64 l, [r]
mbarrier.arrive.relaxed.cta.shared.b64 l, [r]
mbarrier.arrive.expect_tx.shared.b64 _, [r], 16
mbarrier.test_wait.parity.shared.b64 p, [r], 0
mbarrier.try_wait.parity.shared.b64 p, [r], 0
createpolicy.fractional.L2::evict_last.b64 l
prefetch.global.L2::evict_last [l]
prefetch.tensormap [l]
ld.global.L2::256B.u32 r, [l]
ld.global.L2::cache_hint.u32 r, [l], l
ld.shared::cluster.u32 r, [r]
ld.global.v4.u64 {l,l1,l2,l3}, [l]
min.NaN.f32 f, f, f
max.f16 h, h, h
fma.rn.bf16x2 r, r, r, r
neg.bf16 h, h
add.rn.bf16x2 r, r, r
setp.lt.bf16 p, h, h
ex2.approx.ftz.bf16 h, h
atom.add.noftz.bf16 h, [l], h
red.global.add.v4.f32 [l], {f,f,f,f}
cvt.rn.f16x2.f32 r, f, f
cvt.rn.bf16.f32 h, f
cvt.f32.bf16 f, h
cvt.ftz.f32.bf16 f, h
cvt.rn.bf16.s32 h, r
cvt.rzi.s32.bf16 r, h
cvt.rna.tf32.f32 r, f
cvt.rn.tf32.f32 r, f
cvt.rn.satfinite.tf32.f32 r, f
cvt.rn.satfinite.e4m3x2.f32 h, f, f
cvt.rn.f16x2.e5m2x2 r, h
fence.proxy.async.global
fence.acq_rel.cluster
fence.mbarrier_init.release.cluster
barrier.cluster.arrive
mov.u32 r, %cluster_ctarank
mapa.shared::cluster.u32 r, r, 0
st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [r], l, [r]
elect.sync r|p, -1
griddepcontrol.wait
stmatrix.sync.aligned.m8n8.x1.shared.b16 [r], {r}
cp.async.bulk.commit_group
setmaxnreg.dec.sync.aligned.u32 40
wgmma.fence.sync.aligned
""".strip().splitlines()
REGISTERS = ".reg .b16 h; .reg .b32 r; .reg .b64 l, l1, l2, l3; .reg .f32 f; .reg .pred p;"


def kernel_of(instructions):
    body = "".join(f'asm volatile("{{ {REGISTERS} {each}; }}");\n' for each in instructions)
    return f'extern "C" __global__ void kernel() {{\n{body}}}'


@pytest.mark.parametrize("arch", ARCHS)
def test_ptxas_agrees(arch, compile_cuda):
    lacking = [each for each in INSTRUCTIONS if why_lacking(each, arch)]
    compile_cuda(kernel_of(each for each in INSTRUCTIONS if each not in lacking), ARCHS[arch])
    if lacking:
        with pytest.raises(RuntimeError) as refusal:
            compile_cuda(kernel_of(lacking), ARCHS[arch])
        lines = set(re.findall(r"line (\d+); error.*target", str(refusal.value)))
        assert len(lines) == len(lacking), refusal.value


def build(body, arch, **options):
    target = {"kind": "cuda", "arch": arch}
    return handwritten.build(body, [np.int32(0)], ((32,), "int32"), target=target, **options)


@pytest.mark.parametrize(
    ("instruction", "arch", "reason"),
    [
        ("fence.proxy.async.global", "sm_89", "needs sm_90"),
        ("wgmma.fence.sync.aligned", "sm_120", "only sm_90a has"),
    ],
)
def test_a_kernel_is_refused_though_no_thread_would_get_there(instruction, arch, reason):
    with pytest.raises(CompileError, match=f"{arch} lacks .* {instruction}, which {reason}"):
        build(f'out[t] = t; if (*in0) asm volatile("{instruction};");', arch)


def test_code_that_no_kernel_holds_may_be_for_another_target():
    # The prelude has Hopper's instructions in functions that are not called.
    body = 'out[t] = t; if (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;");'
    np.testing.assert_array_equal(build(body, "sm_75")(np.int32(0)), np.arange(32))
