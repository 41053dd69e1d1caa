"""Puts an op of PyTorch's own OpInfo suite through the backend, and says what became of it."""

import contextlib
import dataclasses
import functools
import random
import re
import traceback
import warnings
from unittest import mock

import torch
from torch.autograd import profiler_legacy
from torch.testing._internal import common_methods_invocations as suite
from torch.utils import _pytree as pytree

from relax_fuse.checker.reference import evaluate
from relax_fuse.frontend.backend import compile_graph, compiled
from relax_fuse.target.devices import resolve_device

from .pytorch_helpers import STRICT, dtype_name, to_numpy

OPS = {op.full_name: op for op in suite.op_db}
#: Those of `torch.testing.assert_close`, relative and absolute.
TOLERANCES = {2: (1.6e-2, 1e-5), 4: (1.3e-6, 1e-5), 8: (1e-7, 1e-7)}
_REFUSAL = "these PyTorch ops cannot be compiled: "
_HOUSEKEEPING = re.compile(
    r"(new_)?empty.*|full|fill_|resize_|set_|as_strided_|_unsafe_view|detach_|copy_|clone|_to_copy"
    r"|to_dense|item|_local_scalar_dense|is_nonzero|_assert_async|_has_same_storage_numel"
)
#: Equal elements may come in any order, so an index is judged by the element that it names.
_UNSTABLE = ("argsort", "sort", "topk", "kthvalue", "median", "nanmedian", "mode")
#: Their later results hold the state of dropout, and without dropout are left uninitialised.
_TWO_RESULTS = ("_efficient_attention_forward", "_flash_attention_forward")


@dataclasses.dataclass(frozen=True)
class Verdict:
    #: "ours", "pytorch" (partly or wholly), "wrong", "crash", or "untested".
    kind: str
    reason: str = ""
    samples: int = 0
    details: str = ""


def device_of(engine):
    return "cuda" if engine == "kernels" and resolve_device("auto") == "cuda" else "cpu"


def judge(name, dtype, *, seed=0, count=3, engine="kernels", dynamic=False):
    """Compiles `count` of the op's samples as one graph.

    With the engine "reference", the checker's NumPy evaluates each module in place of kernels.
    """
    op, device = OPS[name], device_of(engine)
    if not op.supports_dtype(dtype, device):
        return Verdict("untested", "PyTorch has no such op in this dtype")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        # The suite seeds within a random op, where Dynamo cannot follow. `_call` seeds instead.
        stack.enter_context(mock.patch.object(suite, "wrapper_set_seed", _unseeded))
        if engine == "reference":
            stack.enter_context(
                mock.patch.object(compiled, "compile_kernels", lambda x, *_: x.make())
            )
            stack.enter_context(mock.patch.object(compiled, "Wrapper", _Evaluated))
        samples = _samples(op, dtype, device, seed, count)
        if not samples:
            return Verdict("untested", "no sample runs in eager mode")
        return dataclasses.replace(_judge(op, samples, dynamic), samples=len(samples))


def _judge(op, samples, dynamic):
    function = op.get_op()

    def on_each(samples):
        return [function(*args, **kwargs) for args, kwargs in samples]

    def through(backend, **settings):
        torch.compiler.reset()
        function = torch.compile(on_each, backend=backend, dynamic=dynamic, **settings)
        return function, _call(function, samples)

    def pytorch_fails_too(error, **settings):
        try:
            through("aot_eager", **settings)
        except Exception:
            return f"aot_eager fails too: {_summary(error)}"
        return None

    expected, reason = _call(on_each, samples), None
    try:
        try:
            ours, actual = through(functools.partial(compile_graph, options=STRICT), fullgraph=True)
        except Exception as error:
            if not (reason := _why_not_ours(error) or pytorch_fails_too(error, fullgraph=True)):
                raise
            ours, actual = through(compile_graph)
    except Exception as error:
        details = "".join(traceback.format_exception(error))[-3000:]
        if reason := pytorch_fails_too(error):
            return Verdict("pytorch", reason, details=details)
        return Verdict("crash", _summary(error), details=details)

    if mismatch := _first_mismatch(op, samples, actual, expected):
        return Verdict("wrong", mismatch[0], details=mismatch[1][:3000])
    if not reason and (names := _computed_by_pytorch(ours, samples)):
        reason = f"PyTorch runs {', '.join(names)} for our kernels"
    return Verdict("pytorch", reason) if reason else Verdict("ours")


def _why_not_ours(error):
    if _REFUSAL in str(error):
        return str(error).partition(_REFUSAL)[2].splitlines()[0]
    if isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
        return None
    is_of_dynamo = isinstance(error, torch._dynamo.exc.TorchDynamoException)
    return f"Dynamo breaks the graph: {_summary(error)}" if is_of_dynamo else None


def _summary(error):
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


def _samples(op, dtype, device, seed, count):
    torch.manual_seed(seed)
    drawn = op.sample_inputs_func(op, device, dtype, requires_grad=False)
    drawn = [((x.input, *x.args), x.kwargs) for x in drawn]
    random.Random(f"{seed} {op.full_name}").shuffle(drawn)
    samples = []
    for args, kwargs in drawn:
        with contextlib.suppress(RuntimeError, AssertionError):  # Some need another device.
            _call(lambda given: [op(*given[0][0], **given[0][1])], [(args, kwargs)])
            samples.append((args, kwargs))
        if len(samples) == count:
            break
    return samples


