"""The write to a paged cache, which the pipeline makes of a call of the cache's runtime."""

from __future__ import annotations

from tvm import relax

from .building import register

_APPEND = register("kv_cache.append", lambda pages, *_: pages.ty)


def append(pages: relax.Expr, slots: relax.Expr, new: relax.Expr) -> relax.Call:
    """`new` is (token, key or value, head, feature). No two of the `slots` are the same."""
    return relax.Call(_APPEND, [pages, slots, new])
