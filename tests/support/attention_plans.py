"""What a module with attention must be planned as, whichever way it came in."""

import tvm
import tvm_ffi

from relax_fuse import explain, transform
from relax_fuse.ir.axes import estimate


def assert_streams(mod, square, *, skips=True, layers=1, launches=None):
    """Each layer is one kernel, and no buffer or constant has as many elements as `square`."""
    report = explain(mod)
    kernels = [kernel for kernel in report.kernels if kernel.kind == "attention"]
    assert len(kernels) == layers, report
    for kernel in kernels:
        assert any("masked tiles skipped" in text for text in kernel.schedules) == skips, report
    assert launches in (None, len(report.kernels)), report
    sizes = [estimate(x.size) for x in transform.plan_module(mod)["main"].buffers]
    note = (tvm.ir.GenericConst, lambda constant: sizes.append(constant.value.numel()))
    tvm_ffi.structural_walk(mod["main"], note)
    assert square is None or max(sizes) < square, report
    return report