def _call(function, samples):
    """The results, and the arguments as the call left them."""
    given = pytree.tree_map_only(torch.Tensor, _copy, samples)
    torch.manual_seed(0)
    return list(zip(function(given), given, strict=True))


def _copy(x):
    """With its strides and the rest of its storage, which `as_strided` may read."""
    if x.layout != torch.strided or x.is_conj() or x.is_neg():
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _computed_by_pytorch(function, samples):
    """The ops that PyTorch runs in a call, other than to allocate, view or copy."""
    given = pytree.tree_map_only(torch.Tensor, _copy, samples)
    with profiler_legacy.profile() as profile:
        function(given)
    names = {event.name[6:] for event in profile.function_events if event.name.startswith("aten::")}
    return sorted(x for x in names if not _HOUSEKEEPING.fullmatch(x) and not _is_view(x))


def _is_view(name):
    packet = getattr(torch.ops.aten, name)
    return any(getattr(packet, overload).is_view for overload in packet.overloads())


def _in_float64(op, sample):
    def wide(x):
        if isinstance(x, torch.dtype):
            return torch.float64 if x.is_floating_point else x
        return x.double() if torch.is_tensor(x) and x.is_floating_point() else x

    args, kwargs = pytree.tree_map(wide, sample)
    try:
        return op(*args, **kwargs), (args, kwargs)
    except RuntimeError:  # Not every op has a float64 form.
        return None


def _first_mismatch(op, samples, actual, expected):
    for at, (sample, *calls) in enumerate(zip(samples, actual, expected, strict=True)):
        ours, eager = (_leaves(op, call) for call in calls)
        if len(ours) != len(eager):
            return f"sample {at} has {len(ours)} results, not {len(eager)}", repr(sample)
        exact = _in_float64(op, sample)
        exact = _leaves(op, exact) if exact else eager
        for place, triple in enumerate(zip(ours, eager, exact, strict=True)):
            if difference := _difference(*triple, has_values="empty" not in op.name):
                details = f"ours {triple[0]}\neager {triple[1]}\n{sample}"
                return f"sample {at}, tensor {place}: {difference}", details
    return None


def _leaves(op, call):
    result, (args, kwargs) = call
    leaves = pytree.tree_leaves(result[:2] if op.name.endswith(_TWO_RESULTS) else result)
    is_indexed = op.name in _UNSTABLE and leaves[-1].dtype == torch.int64 != args[0].dtype
    if is_indexed and leaves[-1].numel() and args[0].ndim and not kwargs.get("stable"):
        at = 2 if op.name in ("topk", "kthvalue") else 1
        dim, index = kwargs.get("dim", args[at] if len(args) > at else -1), leaves[-1]
        index = index if index.ndim == args[0].ndim else index.unsqueeze(dim)
        leaves[-1] = args[0].gather(dim, index).view(leaves[-1].shape)
    return [*leaves, *filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))]


def _difference(ours, eager, exact, *, has_values):
    """An element is right if close to eager's, or within twice eager's worst error of float64's."""
    if not torch.is_tensor(eager):
        is_same = ours == eager or (ours != ours and eager != eager)
        return None if is_same else f"{ours!r}, not {eager!r}"
    types = [(dtype_name(x.dtype), list(x.shape), x.device.type) for x in (ours, eager)]
    if types[0] != types[1]:
        return f"{types[0]}, not {types[1]}"
    if not has_values or not eager.numel():
        return None
    ours, eager, exact = (x.to_dense().cpu() for x in (ours, eager, exact))
    exact = exact if exact.shape == eager.shape else eager
    if eager.is_floating_point() or eager.is_complex():
        relative, absolute = TOLERANCES[eager.real.itemsize]
        wide = torch.cdouble if eager.is_complex() else torch.double
        ours, eager, exact = (x.to(wide) for x in (ours, eager, exact))
        worst = (eager - exact).abs().nan_to_num(0, 0).max().item()
        is_right = ours.isclose(eager, relative, absolute, equal_nan=True)
        is_right |= ours.isclose(exact, relative, absolute + 2 * worst, equal_nan=True)
    else:
        is_right = (ours == eager) | (ours == exact)
    if is_right.all():
        return None
    first = [x[~is_right][0].item() for x in (ours, eager, exact)]
    counts = f"{(~is_right).sum()} of {is_right.numel()} differ"
    return "{}, such as {} where eager has {} and float64 {}".format(counts, *first)


class _Evaluated:
    """Stands in for the backend's `Wrapper`."""

    reads_tensors = False

    def __init__(self, mod):
        self._mod = mod

    def __call__(self, tensors, owned):
        results = evaluate(self._mod, [to_numpy(x).reshape(x.shape) for x in tensors])
        return list(map(_from_numpy, results if isinstance(results, tuple) else [results]))


def _from_numpy(array):
    dtype = getattr(torch, array.dtype.name)
    return torch.tensor(array.astype("float64") if dtype.is_floating_point else array, dtype=dtype)
