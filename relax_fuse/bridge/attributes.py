"""The attributes by which a compiled module describes its kernels. Saved modules hold them."""

from __future__ import annotations

KIND_ATTRIBUTE, SCHEDULES_ATTRIBUTE = "relax_fuse.kind", "relax_fuse.schedules"

OPS_ATTRIBUTE, SAVED_ATTRIBUTE = "relax_fuse.ops", "relax_fuse.bytes_saved"
#: On a generated PrimFunc: the positions of the inputs that it writes in place, if there are any.
OVERWRITES_ATTRIBUTE = "relax_fuse.overwrites"
#: On a generated PrimFunc: the position of each result that has an axis moved last, and that axis.
MOVED_AXES_ATTRIBUTE = "relax_fuse.moved_axes"
#: On a Relax function: for each refusal, its reason and then its ops.
DECLINED_ATTRIBUTE = "relax_fuse.declined"

#: On a generated PrimFunc that was guarded: what `guard_launches` returned.
UNDECIDED_ATTRIBUTE = "relax_fuse.undecided"
#: On a PrimFunc whose loops all run on one thread: why.
SERIAL_ATTRIBUTE = "relax_fuse.serial"
