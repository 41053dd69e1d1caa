"""Graphs that update their parameters, and what their plans cost."""

import math

from tvm import relax

import relax_fuse
from relax_fuse import transform
from relax_fuse.ir.axes import estimate
from relax_fuse.kinds.kernel import Kernel

from .graphs import bind, module

op = relax.op


def updating(build, *specs, updates=None):
    """By default, the first result is stored in the first parameter."""
    mod = module(build, *specs)
    mod["main"] = relax_fuse.with_updates(mod["main"], updates or {0: 0})
    return mod


def put(cache, ids, rows, axis=0):
    """`cache[:, ids] = rows`, for one axis, as PyTorch's is imported."""
    order = [axis, *(at for at in range(bind(cache).ty.ndim) if at != axis)]
    front, moved = (op.permute_dims(x, order) for x in (cache, rows))
    written = op.scatter_nd(front, op.expand_dims(ids, -1), moved)
    return bind(op.permute_dims(written, [order.index(at) for at in range(len(order))]))


def kernels_of(mod, **options):
    plan = transform.plan_module(transform.Normalize()(mod), **options)["main"]
    return [step for step in plan.steps if isinstance(step, Kernel)]


def largest_store(mod):
    """The most elements that any one store writes."""
    stores = (store for kernel in kernels_of(mod) for store in kernel.stores)
    return max(math.prod(estimate(axis.extent) for axis in store.free) for store in stores)
