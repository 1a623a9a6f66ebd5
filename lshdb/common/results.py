"""The result types of the public API."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

import msgspec
import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Floats, Ints

type Id = str | int | UUID
type Meta = dict[str, Any] | None
type Where = Mapping[str, Any] | None
if TYPE_CHECKING:
    type HitId = Id
else:
    HitId = Any  # msgspec calls the hook that decodes a UUID only for a field of this type.


def _convert_to_json_types(value: Any) -> Any:
    """Return `value` as it would come back from JSON."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=np.ndarray.tolist))


def _convert_value(value: Any) -> Any:
    """Bit codes become hexadecimal, which an index accepts as input."""
    if isinstance(value, str):  # A text may have lone surrogates, which msgspec rejects.
        return value
    return value.hex() if isinstance(value, bytes) else _convert_to_json_types(value)


class Item(NamedTuple):
    id: Id
    value: Any
    meta: Meta

    def to_dict(self) -> dict[str, Any]:
        """Return `id`, `value` and `meta` in types that `json.dumps` accepts."""
        id, meta = _convert_to_json_types((self.id, self.meta))
        return {"id": id, "value": _convert_value(self.value), "meta": meta}


# Not a named tuple: the garbage collector would traverse each, which costs more than the search.
class Hit(
    msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, repr_omit_defaults=True
):
    """A match, which also unpacks as `id, score, meta`.

    `value` is the stored value if the query had `with_values=True`, and otherwise None.
    """

    id: HitId
    score: float
    meta: Meta
    value: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.id, self.score, self.meta))

    def to_dict(self) -> dict[str, Any]:
        """Return `id`, `score`, `meta` and any `value` in types that `json.dumps` accepts."""
        fields: dict[str, Any] = _convert_to_json_types(
            {"id": self.id, "score": self.score, "meta": self.meta}
        )
        return fields if self.value is None else fields | {"value": _convert_value(self.value)}


class Hits(list[Hit]):
    """The hits of one query, best first, with ties in insertion order.

    Each qualifying item is among them with probability at least `recall`. When `guaranteed` is
    false, `recall` is a calibrated average over queries like the stored data instead.
    """

    __slots__ = ("guaranteed", "recall")
    recall: float
    guaranteed: bool

    def to_dict(self) -> dict[str, Any]:
        """Return `hits`, `recall` and `guaranteed` in types that `json.dumps` accepts."""
        hits = [hit.to_dict() for hit in self]
        return {"hits": hits, "recall": self.recall, "guaranteed": self.guaranteed}


class Pair(NamedTuple):
    """Two items within the threshold; `a` was inserted before `b`."""

    a: Id
    b: Id
    score: float


class Duplicate(NamedTuple):
    dropped: Id
    kept: Id
    score: float


class HitArrays(NamedTuple):
    """The hits of many queries: those of query `i` are at `starts[i]:starts[i + 1]`.

    `ids` is int64 if every id fits, and an object array otherwise. When each query has k hits,
    `ids.reshape(-1, k)` gives a row to a query.
    """

    ids: NDArray[Any]
    scores: Floats
    starts: Ints
    recall: Floats
    guaranteed: bool


@dataclass(frozen=True)
class Explanation:
    """How one query ran. `counts` has all its counters, those of its family too."""

    hits: Hits
    plan: str
    buckets: int
    candidates: int
    reranked: int
    seconds: float
    recall: float
    guaranteed: bool
    counts: dict[str, int]


@dataclass(frozen=True)
class Bucket:
    """`ids` are the first few of its `size` items."""

    table: int
    key: int
    size: int
    ids: list[Id]


@dataclass(frozen=True)
class Buckets:
    """`sizes` maps a range of sizes ("1", "2", "3-4", "5-8", ...) to the buckets in it.

    `count` is the number of buckets that hold an item, over all the tables.
    """

    tables: int
    count: int
    sizes: dict[str, int]
    hottest: list[Bucket]
