"""Typed, bounded caches of values computed from a segment or a reader."""

from collections.abc import Callable
from typing import Any, Protocol

type CacheEntries = dict[Cache[Any, Any], dict[Any, Any]]


class CacheOwner(Protocol):
    @property
    def cache_entries(self) -> CacheEntries: ...


class Cache[Key, Value]:
    """Keeps up to `max_entries` values in each owner, so they are freed together with it.

    Declare a cache at module level. It is thread-safe without a lock. An entry can be evicted at
    any time, so keep a reference to a value while a kernel uses addresses inside it.
    """

    __slots__ = ("_max_entries",)

    def __init__(self, max_entries: int = 1) -> None:
        self._max_entries = max_entries

    def get(self, owner: CacheOwner, key: Key) -> Value | None:
        entries = owner.cache_entries.get(self)
        return None if entries is None else entries.get(key)

    def put(self, owner: CacheOwner, key: Key, value: Value) -> Value:
        """Return the cached value: `value`, unless another thread has stored one for `key`."""
        entries: dict[Key, Value] = owner.cache_entries.setdefault(self, {})
        value = entries.setdefault(key, value)
        for oldest_key in list(entries)[: -self._max_entries]:
            entries.pop(oldest_key, None)
        return value

    def get_or_create(self, owner: CacheOwner, key: Key, create: Callable[[], Value]) -> Value:
        value = self.get(owner, key)
        return self.put(owner, key, create()) if value is None else value
