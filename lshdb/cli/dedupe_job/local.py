"""Deduplicating on this machine.

Records are identified by their number in the input, because their ids may repeat or be missing.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import batched, chain, compress, islice
from typing import Any

import numpy as np

import lshdb
from lshdb.cli.dedupe_job.keep_policy import KeepPolicy
from lshdb.cli.dedupe_job.references import ReferenceIndex, StoredItem
from lshdb.cli.dedupe_job.scoring import Scoring
from lshdb.cli.input_files import (
    add_error_locations,
    make_id_locator,
    read_with_progress,
    unzip_batches,
)
from lshdb.cli.output_files import DatasetOutput
from lshdb.cli.terminal import show_status
from lshdb.formats.base import BATCH_RECORDS, Id
from lshdb.formats.dataset import DatasetReader, InputBatch, Marks
from lshdb.formats.sort_keys import SortKeys, argsort_keys, compute_length_keys, make_equal_keys
from lshdb.formats.spool import Spool

# A call to a stored index has a fixed cost, so it gets at least this many batches.
BATCHES_PER_CALL = 16


class LocalDedupeJob:
    def __init__(
        self,
        stack: ExitStack,
        reader: DatasetReader,
        references: Sequence[ReferenceIndex],
        needs_ids: bool,
    ) -> None:
        """`needs_ids` must be true if `iter_removed_ids` or a mark field will be used."""
        #: One byte per record, which is 1 if the record is kept.
        self.keep_mask = bytearray()
        #: The number of records that match an item of a reference index.
        self.known_count = 0
        self._stack = stack
        self._reader = reader
        self._references = references
        self._needs_ids = needs_ids
        self._ids = stack.enter_context(Spool())
        self._stored_items = stack.enter_context(Spool())
        self._dropped_numbers = array("q")
        self._originals = array("q")  # A record number, or ~index into `_stored_items`.
        self._scores = array("d")

    def find_duplicates(self, scoring: Scoring, policy: KeepPolicy) -> None:
        order = policy.make_field_order(self._reader)
        batches = read_with_progress(
            self._reader, "reading", with_meta=False, sort_field=policy.field
        )
        key_arrays = [make_equal_keys(0)]

        def collect_keys(batch: InputBatch) -> InputBatch:
            keys = order.compute_keys(batch) if order else compute_length_keys(batch.values)
            key_arrays.append(keys)
            return batch

        with add_error_locations(self._locate_error):
            if policy.name == "first":
                columns = unzip_batches(self._remove_known_records(batches, scoring), 2)
            else:
                records = self._remove_known_records(map(collect_keys, batches), scoring)
                columns = self._sort_records(records, key_arrays)
            for dropped_number, kept_number, score in scoring.find_duplicates(*columns):
                self._drop_record(dropped_number, kept_number, score)
        self._ids.finish()
        self._stored_items.finish()

    def iter_removals(self) -> Iterator[tuple[int, int | StoredItem, float]]:
        """Yield the number of each dropped record, in input order, its original and the score."""
        for index in np.argsort(self._dropped_numbers).data:
            number = self._originals[index]
            original = number if number >= 0 else StoredItem(*self._stored_items[~number])
            yield self._dropped_numbers[index], original, self._scores[index]

    def iter_removed_ids(self) -> Iterator[tuple[Id, Id, float]]:
        """Like `iter_removals`, with the ids that the records have in the input or the database."""
        for number, original, score in self.iter_removals():
            kept_id = original.id if isinstance(original, StoredItem) else self._ids[original]
            yield self._ids[number], kept_id, score

    def write_output(self, output: DatasetOutput, mark_field: str | None) -> None:
        marks = None
        if mark_field:
            original_ids = self._stack.enter_context(Spool())
            for removals in batched(self.iter_removed_ids(), BATCH_RECORDS, strict=False):
                original_ids.extend(kept_id for _, kept_id, _ in removals)
            original_ids.finish()
            marks = Marks.create(mark_field, original_ids, self._reader.peek_first_batch())
        self._reader.write_kept_records(
            self.keep_mask, output.path, as_directory=output.is_directory, marks=marks
        )

    def fetch_items(self, keys: set[int | StoredItem]) -> dict[int | StoredItem, lshdb.Item]:
        """Return a few records, by number, and stored items."""
        items: dict[int | StoredItem, lshdb.Item] = {
            key: self._references[key.reference_index].index[key.id]
            for key in keys
            if isinstance(key, StoredItem)
        }
        numbers = [key for key in keys if isinstance(key, int)]
        for number, batch, row in self._find_records(numbers, with_meta=True):
            items[number] = lshdb.Item(batch.ids[row], batch.values[row], batch.metas[row])
        return items

    def store_kept_records(self, destination: ReferenceIndex) -> None:
        with show_status("storing"), add_error_locations(make_id_locator(self._reader)):
            for numbers, group in _group_batches(self._reader.read_batches(), BATCHES_PER_CALL):
                mask = bytes(self.keep_mask[numbers.start : numbers.stop])
                destination.store_records(group, numbers, mask)

    def _remove_known_records(
        self, batches: Iterator[InputBatch], scoring: Scoring
    ) -> Iterator[tuple[Sequence[int], Any]]:
        """Yield the numbers and values of the records that match no reference index."""
        group_size = BATCHES_PER_CALL if self._references else 1
        for group_numbers, group in _group_batches(batches, group_size, self._references):
            self.keep_mask += b"\1" * len(group_numbers)
            if self._needs_ids:
                self._ids.extend(chain.from_iterable(batch.ids for batch in group))
            numbers: Sequence[int] = group_numbers
            values = group[0].values
            if len(group) > 1:
                values = list(chain.from_iterable(batch.values for batch in group))
            for reference_index in range(len(self._references)):
                is_new = self._match_reference(reference_index, numbers, values, scoring)
                numbers, values = list(compress(numbers, is_new)), list(compress(values, is_new))
            yield numbers, values

    def _match_reference(
        self, reference_index: int, numbers: Sequence[int], values: Any, scoring: Scoring
    ) -> list[bool]:
        """Drop the records that match one reference index; return a mask of the others."""
        reference = self._references[reference_index]
        try:
            matches = reference.find_best_matches(values, scoring.threshold, scoring.spec.recall)
        except lshdb.Error as error:
            error.id = None if error.row is None else numbers[error.row]
            raise
        hits = [(number, hit) for number, hit in zip(numbers, matches, strict=True) if hit]
        for stored_index, (number, hit) in enumerate(hits, len(self._stored_items)):
            self._drop_record(number, ~stored_index, hit.score)
        self._stored_items.extend((reference_index, hit.id) for _, hit in hits)
        self.known_count += len(hits)
        return [hit is None for hit in matches]

    def _sort_records(
        self, records: Iterable[tuple[Sequence[int], Any]], key_arrays: list[SortKeys]
    ) -> list[Iterator[Any]]:
        """Return the numbers and the values, sorted by the keys that reading `records` collects."""
        numbers, values = array("q"), self._stack.enter_context(Spool())
        for batch_numbers, batch_values in records:
            numbers.extend(batch_numbers)
            values.extend(batch_values)
        values.finish()
        order = argsort_keys(np.concatenate(key_arrays)[np.asarray(numbers)]).data
        return [map(numbers.__getitem__, order), map(values.__getitem__, order)]

    def _drop_record(self, number: int, original: int, score: float) -> None:
        self.keep_mask[number] = False
        self._dropped_numbers.append(number)
        self._originals.append(original)
        self._scores.append(score)

    def _locate_error(self, error: lshdb.Error) -> list[str]:
        numbers = [error.id] if isinstance(error.id, int) else []
        return [batch.describe_row(row) for _, batch, row in self._find_records(numbers, False)]

    def _find_records(
        self, numbers: list[int], with_meta: bool
    ) -> Iterator[tuple[int, InputBatch, int]]:
        """Read the input again, up to the last of `numbers`; yield each with its batch and row."""
        pending, start_number = sorted(numbers, reverse=True), 0
        batches = self._reader.read_batches(with_meta=with_meta) if pending else iter(())
        while pending:
            batch = next(batches)
            while pending and pending[-1] < start_number + len(batch.ids):
                number = pending.pop()
                yield number, batch, number - start_number
            start_number += len(batch.ids)


def _group_batches(
    batches: Iterator[InputBatch], min_batch_count: int, references: Sequence[ReferenceIndex] = ()
) -> Iterator[tuple[range, list[InputBatch]]]:
    """Yield groups of batches, with their record numbers, large enough for every reference."""
    end_number = 0
    while group := list(islice(batches, min_batch_count)):
        record_count = sum(len(batch.ids) for batch in group)
        min_count = max((one.get_min_call_size(end_number) for one in references), default=0)
        while record_count < min_count and (batch := next(batches, None)):
            group.append(batch)
            record_count += len(batch.ids)
        yield range(end_number, end_number := end_number + record_count), group
