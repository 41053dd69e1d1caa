"""Which ops are defined here, and which of those TVM may still lower if they cannot be lifted."""

from __future__ import annotations

from collections.abc import Callable

from tvm import relax, tirx

from relax_fuse.ir import dtypes

from .attention import ATTENTIONS
from .basic import DEFINITIONS
from .convolutions import CONVOLUTIONS
from .definition import Definition
from .losses import LOSSES
from .moe import GROUPED_PRODUCTS
from .norms import NORMS
from .orderings import ORDERINGS
from .pools import POOLS
from .quantisation import QUANTISATIONS
from .ranges import RANGES
from .resizing import RESIZINGS
from .scatters import SCATTERS

Test = Callable[[relax.Call], bool]

_DEFINITIONS = {
    **ATTENTIONS,
    **CONVOLUTIONS,
    **DEFINITIONS,
    **GROUPED_PRODUCTS,
    **LOSSES,
    **NORMS,
    **ORDERINGS,
    **POOLS,
    **QUANTISATIONS,
    **RANGES,
    **RESIZINGS,
    **SCATTERS,
}
_TYPES = {
    "floats": dtypes.FLOATS,
    "numbers": (*dtypes.FLOATS, *dtypes.INTEGERS),
    "integers": dtypes.INTEGERS,
    "integers or booleans": (*dtypes.INTEGERS, "bool"),
}
# TVM's type inference lets other types into these, for which they have no meaning.
_TAKES = {
    **dict.fromkeys(("atan2", "log_add_exp", "std", "nn.cross_entropy_with_logits"), "floats"),
    **dict.fromkeys(("image.affine_grid", *ATTENTIONS, *LOSSES, *NORMS), "floats"),
    **dict.fromkeys(("mean", "variance", "negative", "sign", "power"), "numbers"),
    **dict.fromkeys(("left_shift", "right_shift"), "integers"),
    **{f"bitwise_{kind}": "integers or booleans" for kind in ("and", "or", "xor", "not")},
}


def _name(call: relax.Call) -> str:
    return str(call.op.name).removeprefix("relax.")


def _gives(*kinds: str) -> Test:
    return lambda call: str(call.ty.dtype) in kinds


def _has_bound_beyond_integers(call: relax.Call) -> bool:
    dtype, bounds = str(call.ty.dtype), call.args[1:]
    are_known = all(isinstance(bound, tirx.IntImm | tirx.FloatImm) for bound in bounds)
    if dtype not in dtypes.INTEGERS or not are_known:
        return False
    low, high = dtypes.finite_range(dtype)
    return any(bound.value < low or bound.value > high for bound in bounds)


def _is_transposed_or_rarely_laid_out(call: relax.Call) -> bool:
    data, kernel = str(call.attrs.data_layout), str(call.attrs.kernel_layout)
    is_rare = call.attrs.out_layout != data or not (data + kernel).isupper()
    return is_rare or _name(call).endswith("transpose")


#: These are left to TVM unless the test holds.
_ONLY_WHERE: dict[str, Test] = {
    "power": _gives(*dtypes.INTEGERS),
    **dict.fromkeys(("floor_divide", "floor_mod"), _gives(*dtypes.FLOATS)),
    # TVM spells these with a -1, which an unsigned type cannot hold.
    **dict.fromkeys(("sign", "negative"), _gives("uint8", "uint16", "uint32", "uint64")),
    **{
        f"logical_{kind}": _gives(*dtypes.FLOATS, *dtypes.INTEGERS)
        for kind in ("and", "or", "xor", "not")
    },
    "clip": _has_bound_beyond_integers,
    "nn.pad": lambda call: call.attrs.pad_mode not in ("constant", "replicate", "circular"),
    **dict.fromkeys(CONVOLUTIONS, _is_transposed_or_rarely_laid_out),
}


def _is_plain_norm(call: relax.Call) -> bool:
    axes = [int(axis) % call.ty.ndim for axis in call.attrs.axes]
    return axes == sorted(axes) and all(getattr(call.attrs, n, True) for n in ("center", "scale"))


def _is_plain_range(call: relax.Call) -> bool:
    start, _, step = call.args
    if isinstance(step, tirx.IntImm) and str(start.ty) in dtypes.INTEGERS:
        return step.value > 0
    return isinstance(step, tirx.FloatImm | tirx.IntImm) and _gives(*dtypes.FLOATS)(call)


#: Where the test holds, TVM's TIR means the same as our definition.
_AGREES_WHERE: dict[str, Test] = {
    **dict.fromkeys(
        (
            *("reshape", "flatten", "nn.batch_flatten", "squeeze", "expand_dims", "astype"),
            *("concat", "split", "take", "gather_elements", "nn.pixel_shuffle", *GROUPED_PRODUCTS),
        ),
        lambda _: True,
    ),
    **dict.fromkeys(("nn.layer_norm", "nn.rms_norm"), _is_plain_norm),
    **dict.fromkeys(("scatter_elements", "scatter_nd"), lambda c: c.attrs.reduction != "mean"),
    "arange": _is_plain_range,
}


def add_definition(name: str, definition: Callable[[Definition], None] | None) -> None:
    """For a user's op. With None it is lifted from its TIR, which otherwise means the same."""
    _DEFINITIONS.pop(name, None)
    if definition:
        _DEFINITIONS[name] = definition
    _AGREES_WHERE[name] = lambda call: call.op.get_attr("FLegalize") is not None


def objection_to(call: relax.Call, dtype: str) -> str | None:
    kind = _TAKES.get(_name(call))
    return f"takes {kind}, not {dtype}" if kind and dtype not in _TYPES[kind] else None


def own_definition(call: relax.Call) -> Callable[[Definition], None] | None:
    applies = _ONLY_WHERE.get(_name(call))
    return _DEFINITIONS.get(_name(call)) if applies is None or applies(call) else None


def must_be_lifted(call: relax.Call) -> bool:
    """Whether TVM's own lowering of `call` is missing, or may give other values."""
    agrees = _AGREES_WHERE.get(_name(call))
    return own_definition(call) is not None and not (agrees and agrees(call))
