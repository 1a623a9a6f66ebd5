"""Segment builders, which add columns to a segment, and the runner that can pause between steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import msgpack
from numpy.typing import NDArray

from lshdb.storage.columns import (
    Column,
    ColumnFactory,
    PackedBlocks,
    concatenate_columns,
    count_records_per_block,
)
from lshdb.storage.multi_segment_reader import MultiSegmentReader, get_chunk_blocks
from lshdb.storage.segments import Segment, SegmentState

# `split_steps` puts about this much work in one step.
STEP_WORK = 4 << 20


class Step(NamedTuple):
    """`work` is the cost of `run`, apart from its writes, in bytes written in the same time."""

    work: int
    run: Callable[[], None]


class Checkpoint(NamedTuple):
    """The first step that has not run."""

    builder_index: int = 0
    step_index: int = 0


def split_steps(
    count: int, work_per_unit: int, run: Callable[[int, int], None], multiple: int = 1
) -> Iterator[Step]:
    """Cover `range(count)` with calls of `run(start, end)`; `start` is a multiple of `multiple`."""
    size = multiple * max(1, STEP_WORK // max(1, work_per_unit * multiple))
    for start in range(0, count, size):
        end = min(start + size, count)
        yield Step((end - start) * work_per_unit, partial(run, start, end))


class SegmentBuild:
    """A segment under construction. Each write is visible in `segment.columns` at once."""

    def __init__(self, segment: Segment, get_factory: Callable[[str], ColumnFactory]) -> None:
        self.segment = segment
        self._get_factory = get_factory

    @cached_property
    def reader(self) -> MultiSegmentReader:
        """A reader of all rows of the segment, including deleted ones."""
        return MultiSegmentReader.from_states([SegmentState(self.segment)])

    def append_column(self, name: str, column: Column) -> None:
        """Append the blocks of `column` by reference."""
        existing = self.segment.columns.get(name)
        self.segment.columns[name] = concatenate_columns([existing, column]) if existing else column

    def append_array(self, name: str, array: NDArray[Any]) -> None:
        """Append one fixed-width record for each index of the first axis of `array`."""
        self.append_column(name, self._get_factory(name).write_array(array))

    def append_blocks(self, name: str, blocks: PackedBlocks, width: int = 0) -> None:
        """Append records of `width` bytes, or of variable length if `width` is 0."""
        self.append_column(name, self._get_factory(name).write_blocks(blocks, width))

    def replace_array(self, name: str, array: NDArray[Any]) -> None:
        self.segment.columns[name] = self._get_factory(name).write_array(array)


class SegmentBuilder(ABC):
    """Computes some columns of a segment from its items and the columns of earlier builders.

    The result must not depend on the CPU, the thread count or where a merge paused. Searches must
    also work on a segment without these columns, such as the write buffer.
    """

    #: The columns that this builder writes. It also owns "name/suffix" for each name listed.
    columns: tuple[str, ...]
    #: Columns that only pass data between steps. They are removed after the last step.
    scratch_columns: tuple[str, ...] = ()
    #: The keys of `Segment.metadata` that this builder writes.
    metadata_keys: tuple[str, ...] = ()
    #: The approximate sum of `Step.work` per row, for the merge policy.
    work_per_row = 0

    @property
    def version(self) -> Any:
        """A msgpack value that changes whenever the sequence or the output of the steps does.

        An unfinished merge that was started under another version is restarted.
        """
        return 1

    def should_build(self, segment: Segment) -> bool:
        """Return whether the columns are worthwhile. Only the core columns may be inspected."""
        return True

    @abstractmethod
    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        """Yield all steps, starting with the first, without doing their work.

        A resumed merge, possibly in another process, skips the steps that have run. So steps may
        pass state only through the segment's columns and metadata. The iterator advances after
        the previous step has run, and may read what that wrote.
        """

    def is_built(self, segment: Segment) -> bool:
        return self.columns[0] in segment.columns

    def owns_column(self, name: str) -> bool:
        return name.partition("/")[0] in self.columns

    def build_in_memory(self, segment: Segment) -> Segment:
        """Return a copy of `segment` in which this builder's output is new and on the heap."""
        copy = Segment(
            segment.row_count,
            {name: value for name, value in segment.columns.items() if not self.owns_column(name)},
            {
                key: value
                for key, value in segment.metadata.items()
                if key not in self.metadata_keys
            },
        )
        _run_builder(self, copy, ColumnFactory.in_memory())
        return copy

    def verify(self, reader: MultiSegmentReader) -> list[str]:
        """Return the invalid columns and metadata keys of the only segment of `reader`.

        This builds them again and compares. Override it if that is slow.
        """
        [stored] = reader.segments
        rebuilt = self.build_in_memory(stored)
        invalid_columns = [
            name
            for name in stored.columns | rebuilt.columns
            if name not in stored.columns
            or not stored.columns[name].equals(rebuilt.columns.get(name))
        ]
        return invalid_columns + [
            key
            for key in self.metadata_keys
            if msgpack.packb(stored.metadata.get(key)) != msgpack.packb(rebuilt.metadata.get(key))
        ]


def encode_builder_versions(builders: Sequence[SegmentBuilder]) -> bytes:
    """Return bytes that are equal only if a `Checkpoint` names the same step of `builders`."""
    versions = [(builder.columns, builder.version) for builder in builders]
    encoded: bytes = msgpack.packb(
        [STEP_WORK, count_records_per_block(1), get_chunk_blocks(), versions]
    )
    return encoded


def _run_builder(
    builder: SegmentBuilder,
    segment: Segment,
    factory: ColumnFactory,
    start_step: int = 0,
    should_pause: Callable[[int], bool] | None = None,
) -> int | None:
    """Run steps from `start_step`; return the index of the next step, or None if none is left."""
    # Scratch columns must be stored only if the build can continue in a later transaction.
    scratch = factory if should_pause else ColumnFactory.in_memory()
    build = SegmentBuild(
        segment, lambda name: scratch if name in builder.scratch_columns else factory
    )
    for step_index, step in islice(enumerate(builder.iter_steps(build)), start_step, None):
        if should_pause and should_pause(step.work):
            return step_index
        step.run()
    for name in builder.scratch_columns:
        segment.columns.pop(name, None)
    return None


def run_builders(
    builders: Sequence[SegmentBuilder],
    segment: Segment,
    factory: ColumnFactory,
    start: Checkpoint = Checkpoint(),  # noqa: B008
    should_pause: Callable[[int], bool] | None = None,
) -> Checkpoint | None:
    """Add the output of `builders` to `segment`; return where to resume, or None when finished.

    `should_pause` is called with the work of each step, before the step runs.
    """
    start_step = start.step_index
    for builder_index in range(start.builder_index, len(builders)):
        builder = builders[builder_index]
        if start_step or builder.should_build(segment):
            next_step = _run_builder(builder, segment, factory, start_step, should_pause)
            if next_step is not None:
                return Checkpoint(builder_index, next_step)
        start_step = 0
    return None
