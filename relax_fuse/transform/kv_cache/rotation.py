"""The cache's own function that splits queries, keys and values and rotates them, made to fuse."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from relax_fuse.bridge.walks import collect, substitute


def rotation(func: tirx.PrimFunc, applies: bool) -> tirx.PrimFunc | None:
    """From `qkv` and the positions to the queries, and the rest as (token, which, head, feature).

    TVM's one nest picks each result by the head, and cannot be lifted. None if `func` is not that.
    """
    if len(func.params) != 6 or tirx.is_buffer_var(func.params[-1]):
        return None
    (qkv, positions, q, k, v, switch), body = func.params, func.body
    whole = tirx.decl_buffer(positions.shape, positions.dtype, positions.name, layout=None)
    given = {positions: whole, switch: tirx.const(int(applies), str(switch.ty))}
    blocks, stores = collect(s_tir.SBlock, body), collect(tirx.BufferStore, body)
    axes = [[x.var for x in block.iter_vars] for block in blocks if block.iter_vars]
    if list(map(len, axes)) != [3]:
        return None
    (token, head, feature), heads, shared = axes[0], int(q.shape[1]), int(k.shape[1])
    starts = {q: 0, k: heads, v: heads + shared}
    tests = [branch.condition for branch in collect(tirx.IfThenElse, body)]
    found = [tests[::-1], [[x.buffer, *x.indices] for x in stores]]
    form = [
        [head < starts[k], head < starts[v]],
        [[result, token, head - start, feature] for result, start in starts.items()],
    ]
    if not tvm_ffi.structural_equal(found, form):
        return None

    def nest(result: Any, element: Any) -> Any:
        at = [tirx.Var(f"i{number}", head.ty) for number in range(len(result.shape))]

        def value(store: Any) -> Any:
            places = {token: at[0], head: at[-2] + starts[store.buffer], feature: at[-1]}
            return substitute(store.value, given | places)

        loop = tirx.BufferStore(result, element(at, *map(value, stores)), at)
        for var, extent in zip(at[::-1], list(result.shape)[::-1], strict=True):
            loop = tirx.For(var, tirx.const(0, str(var.ty)), extent, tirx.ForKind.SERIAL, loop)
        return loop

    both = tirx.decl_buffer([k.shape[0], 2, *k.shape[1:]], k.dtype, "keys_and_values", layout=None)
    nests = [
        nest(q, lambda at, query, key, value: query),
        nest(both, lambda at, query, key, value: tirx.if_then_else(at[1] < 1, key, value)),
    ]
    return tirx.PrimFunc([qkv, whole, q, both], tirx.SeqStmt(nests)).with_attr("s_tir", True)
