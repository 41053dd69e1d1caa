"""Launches, as statements of a PrimFunc."""

import re

from support.graphs import module
from tvm import relax

import relax_fuse
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.spelling import Parameters
from relax_fuse.ir.index import ONE
from relax_fuse.lower.launches import launch_statement


def test_launches_that_differ_only_in_their_description_get_two_names():
    """Two ranges of a symbolic row length can give one body. TVM wants a name to mean one text."""
    launches = [Launch(schedule, Parameters([]), [], ONE, 32) for schedule in ("held", "streamed")]
    assert len(set(re.findall(r"rf::kernel_\w+", str(launch_statement(launches, {}))))) == 2


def test_a_launch_that_does_not_apply_divides_by_no_zero(device):
    """The launch for multiples of 8 shares the GPU among `n // 8` vectors."""
    mod = module(lambda x: relax.op.cumsum(x, 0, exclusive=True), (("n", 9, "n"), "float16"))
    assert relax_fuse.check(mod, sizes={"n": 3}, device=device, aim=0, quiet=True).ok
