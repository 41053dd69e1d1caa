"""Barriers, mbarriers, fences, branches and warp-wide instructions."""

from __future__ import annotations

from .memory import ORDERING, SPACE, shared_address
from .statement import Instruction, Models

MODELS = Models()

_MBARRIER = rf"(\.({ORDERING}|{SPACE}))*\.b64"

MODELS.ignore(rf"(fence|membar)(\.({ORDERING}|sc|gl|mbarrier_init))+")
MODELS.ignore(r"fence\.proxy\.async\.global")
MODELS.add_call(r"griddepcontrol\.wait", "await_prerequisites")
MODELS.add_call(r"griddepcontrol\.launch_dependents", "launch_dependents")
MODELS.add_call(r"fence\.proxy\.async(\.shared::(cta|cluster))?", "fence_async_proxy")
MODELS.add_call(r"bar(rier)?(\.cta)?\.sync(\.aligned)?", "barrier_sync", "0", "0")
MODELS.add_call(r"bar(rier)?(\.cta)?\.arrive(\.aligned)?", "barrier_arrive")
MODELS.add_call(r"bar\.warp\.sync", "warp_sync")
MODELS.add_call(r"barrier\.cluster\.arrive(\.release|\.relaxed)?(\.aligned)?", "cluster_arrive")
MODELS.add_call(r"barrier\.cluster\.wait(\.acquire)?(\.aligned)?", "cluster_wait")
MODELS.add_call(r"setmaxnreg\.inc\.sync\.aligned\.u32", "set_register_limit", "", "true")
MODELS.add_call(r"setmaxnreg\.dec\.sync\.aligned\.u32", "set_register_limit", "", "false")
MODELS.add_call("trap", "fault", '"trap"')


@MODELS.add(r"nanosleep\.u32")
def _nap(op: Instruction) -> str:
    return "::emu::nap();"


@MODELS.add(r"bra(\.uni)?")
def _branch(op: Instruction) -> str:
    (label,) = op.operands
    return f"goto {op.statement.label(label)};"


@MODELS.add(r"elect\.sync")
def _elect(op: Instruction) -> str:
    targets, mask = op.operands
    lane, elected = (x.strip() for x in targets.split("|"))
    return (
        f"const ::emu::u32 leader = ::emu::elect(::emu::u32({op.read(mask)}));"
        f"{op.write(lane, 'leader')} {op.write(elected, 'leader == ::emu::lane_id()')}"
    )


@MODELS.add(r"shfl\.sync\.(?P<mode>idx|up|down|bfly)\.b32")
def _shuffle(op: Instruction) -> str:
    target, value, lane, segment, mask = op.operands
    operands = f"::emu::u32({op.read(mask)}), {op.read(value)}, {op.read(lane)}"
    width = f"32 - ({op.read(segment)} >> 8 & 31)"
    return op.write(target, f"::emu::shuffle(::emu::Shuffle::{op['mode']}, {operands}, {width})")


def _barrier(op: Instruction, operand: str) -> str:
    space = "shared" if op["space"] in ("shared", "shared::cta") else "cluster"
    return f"::emu::Space::{space}, {shared_address(op, operand)}"


@MODELS.add(rf"mbarrier\.init{_MBARRIER}")
def _initialise(op: Instruction) -> str:
    barrier, count = op.operands
    return f"::emu::mbarrier_init({shared_address(op, barrier)}, {op.read(count)});"


@MODELS.add(rf"mbarrier\.inval{_MBARRIER}")
def _invalidate(op: Instruction) -> str:
    (barrier,) = op.operands
    return f"::emu::mbarrier_invalidate({shared_address(op, barrier)});"


@MODELS.add(rf"mbarrier\.expect_tx{_MBARRIER}")
def _expect(op: Instruction) -> str:
    barrier, size = op.operands
    return f"::emu::mbarrier_expect({_barrier(op, barrier)}, {op.read(size)});"


@MODELS.add(rf"mbarrier\.arrive(?P<expect>\.expect_tx)?{_MBARRIER}")
def _arrive(op: Instruction) -> str:
    state, operand, *rest = op.operands
    barrier, number = _barrier(op, operand), op.read(rest[0]) if rest else "1"
    if not op["expect"]:
        return op.write(state, f"::emu::mbarrier_arrive({barrier}, {number})")
    arrival = op.write(state, f"::emu::mbarrier_arrive({barrier}, 1)")
    return f"::emu::mbarrier_expect({barrier}, {number}); {arrival}"


@MODELS.add(rf"mbarrier\.(try|test)_wait(?P<parity>\.parity)?{_MBARRIER}")
def _test(op: Instruction) -> str:
    done, barrier, phase = op.operands[:3]
    parity = f"::emu::u32({op.read(phase)})" if op["parity"] else f"{op.read(phase)} & 1"
    return op.write(done, f"::emu::mbarrier_test({shared_address(op, barrier)}, {parity})")
