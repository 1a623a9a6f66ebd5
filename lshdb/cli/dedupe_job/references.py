"""The stored indexes of --against and --db. A record that matches a stored item is a duplicate."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple

import lshdb
from lshdb.cli.dedupe_job.run_tags import RUN_FIELD, RunTags, has_unknown_output
from lshdb.formats.base import Id
from lshdb.formats.dataset import InputBatch

# Finding an index's largest bucket costs as much as matching one record per this many items.
_ITEMS_PER_MATCHED_RECORD = 16


class StoredItem(NamedTuple):
    reference_index: int
    id: Id


@dataclass
class ReferenceIndex:
    """With `tags`, the run replaces what an earlier run of the same command stored.

    Those items are deleted at the first match with one of them, in the caller's transaction.
    """

    index: lshdb.Index
    tags: RunTags | None = None
    is_rerun: bool = False

    def find_best_matches(
        self, values: Any, threshold: float, recall: float
    ) -> list[lshdb.Hit | None]:
        matches = self.index.match_many(values, threshold, recall=recall)
        if (tags := self.tags) and any(hit and tags.is_own(hit.meta) for hit in matches):
            self.is_rerun = True
            own_ids = [item.id for item in self.index.items() if tags.is_own(item.meta)]
            self.index.delete_many(own_ids)
            return self.index.match_many(values, threshold, recall=recall)
        if tags and any(hit and has_unknown_output(hit.meta) for hit in matches):
            self._protect_untracked_output(tags)
        return matches

    def _protect_untracked_output(self, tags: RunTags) -> None:
        """Refuse to replace an output that may hold the very items that this run drops as seen."""
        if self.is_rerun or not (tags.output and tags.output.is_file()):
            return
        if tags.output.stat().st_size and not self.index.count(tags.make_output_filter()):
            raise lshdb.ExistsError(
                f"{tags.output} exists, and the input matches records that lshdb 0.1 stored, which "
                "a new output would omit; nothing was written. Move that file or give another -o"
            )

    def get_min_call_size(self, matched_count: int) -> int:
        """Return the size of the largest bucket, once `matched_count` justifies computing it.

        Each call reads the hot buckets once, so smaller calls would take quadratic time.
        """
        is_worthwhile = matched_count * _ITEMS_PER_MATCHED_RECORD > len(self.index)
        return self._max_bucket_size if is_worthwhile else 0

    def store_records(self, batches: Iterable[InputBatch], numbers: range, mask: bytes) -> None:
        """Insert the records whose byte in `mask` is 1, tagged with their input file."""
        assert self.tags
        get_tag = lru_cache(1)(self.tags.get_tag)
        records = (
            (id, value, (meta or {}) | {RUN_FIELD: get_tag(batch.reader.get_path(location))})
            for batch in batches
            for id, value, meta, location in zip(
                batch.ids, batch.values, batch.metas, batch.locations, strict=True
            )
        )
        if 1 not in mask:
            return
        ids, values, metas = map(list, zip(*compress(records, mask), strict=True))
        try:
            self.index.insert_many(ids, values, metas)
        except lshdb.ExistsError:
            # Files often number their records alike; a different record is stored regardless.
            unique_ids: dict[Id, None] = {}
            for number, id, meta in zip(compress(numbers, mask), ids, metas, strict=True):
                is_taken = id in unique_ids or id in self.index
                unique_ids[f"{id}~{meta[RUN_FIELD]}-{number}" if is_taken else id] = None
            self.index.insert_many(list(unique_ids), values, metas)

    @cached_property
    def _max_bucket_size(self) -> int:
        return sum(bucket.size for bucket in self.index.buckets(top=1, samples=0).hottest)
