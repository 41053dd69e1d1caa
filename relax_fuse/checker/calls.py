"""Writes a `main` that calls a module's functions in turn, as the module's user would.

Weights are shared among the calls, and state passes from each to the next. All that checks a `main`
then serves for the sequence: its inputs are made, it is compiled whole, and it is observed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_fuse.bridge.entry import as_main, entry_of, renamed, stated_bounds, with_entry
from relax_fuse.errors import UsageError

from .signatures import Signature, fields, has_objects, is_object

# TVM's kernels are written for pages of this many tokens.
_PAGE = 16
# Sequences are named one by one, so their number cannot stay a symbol.
_BATCH = 3
_SCRIPT = "relax_fuse_calls"


@dataclass(frozen=True)
class Named:
    """A module under its user's names, which a pass of theirs may go by, and what is run of it."""

    mod: tvm.IRModule
    entry: str


@dataclass(frozen=True)
class _Call:
    name: str
    signature: Signature
    sizes: dict[str, int]

    @property
    def tokens(self) -> Any:
        """The type of its first tensor, which for a paged cache is (sequences, tokens, ...)."""
        tensors = (p.ty for p in self.signature.params if isinstance(p.ty, relax.TensorType))
        first = next(tensors, None)
        if first is None or first.ndim < 2 or first.shape is None:
            raise UsageError(f"{self.name} takes a paged cache, but no (batch, length, ...) tensor")
        return first


def _symbols(signature: Signature) -> list[Any]:
    of = relax.analysis.tir_vars_in_type
    types = ([p] if isinstance(p.ty, tvm.ir.PrimType) else of(p.ty) for p in signature.params)
    return list(dict.fromkeys(symbol for symbols in types for symbol in symbols))


def _parsed(mod: tvm.IRModule, text: Any) -> _Call:
    if not isinstance(text, str):
        raise UsageError(f'a call is a string such as "prefill:seq_len=37", not {text!r}')
    name, _, listed = text.partition(":")
    signature, sizes = Signature(entry_of(mod, name)), {}
    known = [symbol.name for symbol in _symbols(signature)]
    for item in filter(None, listed.split(",")):
        symbol, _, size = (part.strip() for part in item.partition("="))
        if not size.isdecimal():
            raise UsageError(f"in the call {text}, expected SYMBOL=SIZE, not {item!r}")
        if symbol not in known:
            has = f"its symbols are {', '.join(known)}" if known else "its shapes are static"
            raise UsageError(f"{name} has no symbolic extent {symbol}; {has}")
        sizes[symbol] = int(size)
    return _Call(name, signature, sizes)


def _public(mod: tvm.IRModule) -> dict[str, Signature]:
    functions = ((var, f) for var, f in mod.functions_items() if isinstance(f, relax.Function))
    return {str(var.name_hint): Signature(f) for var, f in functions if "global_symbol" in f.attrs}


def _every_call(signatures: Mapping[str, Signature]) -> list[str]:
    """Prompts come before single tokens, and what has state is called again to read it."""

    def order(name: str) -> tuple[bool, bool, str]:
        signature = signatures[name]
        shapes = (p.ty.shape for p in signature.params if isinstance(p.ty, relax.TensorType))
        extents = list(next(filter(None, shapes), ()))[:2]
        is_step = all(isinstance(n, tirx.IntImm) and n.value == 1 for n in extents[-1:])
        return signature.has_state, is_step, name

    names = sorted((name for name, each in signatures.items() if not each.makes_state), key=order)
    stateful = [name for name in names if signatures[name].has_state]
    return [*names, *stateful[-1:]]


