"""Loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

from .arithmetic import bits_of, rounded, value_of
from .statement import Instruction, Models, Unmodelled, elements, split_operands

MODELS = Models()

# Threads run one at a time and there are no caches, so neither kind of modifier changes anything.
ORDERING = r"weak|volatile|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys"
_CACHING = r"nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\w+"
SPACE = r"(?P<space>global|shared(?:::cta|::cluster)?)"
_ACCESS = rf"(\.({ORDERING}|{_CACHING}|{SPACE}|v[248]))*\.(?P<type>[bsuf](8|16|32|64))"
_BULK_HINTS = r"(\.(tile|mbarrier::complete_tx::bytes|bulk_group|L2::cache_hint|cta_group::1))*"
_MULTICAST = r"(?P<multicast>\.multicast::cluster)?(\.L2::cache_hint)?"
_ATOMIC_UPDATES = {
    "add": "old + value",
    "min": "value < old ? value : old",
    "max": "value > old ? value : old",
    "and": "old & value",
    "or": "old | value",
    "xor": "old ^ value",
    "exch": "value",
    "inc": "old >= value ? 0 : old + 1",
    "cas": "old == value ? {} : old",
}

MODELS.ignore(r"prefetchu?(\.(global|local|const|param|L1|L2|L2::\w+|tensormap))+")
MODELS.ignore(r"cp\.async\.bulk\.prefetch\..*")
MODELS.add_call(r"cp\.async\.commit_group", "copy_async_commit")
MODELS.add_call(r"cp\.async\.wait_group", "copy_async_wait")
MODELS.add_call(r"cp\.async\.bulk\.commit_group", "bulk_commit")
MODELS.add_call(r"cp\.async\.bulk\.wait_group(\.read)?", "bulk_wait")


def space_of(op: Instruction) -> str:
    names = {"": "generic", "global": "global", "shared::cluster": "cluster"}
    return f"::emu::Space::{names.get(op['space'], 'shared')}"


def shared_address(op: Instruction, operand: str) -> str:
    """The address in the shared window, for an instruction whose state space is optional."""
    address = op.address(operand)
    return address if op["space"] else f"::emu::shared_address((void*){address})"


@MODELS.add(r"createpolicy\..*")
def _create_cache_policy(op: Instruction) -> str:
    return op.write(op.operands[0], "0")


@MODELS.add(rf"ldu?{_ACCESS}")
def _load(op: Instruction) -> str:
    targets, address = elements(op.operands[0]), op.address(op.operands[1])
    sign = "s" if op["type"][0] == "s" else "u"
    return " ".join(
        [
            f"::emu::{sign}{bits_of(op['type'])} data[{len(targets)}];",
            f"::emu::load({space_of(op)}, {address}, data, sizeof data);",
            *(op.write(target, f"data[{i}]") for i, target in enumerate(targets)),
        ]
    )


@MODELS.add(rf"st{_ACCESS}")
def _store(op: Instruction) -> str:
    word = f"::emu::u{bits_of(op['type'])}"
    values = ", ".join(f"{word}({op.read(x, op['type'])})" for x in elements(op.operands[1]))
    return (
        f"const {word} data[] = {{{values}}};"
        f"::emu::store({space_of(op)}, {op.address(op.operands[0])}, data, sizeof data);"
    )


@MODELS.add(
    rf"(?P<kind>atom|red)(\.({ORDERING}|{SPACE}|noftz|(?P<name>{'|'.join(_ATOMIC_UPDATES)})))+"
    r"\.(?P<type>([bsu]|f|bf)(16|32|64))"
)
def _atomic(op: Instruction) -> str:
    target, address, value, *rest = ["_"] * (op["kind"] == "red") + op.operands
    ptx_type = op["type"]
    if not op["name"]:
        raise Unmodelled
    place = f"{space_of(op)}, {op.address(address)}, &bits, sizeof bits"
    update = _ATOMIC_UPDATES[op["name"]].format(*map(op.read, rest))
    # A count that no thread gets back ends the same in any order, so it excuses no difference.
    note = "" if (op["kind"], op["name"]) == ("red", "inc") else "::emu::note_atomic();"
    return (
        f"{note}::emu::u{bits_of(ptx_type)} bits; ::emu::load({place});"
        f"const auto before = bits; const auto old = {value_of('bits', ptx_type)};"
        f"const auto value = {value_of(op.read(value, ptx_type), ptx_type)};"
        f"bits = {rounded(update, ptx_type)}; ::emu::store({place}); {op.write(target, 'before')}"
    )


@MODELS.add(r"red\.(?P<space>global)\.add\.v[24]\.f32")
def _add_vector(op: Instruction) -> str:
    values = elements(op.operands[1])
    place = f"{space_of(op)}, {op.address(op.operands[0])}, sums, sizeof sums"
    additions = "".join(
        f"sums[{i}] += {value_of(op.read(x, 'f32'), 'f32')};" for i, x in enumerate(values)
    )
    loaded = f"::emu::note_atomic(); float sums[{len(values)}]; ::emu::load({place});"
    return f"{loaded}{additions}::emu::store({place});"


@MODELS.add(rf"cvta(?P<from_generic>\.to)?\.{SPACE}\.u(32|64)")
def _convert_address(op: Instruction) -> str:
    target, source = op.operands
    if op["from_generic"] and op["space"] != "global":
        return op.write(target, f"::emu::shared_address((void*){op.read(source)})")
    return op.write(target, f"(::emu::u64)::emu::pointer_to({space_of(op)}, {op.read(source)})")


@MODELS.add(r"mapa(?P<space>\.shared::cluster)?\.u(32|64)")
def _map_address(op: Instruction) -> str:
    target, source, rank = op.operands
    mapped = f"::emu::map_to_rank({shared_address(op, f'[{source}]')}, {op.read(rank)})"
    if not op["space"]:
        mapped = f"(::emu::u64)::emu::pointer_to(::emu::Space::cluster, {mapped})"
    return op.write(target, mapped)


@MODELS.add(r"cp\.async\.c[ag]\.shared(::cta)?\.global(?P<policy>\.L2::cache_hint)?(\.L2::\d+B)?")
def _copy(op: Instruction) -> str:
    to, source, size, *rest = op.operands[: -1 if op["policy"] else None]
    source_size = op.read(rest[0] if rest else size)
    if rest and op.statement.is_predicate(rest[0]):
        source_size = f"{source_size} ? 0 : {op.read(size)}"
    addresses = f"{op.address(to)}, {op.address(source)}"
    return f"::emu::copy_async({addresses}, {op.read(size)}, {source_size});"


@MODELS.add(r"st\.async(\.weak)?\.shared::cluster\.mbarrier::complete_tx::bytes\.b64")
def _send(op: Instruction) -> str:
    to, word, barrier = op.operands
    return f"::emu::store_async({op.address(to)}, {op.read(word)}, {op.address(barrier)});"


@MODELS.add(r"cp\.async\.wait_all")
def _wait_for_all_copies(op: Instruction) -> str:
    return "::emu::copy_async_commit(); ::emu::copy_async_wait(0);"


@MODELS.add(rf"cp\.async\.mbarrier\.arrive(?P<noinc>\.noinc)?(\.{SPACE})?\.b64")
def _arrive_after_copies(op: Instruction) -> str:
    (barrier,) = op.operands
    return f"::emu::copy_async_arrive({shared_address(op, barrier)}, {int(not op['noinc'])});"


def _tile(op: Instruction, operand: str) -> tuple[str, str]:
    """A declaration, and the arguments that stand for `[map, {x, y}]`."""
    tensor_map, corner = split_operands(operand[1:-1])
    coordinates = [f"::emu::s32({op.read(x)})" for x in elements(corner)]
    if len(coordinates) != int(op["rank"]):
        raise Unmodelled
    declaration = f"const ::emu::s32 corner[] = {{{', '.join(coordinates)}}};"
    return declaration, f"{op.read(tensor_map)}, {op['rank']}, corner"


def _signal(op: Instruction, operands: list[str]) -> str:
    blocks = f"::emu::u16({op.read(operands[1])})" if op["multicast"] else "-1"
    return f"{op.address(operands[0])}, {blocks}"


@MODELS.add(
    rf"cp\.async\.bulk\.tensor\.(?P<rank>[1-5])d\.shared::(cluster|cta)\.global{_BULK_HINTS}"
    + _MULTICAST
)
def _tensor_load(op: Instruction) -> str:
    to, source, *rest = op.operands
    declaration, tile = _tile(op, source)
    return f"{declaration} ::emu::tensor_load({op.address(to)}, {tile}, {_signal(op, rest)});"


@MODELS.add(rf"cp\.async\.bulk\.tensor\.(?P<rank>[1-5])d\.global\.shared::cta{_BULK_HINTS}")
def _tensor_store(op: Instruction) -> str:
    declaration, tile = _tile(op, op.operands[0])
    return f"{declaration} ::emu::tensor_store({tile}, {op.address(op.operands[1])});"


@MODELS.add(rf"cp\.async\.bulk\.shared::(cluster|cta)\.global{_BULK_HINTS}{_MULTICAST}")
def _bulk_load(op: Instruction) -> str:
    to, source, size, *rest = op.operands
    addresses = f"{op.address(to)}, {op.address(source)}"
    return f"::emu::bulk_load({addresses}, {op.read(size)}, {_signal(op, rest)});"


@MODELS.add(rf"cp\.async\.bulk\.global\.shared::cta{_BULK_HINTS}")
def _bulk_store(op: Instruction) -> str:
    to, source, size = op.operands[:3]
    return f"::emu::bulk_store({op.address(to)}, {op.address(source)}, {op.read(size)});"
