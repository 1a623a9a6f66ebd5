"""Applying a `where=` filter to a reader."""

from typing import Any

from lshdb.common.kernel_abi import HEADERS
from lshdb.errors import InvalidValueError
from lshdb.search.cold_start import select_for_search
from lshdb.search.conditions import AllOf, AnyOf, Condition
from lshdb.search.filter_parser import FilterParser
from lshdb.search.row_bitmaps import BitmapLayout, RowSelection
from lshdb.storage.cache import Cache
from lshdb.storage.item_headers import decode_headers
from lshdb.storage.multi_segment_reader import MultiSegmentReader

_LAYOUTS = Cache[None, BitmapLayout]()
_RESTRICTED_READERS = Cache[Condition, MultiSegmentReader](max_entries=8)
# A larger filter is not cached, because the cache would keep its operands in memory.
_MAX_CACHED_OPERANDS = 10_000


class Filter:
    """A validated filter; docs/api/filters.md defines the language."""

    __slots__ = ("_condition", "_is_cacheable", "accepts")
    _condition: Condition
    _is_cacheable: bool

    def __init__(self, where: Any) -> None:
        """`where` may also be a `Filter`, whose iterators have then been read only once."""
        if isinstance(where, Filter):
            self._condition, self._is_cacheable = where._condition, where._is_cacheable
        else:
            parser = FilterParser()
            self._condition = parser.parse_filter(where)
            self._is_cacheable = parser.operand_count <= _MAX_CACHED_OPERANDS
        #: Tests one item, given its id and its decoded metadata.
        self.accepts = self._condition.accepts

    def select_rows(self, reader: MultiSegmentReader) -> RowSelection:
        """Return the live rows that pass, by looking them up in the metadata columns."""
        layout = _LAYOUTS.get(reader, None)
        if layout is None:
            layout = _LAYOUTS.put(reader, None, BitmapLayout(reader))
        certain, possible = self._condition.find_rows(reader, layout)
        if certain is not possible:
            for rows in layout.select(possible & ~certain).iter_rows():
                for chunk in reader.split_rows(HEADERS, rows):
                    ids, metas = decode_headers(reader.read_records(HEADERS, chunk))
                    mask = list(map(self.accepts, ids, metas, strict=True))
                    layout.mark_rows(certain, chunk[mask])
        return layout.select(certain)

    def restrict_reader(self, reader: MultiSegmentReader) -> MultiSegmentReader:
        """Return a reader of the same global rows that also excludes those that fail."""
        if restricted := _RESTRICTED_READERS.get(reader, self._condition):
            return restricted
        layout, excluded, live_counts = select_for_search(reader, self.select_rows)
        restricted = reader.with_exclusions(layout.split_bitmap(excluded), live_counts)
        if self._is_cacheable:
            _RESTRICTED_READERS.put(reader, self._condition, restricted)
        return restricted

    @classmethod
    def parse_nonempty(cls, where: Any, method_name: str) -> Filter:
        """Parse the filter of a write, where an empty one is more likely a bug than a request."""
        if where is not None and not _is_empty((parsed := cls(where))._condition):
            return parsed
        raise InvalidValueError(
            f"{method_name} needs a filter with a condition, because an empty one selects every "
            "item; nothing was written. To select them all, pass {'$not': {'$id': []}}."
        )


def _is_empty(condition: Condition) -> bool:
    if isinstance(condition, AllOf):
        return all(map(_is_empty, condition.children))
    return isinstance(condition, AnyOf) and any(map(_is_empty, condition.children))