class _Script:
    def __init__(self, mod: tvm.IRModule, calls: Sequence[_Call], sizes: Mapping[str, int]) -> None:
        self._mod, self._calls, self._sizes = mod, calls, sizes
        self._builder = relax.BlockBuilder(mod)
        self._bindings: list[relax.Binding] = []
        self._params: list[relax.Var] = []
        self._symbols: dict[str, Any] = {}
        self._shared: dict[Any, Any] = {}
        self._updated: dict[Any, Any] = {}
        self._results: list[Any] = []
        self._effects: list[Any] = []
        self._paged: Any = None
        self._cached_rows: Any = tirx.IntImm("int64", 0)
        #: Those of `sizes` that are written into the calls, and are no symbols of `main`.
        self.settled: set[str] = set()

    def main(self) -> relax.Function:
        scopes = [self._scope(call) for call in self._calls]
        if any(has_objects(p.ty) for call in self._calls for p in call.signature.params):
            self._make_state(scopes)
        counts = Counter[str]()
        for call, scope in zip(self._calls, scopes, strict=True):
            counts[call.name] += 1
            self._call(
                call, scope, call.name + (f"{counts[call.name]}" if counts[call.name] > 1 else "")
            )
        results = [*self._results, *self._updated.values()]
        result = self._emit(results[0] if len(results) == 1 else relax.Tuple(results), "results")
        body = self._builder.normalize(relax.SeqExpr([relax.BindingBlock(self._bindings)], result))
        is_pure = self._paged is None and all(c.signature.function.is_pure for c in self._calls)
        main = relax.Function(self._params, body, result.ty, is_pure)
        for end, tightest in (("lower", max), ("upper", min)):
            stated = [stated_bounds(call.signature.function, end) for call in self._calls]  # type: ignore[arg-type]
            names = self._symbols.keys() & {name for each in stated for name in each}
            if names:
                bounds = {n: tightest(each[n] for each in stated if n in each) for n in names}
                main = main.with_attr(f"tir_var_{end}_bound", bounds)
        return main.with_attr("global_symbol", _SCRIPT)

    def _emit(self, expr: Any, name: str) -> relax.Var:
        if isinstance(expr, relax.TupleGetItem) and not isinstance(expr.tuple_value, tvm.ir.Var):
            expr = relax.TupleGetItem(self._emit(expr.tuple_value, name), expr.index)
        expr = self._builder.normalize(expr)
        self._bindings.append(relax.VarBinding(relax.Var(name, expr.ty), expr))
        return self._bindings[-1].var

    def _scope(self, call: _Call) -> dict[Any, Any]:
        """What each of the function's symbols is in this call. Those of one name are one symbol."""
        sizes, growth = dict(call.sizes), call.signature.growth
        if call.signature.paged_caches and isinstance(batch := call.tokens.shape[0], tvm.ir.Var):
            sizes.setdefault(batch.name, self._sizes.get(batch.name, _BATCH))
            self.settled.add(batch.name)
        scope: dict[Any, Any] = {}
        for symbol in _symbols(call.signature):
            if symbol.name in sizes:
                scope[symbol] = tirx.const(sizes[symbol.name], symbol.ty)
            elif not (growth and growth[0].same_as(symbol)):
                scope[symbol] = self._symbols.setdefault(
                    symbol.name, tirx.Var(symbol.name, symbol.ty)
                )
        if growth:
            self._cached_rows = tvm.sym.Analyzer().simplify(
                self._cached_rows + _at(growth[1], scope)
            )
            scope.setdefault(growth[0], self._cached_rows)
        return scope

    def _make_state(self, scopes: Sequence[dict[Any, Any]]) -> None:
        makers = {name: s for name, s in _public(self._mod).items() if s.makes_state}
        passes = [
            [_at(extent, scope) for extent in list(call.tokens.shape)[:2]]
            for call, scope in zip(self._calls, scopes, strict=True)
            if call.signature.paged_caches
        ]
        for name, maker in makers.items():
            limits = maker.paged_limits
            if limits is None:
                made = self._invoke(
                    name,
                    [
                        self._argument(p, self._scope(_Call(name, maker, {})), name)
                        for p in maker.params
                    ],
                    "state",
                )
                self._effects += [
                    self._emit(x, "state") for x, ty in fields(made, made.ty) if is_object(ty)
                ]
            elif self._paged is None:
                most = max((int(batch) for batch, _ in passes), default=1)
                tokens = sum(
                    (batch * length for batch, length in passes), tirx.IntImm("int64", most * _PAGE)
                )
                wanted = zip(limits, (most, tokens, tokens, _PAGE, 0), strict=False)
                scope = {
                    symbol: tirx.const(n, "int64") if isinstance(n, int) else n
                    for symbol, n in wanted
                }
                scope = self._scope(_Call(name, maker, {})) | scope
                self._paged = self._invoke(
                    name, [self._argument(p, scope, name) for p in maker.params], "cache"
                )
                for sequence in range(most):
                    self._tell_cache("add_sequence", relax.prim_value(sequence))

    def _invoke(self, name: str, arguments: Sequence[Any], label: str) -> relax.Var:
        return self._emit(relax.Call(self._mod.get_global_var(name), arguments), label)

    def _tell_cache(self, what: str, *arguments: Any) -> None:
        callee = relax.ExternFunc(f"vm.builtin.kv_state_{what}")
        self._emit(relax.Call(callee, [self._paged, *arguments], None, [relax.TupleType([])]), what)

    def _call(self, call: _Call, scope: dict[Any, Any], label: str) -> None:
        signature, effects, held = call.signature, iter(self._effects), []

        def state(param: relax.Var, ty: Any) -> Any:
            if isinstance(ty, relax.TupleType):
                return self._emit(
                    relax.Tuple([state(param, field) for field in ty.fields]), "state"
                )
            found = self._paged if param in signature.paged_caches else next(effects, self._paged)
            if found is None or not is_object(ty):
                raise UsageError(
                    f"{call.name} takes the object {param.name}, and no public function makes it "
                    "from sizes alone"
                )
            held.append(found)
            return found

        arguments, keys = [], {}
        for param in signature.params:
            key = keys[param] = param.name, tvm_ffi.StructuralKey(_at(param.ty, scope))
            if has_objects(param.ty):
                arguments.append(state(param, param.ty))
            elif key in self._updated:
                arguments.append(self._updated[key])
            elif param in signature.weights or param in signature.updated:
                if key not in self._shared:
                    self._shared[key] = self._argument(param, scope, "")
                arguments.append(self._shared[key])
            else:
                arguments.append(self._argument(param, scope, label))
        if signature.paged_caches:
            batch, length = (_at(extent, scope) for extent in list(call.tokens.shape)[:2])
            shapes = range(int(batch)), [length] * int(batch)
            self._tell_cache("begin_forward", *(relax.ShapeExpr(list(each)) for each in shapes))
        result = self._invoke(call.name, arguments, label)
        self._pass_on(held, [part for part, ty in fields(result, result.ty) if is_object(ty)])
        if signature.paged_caches:
            self._tell_cache("end_forward")
        places = {at: keys[param] for param, at in signature.updated.items()}
        for at, (part, ty) in enumerate(fields(result, result.ty)):
            if at in places:
                self._updated[places[at]] = self._emit(part, label)
            elif not is_object(ty):
                self._results.append(self._emit(part, label))

    def _pass_on(self, given: Sequence[Any], returned: Sequence[Any]) -> None:
        """Later calls take the state that this one returns, or else it could be dropped as dead."""
        if len(given) == len(returned):
            new = {old: self._emit(x, "state") for old, x in zip(given, returned, strict=True)}
            self._effects = [new.get(effect, effect) for effect in self._effects]
            self._paged = new.get(self._paged, self._paged)

    def _argument(self, param: relax.Var, scope: dict[Any, Any], label: str) -> Any:
        """A new parameter of `main`, unless the call's sizes say what to pass."""
        name = f"{label}_{param.name}" if label else param.name
        if isinstance(param.ty, tvm.ir.PrimType):
            argument = scope[param]
            if isinstance(argument, tvm.ir.Var) and argument not in set(self._params):
                self._params.append(argument)
            return argument
        ty = _at(param.ty, scope)
        is_stated = isinstance(ty, relax.ShapeType) and ty.values is not None
        if is_stated and not any(
            isinstance(n, tvm.ir.Var) and not self._defines(n) for n in ty.values
        ):
            return relax.ShapeExpr(ty.values)
        self._params.append(relax.Var(name, ty))
        return self._params[-1]

    def _defines(self, symbol: Any) -> bool:
        defined = relax.analysis.definable_tir_vars_in_type
        return any(symbol.same_as(each) for param in self._params for each in defined(param.ty))


