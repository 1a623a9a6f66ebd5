"""The segment builders that write the core columns of a merge's output from its inputs."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import batched, groupby

import numpy as np

from lshdb.common.arrays import Flags, Ints, Keys, Words
from lshdb.common.kernel_abi import CORE_COLUMNS, HEADERS, POSTING_BYTES
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step
from lshdb.storage.columns import Column, count_records_per_block, pack_records
from lshdb.storage.header_compression import SymbolTableTrainer, pack_headers
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.postings import get_rows
from lshdb.storage.segments import Segment, SegmentState

# A table with more postings than this is merged in slices, so that no step grows with the index.
SLICE_POSTINGS = 1 << 19
# One step reuses or copies this many item blocks.
STEP_BLOCKS = 64
# Blocks are reused in aligned groups of this size, because each gap ends in a partly filled block.
_REUSE_GROUP_BLOCKS = 4
_MAX_POSTING = np.uint64(2**64 - 1)
# The metadata key that counts, for each input, the postings consumed for an unfinished table.
_CURSORS_KEY = "cursors"

# A block of an input: the input's index, the block's index, and whether the output reuses it.
type _InputBlock = tuple[int, int, bool]


def _find_reusable_blocks(column: Column, retained: Flags) -> list[bool]:
    group_starts = column.row_offsets[:-1:_REUSE_GROUP_BLOCKS]
    is_intact = np.logical_and.reduceat(retained, group_starts).repeat(_REUSE_GROUP_BLOCKS)
    reusable: list[bool] = is_intact[: len(column.block_ids)].tolist()
    return reusable


class ItemMerger(SegmentBuilder):
    """Concatenates the retained headers or values of the inputs, as `field` selects.

    Where `may_reuse` allows it for an input, its blocks with only retained rows are not copied.
    """

    def __init__(
        self,
        field: int,
        states: Sequence[SegmentState],
        retained: Sequence[Flags],
        may_reuse: Sequence[bool],
    ) -> None:
        self._field, self._name = field, CORE_COLUMNS[field - HEADERS]
        self.columns = (self._name,)
        self._states, self._retained, self._may_reuse = states, retained, may_reuse
        self._input_columns = [state.segment.columns[self._name] for state in states]
        self._trainer = SymbolTableTrainer()

    @property
    def version(self) -> tuple[int, int, int, Sequence[bool]]:
        return 1, STEP_BLOCKS, _REUSE_GROUP_BLOCKS, self._may_reuse

    @cached_property
    def _reader(self) -> MultiSegmentReader:
        return MultiSegmentReader.from_states(self._states)

    def _iter_blocks(self) -> Iterator[_InputBlock]:
        for index, column in enumerate(self._input_columns):
            reusable = [False] * len(column.block_ids)
            if self._may_reuse[index]:
                reusable = _find_reusable_blocks(column, self._retained[index])
            yield from ((index, *block) for block in enumerate(reusable))

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        for blocks in batched(self._iter_blocks(), STEP_BLOCKS, strict=False):
            yield Step(0, partial(self._merge_blocks, build, blocks))

    def _merge_blocks(self, build: SegmentBuild, blocks: Sequence[_InputBlock]) -> None:
        for is_reused, run in groupby(blocks, lambda block: block[2]):
            copied_rows = []
            for index, group in groupby(run, lambda block: block[0]):
                block_indices, column = [block[1] for block in group], self._input_columns[index]
                start, end = block_indices[0], block_indices[-1] + 1
                if is_reused:
                    build.append_column(self._name, column.slice_blocks(start, end))
                else:
                    start_row, end_row = column.row_offsets[[start, end]]
                    start_global_row = start_row + sum(map(len, self._retained[:index]))
                    rows = np.flatnonzero(self._retained[index][start_row:end_row])
                    copied_rows.append(start_global_row + rows)
            if copied_rows:
                self._copy_rows(build, np.concatenate(copied_rows))

    def _copy_rows(self, build: SegmentBuild, global_rows: Ints) -> None:
        width = self._input_columns[0].width
        for chunk in self._reader.split_rows(self._field, global_rows):
            records = self._reader.read_records(self._field, chunk)
            if self._field == HEADERS:
                packed = pack_headers(records, self._trainer.select_table(records))
            else:
                packed = pack_records(records, width, compress=True)
            build.append_blocks(self._name, packed, width)


class TableMerger(SegmentBuilder):
    """Merges the sorted tables of the inputs, so that no item is hashed again."""

    columns = ("ids", "postings")

    def __init__(self, segments: Sequence[Segment], retained: Sequence[Flags]) -> None:
        self._segments, self._retained = segments, retained
        self._base_rows = np.cumsum([0, *map(len, retained)], dtype=np.uint64)
        self._input_row_count = int(self._base_rows[-1])

    @property
    def version(self) -> tuple[int, int]:
        return 1, SLICE_POSTINGS

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        row_count = build.segment.row_count
        # Lookups find the block of a posting fastest if all blocks are full.
        block_postings = count_records_per_block(POSTING_BYTES)
        slice_postings = SLICE_POSTINGS // block_postings * block_postings or SLICE_POSTINGS
        for name in self.columns:
            tables = range(self._segments[0].columns[name].row_count // self._segments[0].row_count)
            if self._input_row_count <= SLICE_POSTINGS:
                for group in batched(tables, SLICE_POSTINGS // self._input_row_count, strict=False):
                    yield Step(0, partial(self._merge_tables, build, name, group[0], len(group)))
                continue
            for table in tables:
                for start in range(0, row_count, slice_postings):
                    end = min(start + slice_postings, row_count)
                    yield Step(0, partial(self._merge_slice, build, name, table, start, end))

    def _read_postings(self, name: str, input_index: int, start: int, end: int) -> Words:
        """Return postings of one input, with rows numbered across all inputs."""
        postings: Words = self._segments[input_index].columns[name].to_array(np.uint64, start, end)
        postings += self._base_rows[input_index]
        return postings

    @cached_property
    def _row_mapping(self) -> tuple[Flags, Keys] | None:
        """For each input row, whether it is retained and how many earlier rows are not."""
        retained = np.concatenate(self._retained)
        return None if retained.all() else (retained, np.cumsum(~retained, dtype=np.uint32))

    def _filter_postings(self, postings: Words) -> Words:
        if self._row_mapping is None:
            return postings
        return postings[self._row_mapping[0].take(get_rows(postings))]

    def _write_postings(self, build: SegmentBuild, name: str, postings: Words) -> None:
        if self._row_mapping is not None:
            postings -= self._row_mapping[1].take(get_rows(postings))
        build.append_array(name, postings)

    def _merge_tables(self, build: SegmentBuild, name: str, first_table: int, count: int) -> None:
        runs = [
            self._read_postings(name, index, first_table * size, (first_table + count) * size)
            for index, size in enumerate(map(len, self._retained))
        ]
        merged = np.concatenate([run.reshape(count, -1) for run in runs], axis=1)
        merged.sort()
        self._write_postings(build, name, self._filter_postings(merged.reshape(-1)))

    def _merge_slice(
        self, build: SegmentBuild, name: str, table: int, start: int, end: int
    ) -> None:
        """Write the postings `start:end` of an output table."""
        output = build.segment
        cursors = output.metadata.pop(_CURSORS_KEY, [0] * len(self._segments))
        chunks, missing_count = [], end - start
        while missing_count:
            fraction = min(
                missing_count / output.row_count, 2 * SLICE_POSTINGS / self._input_row_count
            )
            chunks.append(self._take_postings(name, table, cursors, fraction, missing_count))
            missing_count -= len(chunks[-1])
        if end < output.row_count:
            output.metadata[_CURSORS_KEY] = cursors
        self._write_postings(build, name, np.concatenate(chunks))

    def _take_postings(
        self, name: str, table: int, cursors: list[int], fraction: float, max_count: int
    ) -> Words:
        """Read about `fraction` of each input's table, and advance `cursors` past the result.

        The result is the retained postings up to a bound that every input's window has reached.
        """
        windows, bound = [], _MAX_POSTING
        for index, size in enumerate(map(len, self._retained)):
            # The surplus keeps a small input, whose keys are unevenly spaced, from setting `bound`.
            end = min(size, cursors[index] + int(fraction * size) + SLICE_POSTINGS // 64 + 1)
            offset = table * size
            windows.append(self._read_postings(name, index, offset + cursors[index], offset + end))
            if end < size:
                bound = min(bound, windows[-1][-1])
        merged = np.concatenate([run[: run.searchsorted(bound, "right")] for run in windows])
        merged.sort()
        merged = self._filter_postings(merged)
        if len(merged) > max_count:
            merged, bound = merged[:max_count], merged[max_count - 1]
        for index, window in enumerate(windows):
            cursors[index] += int(window.searchsorted(bound, "right"))
        return merged
