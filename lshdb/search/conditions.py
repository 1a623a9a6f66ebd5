"""The nodes of a parsed filter.

Each node has two evaluations that must agree: `accepts` tests one decoded item, and `find_rows`
looks up all the rows of a reader in the metadata columns.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from lshdb.common import term_layout
from lshdb.common.results import Id, Meta
from lshdb.search.comparison import make_equality_key, make_order_key
from lshdb.search.row_bitmaps import BitmapLayout, RowSet
from lshdb.search.term_ranges import (
    ANY_VALUE,
    KeyRanges,
    make_equality_ranges,
    make_ordering_ranges,
)
from lshdb.storage.item_headers import encode_headers
from lshdb.storage.multi_segment_reader import MultiSegmentReader

ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_MISSING = object()
_SEPARATOR = bytes((term_layout.PATH_SEPARATOR,))


class Condition(ABC):
    """Conditions are hashable, and equal ones select the same rows."""

    __slots__ = ()

    @abstractmethod
    def accepts(self, id: Id, meta: Meta) -> bool: ...

    @abstractmethod
    def find_rows(self, reader: MultiSegmentReader, layout: BitmapLayout) -> RowSet: ...


@dataclass(slots=True, unsafe_hash=True)
class AllOf(Condition):
    children: tuple[Condition, ...]

    def accepts(self, id: Id, meta: Meta) -> bool:
        return all(child.accepts(id, meta) for child in self.children)

    def find_rows(self, reader: MultiSegmentReader, layout: BitmapLayout) -> RowSet:
        if not self.children:
            all_rows = ~layout.make_empty()
            return RowSet(all_rows, all_rows)
        row_sets = (child.find_rows(reader, layout) for child in self.children)
        return reduce(lambda first, second: first.combine(np.bitwise_and, second), row_sets)


@dataclass(slots=True, unsafe_hash=True)
class AnyOf(Condition):
    """`children` is not empty."""

    children: tuple[Condition, ...]

    def accepts(self, id: Id, meta: Meta) -> bool:
        return any(child.accepts(id, meta) for child in self.children)

    def find_rows(self, reader: MultiSegmentReader, layout: BitmapLayout) -> RowSet:
        row_sets = (child.find_rows(reader, layout) for child in self.children)
        return reduce(lambda first, second: first.combine(np.bitwise_or, second), row_sets)


@dataclass(slots=True, unsafe_hash=True)
class Not(Condition):
    child: Condition

    def accepts(self, id: Id, meta: Meta) -> bool:
        return not self.child.accepts(id, meta)

    def find_rows(self, reader: MultiSegmentReader, layout: BitmapLayout) -> RowSet:
        return self.child.find_rows(reader, layout).invert()


@dataclass(slots=True, unsafe_hash=True)
class IdIn(Condition):
    ids: frozenset[Id]

    def accepts(self, id: Id, meta: Meta) -> bool:
        return id in self.ids

    def find_rows(self, reader: MultiSegmentReader, layout: BitmapLayout) -> RowSet:
        bitmap = layout.make_empty()
        global_rows = reader.find_ids(encode_headers(list(self.ids)))
        layout.mark_rows(bitmap, global_rows[global_rows >= 0])
        return RowSet(bitmap, bitmap)


@dataclass(slots=True, unsafe_hash=True)
class FieldCondition(Condition):
    """A test of one field, which is false if the item lacks the field.

    `name` is a top-level key or, if the item has no such key, a path of keys separated by dots.
    """

    name: str

    @abstractmethod
    def accepts_value(self, value: Any) -> bool: ...

    @abstractmethod
    def find_at_path(self, layout: BitmapLayout, path: bytes) -> RowSet: ...

    def accepts(self, id: Id, meta: Meta) -> bool:
        value: Any = meta.get(self.name, _MISSING) if meta else _MISSING
        if value is _MISSING and "." in self.name:
            value = meta
            for key in self.name.split("."):
                value = value.get(key, _MISSING) if type(value) is dict else _MISSING
        return value is not _MISSING and self.accepts_value(value)

    def find_rows(self, reader: MultiSegmentReader, layout: BitmapLayout) -> RowSet:
        path = self.name.encode()
        rows = self.find_at_path(layout, path)
        if "." not in self.name:
            return rows
        lacks_key = layout.find_terms(path, ANY_VALUE).invert()
        nested_rows = self.find_at_path(layout, path.replace(b".", _SEPARATOR))
        return rows.combine(np.bitwise_or, nested_rows.combine(np.bitwise_and, lacks_key))


@dataclass(slots=True, unsafe_hash=True)
class Exists(FieldCondition):
    def accepts_value(self, value: Any) -> bool:
        return True

    def find_at_path(self, layout: BitmapLayout, path: bytes) -> RowSet:
        return layout.find_terms(path, ANY_VALUE)


@dataclass(slots=True, unsafe_hash=True)
class Equals(FieldCondition):
    """The value equals one of `operands`, whose equality keys are `keys`."""

    keys: frozenset[Hashable]
    operands: list[Any] = field(compare=False)

    def accepts_value(self, value: Any) -> bool:
        return make_equality_key(value) in self.keys

    def find_at_path(self, layout: BitmapLayout, path: bytes) -> RowSet:
        rows = layout.find_terms(path, make_equality_ranges(self.operands, of_elements=False))
        if len(self.operands) == 1 and not rows.is_exact:
            # A term says only that the value is a list or a dict. The terms of its contents rule
            # out most rows without decoding them.
            possible = rows.possible
            for inner_path, ranges in _list_required_terms(path, self.operands[0]):
                possible = possible & layout.find_terms(inner_path, ranges).possible
            rows = RowSet(rows.certain, possible)
        return rows


def _list_required_terms(path: bytes, operand: Any) -> list[tuple[bytes, KeyRanges]]:
    """Return lookups that find every row whose value at `path` equals a list or dict `operand`."""
    max_lookups = 4
    if type(operand) is list:
        elements = operand[:max_lookups]
        return [(path, make_equality_ranges([value], of_elements=True)) for value in elements]
    entries = list(operand.items())[:max_lookups] if type(operand) is dict else []
    return [
        (path + _SEPARATOR + key.encode(), make_equality_ranges([value], of_elements=False))
        for key, value in entries
    ]


@dataclass(slots=True, unsafe_hash=True)
class Contains(FieldCondition):
    """The value is a list with an element that equals `operand`, whose equality key is `key`."""

    key: Hashable
    operand: Any = field(compare=False)

    def accepts_value(self, value: Any) -> bool:
        return type(value) is list and self.key in map(make_equality_key, value)

    def find_at_path(self, layout: BitmapLayout, path: bytes) -> RowSet:
        return layout.find_terms(path, make_equality_ranges([self.operand], of_elements=True))


@dataclass(slots=True, unsafe_hash=True)
class InRange(FieldCondition):
    """The value satisfies each (operator, operand) of `bounds`; `keys` has their order keys."""

    keys: tuple[tuple[str, tuple[Hashable, Any]], ...]
    bounds: list[tuple[str, Any]] = field(compare=False)

    def accepts_value(self, value: Any) -> bool:
        key = make_order_key(value)
        return key is not None and all(
            key[0] == order and ORDERINGS[name](key[1], bound) for name, (order, bound) in self.keys
        )

    def find_at_path(self, layout: BitmapLayout, path: bytes) -> RowSet:
        return layout.find_terms(path, make_ordering_ranges(self.bounds))