def _at(node: Any, scope: Mapping[Any, Any]) -> Any:
    return tvm_ffi.structural_map(node, (tvm.ir.Var, lambda var: scope.get(var, var)))


def with_main(
    mod: tvm.IRModule,
    function: str | None,
    calls: Sequence[str] | None,
    sizes: Mapping[str, int] | None,
) -> tuple[tvm.IRModule, Named | None, Mapping[str, int] | None, tuple[str, ...]]:
    """The module to check, what that renames, the `sizes` left to fix, and its `main`'s calls."""
    if function is not None and calls is not None:
        raise UsageError("give a function or calls, not both")
    if calls is None:
        is_whole = function is None and isinstance(mod, tvm.IRModule) and "main" not in mod
        if not (calls := _every_call(_public(mod)) if is_whole else []):
            entry = entry_of(mod, function or "main")
            if not any(has_objects(param.ty) for param in entry.params):
                if function is None:
                    return mod, None, sizes, ()
                public = mod.clone()
                public[function] = entry.with_attr("global_symbol", function)
                return with_entry(mod, function), Named(public, function), sizes, ()
            calls = [function or "main"] * 2
    if isinstance(calls, str) or not calls:
        raise UsageError(f"calls must be a list of one or more functions' names, not {calls!r}")
    parsed = [_parsed(mod, text) for text in calls]
    # A module that was made from a dict has names with no types, and those cannot be called.
    mod = renamed(mod, {})
    script = _Script(mod, parsed, sizes or {})
    whole = mod.clone()
    whole[_SCRIPT] = script.main()
    left = {name: size for name, size in (sizes or {}).items() if name not in script.settled}
    return _without_uncalled(as_main(whole, _SCRIPT)), Named(whole, _SCRIPT), left, tuple(calls)


def _without_uncalled(mod: tvm.IRModule) -> tvm.IRModule:
    """Functions that are called stay public, so that each is compiled as it would be alone."""
    called = {var.name_hint for var in relax.analysis.all_global_vars(mod["main"])}
    for name in _public(mod).keys() - called - {"main"}:
        mod[name] = mod[name].without_attr("global_symbol")
    return relax.transform.DeadCodeElimination()(mod)
