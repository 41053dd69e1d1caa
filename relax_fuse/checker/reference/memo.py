"""Bounds that one replay has worked out, for others that would work out the same."""

from collections.abc import Callable, Hashable
from typing import Any

from .trees import leaves

# In float64 numbers, so 128 MB.
_CAPACITY = 2**24


class Memo:
    """Keeps what was asked for most lately. Bounds in a key count by their identity."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, int]] = {}
        self._size = 0

    def get(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._entries:
            value = compute()
            size = sum(x.value.size * (3 + len(x.samples)) for x in leaves(value))
            self._entries[key], self._size = (value, size), self._size + size
        self._entries[key] = entry = self._entries.pop(key)
        while self._size > _CAPACITY:
            self._size -= self._entries.pop(next(iter(self._entries)))[1]
        return entry[0]
