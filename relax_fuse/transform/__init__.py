"""The Relax passes. `relax_fuse.legalize_passes` gives them in order."""

from relax_fuse.guard.findings import GuardError

from .apply_rules import ApplyRules
from .fuse_kernels import FuseKernels, LowerRouting, plan_module
from .group_gathered_weights import GroupGatheredWeights
from .guard import Guard, GuardInstrument
from .kv_cache.serve import ServeKVCache
from .normalize import Normalize
from .schedule_remaining import ScheduleRemaining

__all__ = [
    "ApplyRules",
    "FuseKernels",
    "GroupGatheredWeights",
    "Guard",
    "GuardError",
    "GuardInstrument",
    "LowerRouting",
    "Normalize",
    "ScheduleRemaining",
    "ServeKVCache",
    "plan_module",
]
