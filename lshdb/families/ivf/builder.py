"""Training a segment: its transform, centroids, inverted lists and calibration."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import numpy as np

from lshdb.common.arrays import Bytes, Ints, Vectors
from lshdb.common.kernel_abi import VALUES
from lshdb.common.thread_pool import map_ordered
from lshdb.families.ivf import kmeans
from lshdb.families.ivf.calibration import QUERY_RANGES, Calibration
from lshdb.families.ivf.inverted_lists import (
    ListLayout,
    encode_rows,
    find_invalid_columns,
    split_rows,
)
from lshdb.families.ivf.probe_parameters import CALIBRATION, DEPTHS, REDUCED_MARGINS, SHORT_RADIUS
from lshdb.families.ivf.reader import (
    BASIS,
    CENTROIDS,
    CODES,
    SIZES,
    SPREADS,
    IvfSegment,
    load_transform,
    read_matrix,
)
from lshdb.families.ivf.transform import (
    CENTRE,
    PROJECTED_DIM,
    UNIT,
    VectorTransform,
    draw_uniform,
    get_max_projected_dim,
    get_sample_size,
)
from lshdb.kernels.ivf.quantized_scan import QuantizedQueries, scan_quantized
from lshdb.kernels.ivf.quantized_vectors import CENTROID_LEVELS
from lshdb.kernels.vectors.exact_scan import scan_segment
from lshdb.kernels.vectors.metrics import COSINE, DOT
from lshdb.kernels.vectors.projection import PANEL
from lshdb.kernels.vectors.scoring import QueryBatch, create_batch, sort_heaps
from lshdb.kinds.vectors import VectorKind
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step, split_steps
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment

# Fewer rows than this are scanned about as fast, and leave too few to hold out.
MIN_TRAINING_ROWS = 1024
KMEANS_ITERATIONS = 5
# Work is counted in the bytes that a merge writes in the same time, about 60 a microsecond.
_PRODUCTS_PER_BYTE = 1000
_HELD_OUT_ROWS = 1024
_SAMPLE_ROWS_PER_LIST = 64
_SAMPLE_BYTES = 32 << 20
_CHUNK_QUERIES = 256
# An encoding step reads and rewrites all neighbours, so it is this much longer than other steps.
_LONG_STEP_FACTOR = 4
# The scratch columns.
_SAMPLE, _TRIAL_CENTROIDS, _LIST_KEYS, _ROW_CODES = "sample", "trial_centroids", "keys", "row_codes"
_SLOTS, _NEIGHBOUR_ROWS, _NEIGHBOUR_SCORES = "slots", "neighbour_rows", "neighbour_scores"


class IvfBuilder(SegmentBuilder):
    columns = CODES, BASIS, CENTROIDS, SIZES, SPREADS
    scratch_columns = (
        *(_SAMPLE, _TRIAL_CENTROIDS, _LIST_KEYS, _ROW_CODES),
        *(_SLOTS, _NEIGHBOUR_ROWS, _NEIGHBOUR_SCORES),
    )
    metadata_keys = CENTRE, UNIT, PROJECTED_DIM, CALIBRATION, SHORT_RADIUS, REDUCED_MARGINS

    def __init__(self, kind: VectorKind) -> None:
        self._kind = kind
        products = 2 * (kind.dim + 16) * (get_max_projected_dim(kind.dim) + _HELD_OUT_ROWS)
        self.work_per_row = 60 + products // _PRODUCTS_PER_BYTE

    @property
    def version(self) -> Any:
        return KMEANS_ITERATIONS, _LONG_STEP_FACTOR

    def should_build(self, segment: Segment) -> bool:
        return segment.row_count >= MIN_TRAINING_ROWS

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        return _Training(build, self._kind).iter_steps()

    def verify(self, reader: MultiSegmentReader) -> list[str]:
        return find_invalid_columns(reader, self._kind)


class _Training:
    """The steps for one segment. They pass state only through its columns and metadata."""

    def __init__(self, build: SegmentBuild, kind: VectorKind) -> None:
        self._build, self._kind, self._segment = build, kind, build.segment
        self._row_count = build.segment.row_count
        self._list_count = kmeans.choose_list_count(self._row_count)
        self._held_out_count = max(1, min(_HELD_OUT_ROWS, self._row_count // 4))
        self._depths = [depth for depth in DEPTHS if depth < self._row_count]

    def iter_steps(self) -> Iterator[Step]:
        dim, row_count, list_count = self._kind.dim, self._row_count, self._list_count
        products = 10 * min(row_count, get_sample_size(dim)) * dim * get_max_projected_dim(dim)
        yield Step(products // _PRODUCTS_PER_BYTE, self._train_transform)
        projected_dim = self._segment.metadata[PROJECTED_DIM]
        sample_size = min(
            _SAMPLE_ROWS_PER_LIST * list_count,
            _SAMPLE_BYTES // projected_dim,
            # Two thirds of the rows place centroids about as well as all, if that leaves enough.
            max(2 * row_count // 3, _SAMPLE_ROWS_PER_LIST // 2 * list_count),
            row_count - self._held_out_count,
        )
        # A sampled row may be the first to touch its block, and pay for its checksum.
        checksum_work = min(1000, 2 * row_count * self._kind.value_bytes // sample_size // 100)
        sample_work = 10 + checksum_work + dim * projected_dim // _PRODUCTS_PER_BYTE
        yield from split_steps(sample_size, sample_work, self._quantize_sample)
        routing_work = (projected_dim + 64) * list_count // (4 * _PRODUCTS_PER_BYTE)
        for _ in range(KMEANS_ITERATIONS):
            yield Step(sample_size * (routing_work + 3), self._update_centroids)
        products = (dim + 16) * (projected_dim + self._held_out_count)
        encoding_work = 40 + 2 * routing_work + products // _PRODUCTS_PER_BYTE
        for step in split_steps(row_count, encoding_work // _LONG_STEP_FACTOR, self._encode_rows):
            yield step._replace(work=step.work * _LONG_STEP_FACTOR)
        yield Step(row_count * (20 + projected_dim // 4), self._write_lists)
        for depth in self._depths:
            work = row_count * self._held_out_count * projected_dim // (4 * _PRODUCTS_PER_BYTE)
            yield Step(work, partial(self._calibrate_depth, depth))

    def _get_shuffled_rows(self, start: int, end: int) -> Ints:
        """Return a slice of a permutation in which every run is spread over the segment."""
        row_count = self._row_count
        stride = round(row_count * (math.sqrt(5) - 1) / 2)
        while math.gcd(stride, row_count) > 1:
            stride += 1
        return (np.arange(start, end) * stride + self._kind.spec.seed % row_count) % row_count

    def _get_sample_rows(self, start: int, end: int) -> Ints:
        return self._get_shuffled_rows(self._held_out_count + start, self._held_out_count + end)

    def _read_vectors(self, rows: Ints) -> Vectors:
        return self._kind.prepare_values(self._build.reader.read_records(VALUES, rows))

    @cached_property
    def _transform(self) -> VectorTransform:
        return load_transform(self._segment, self._kind.metric)

    @cached_property
    def _sample(self) -> Bytes:
        return read_matrix(self._segment, _SAMPLE, np.uint8)

    @cached_property
    def _held_out_rows(self) -> Ints:
        return np.sort(self._get_shuffled_rows(0, self._held_out_count))

    @cached_property
    def _queries(self) -> Vectors:
        vectors = self._read_vectors(self._held_out_rows)
        if self._kind.metric != DOT or (count := len(vectors) // QUERY_RANGES) == 0:
            return vectors
        # Queries by dot product are seldom like the items, so three of the ranges are synthetic.
        a, b, c, d = (vectors[start::QUERY_RANGES][:count] for start in range(QUERY_RANGES))
        noise = draw_uniform(np.random.PCG64(self._kind.spec.seed).jumped(), count, self._kind.dim)
        return np.concatenate((a, -b, c / 2 - d[::-1] / 2, noise))

    @cached_property
    def _quantized_queries(self) -> Bytes:
        projection = self._transform.project_vectors(self._queries)
        return self._transform.quantize_projection(projection, CENTROID_LEVELS)

    def _train_transform(self) -> None:
        kind = self._kind
        sample_size = min(get_sample_size(kind.dim), self._row_count - self._held_out_count)
        sample = self._read_vectors(self._get_sample_rows(0, sample_size))
        transform = VectorTransform.train(sample, kind.metric, self._row_count, kind.spec.seed)
        self._build.replace_array(BASIS, transform.panels.reshape(-1, PANEL))
        self._segment.metadata.update(transform.to_metadata())

    def _quantize_sample(self, start: int, end: int) -> None:
        transform = self._transform

        def quantize_chunk(rows: Ints) -> Bytes:
            return transform.quantize_projection(
                transform.project_vectors(self._read_vectors(rows))
            )

        chunks = split_rows(self._get_sample_rows(start, end), self._kind.dim)
        with closing(map_ordered(quantize_chunk, chunks)) as results:
            self._build.append_array(_SAMPLE, np.concatenate(list(results)))

    def _update_centroids(self) -> None:
        projected_dim = self._transform.projected_dim
        if _TRIAL_CENTROIDS in self._segment.columns:
            centroids = read_matrix(self._segment, _TRIAL_CENTROIDS, np.uint8)
        else:
            centroids = kmeans.initialize_centroids(self._sample, self._list_count, projected_dim)
        centroids = kmeans.update_centroids(self._sample, centroids, projected_dim)
        self._build.replace_array(_TRIAL_CENTROIDS, centroids)

    def _load_neighbours(self) -> QueryBatch:
        """Return the exact neighbours of the queries, among the rows that are encoded so far."""
        batch = create_batch(self._queries, self._kind.create_options(self._depths[-1] + 1))
        if _NEIGHBOUR_ROWS in self._segment.columns:
            batch.heap_rows[:] = read_matrix(self._segment, _NEIGHBOUR_ROWS, np.int64)
            batch.heap_scores[:] = read_matrix(self._segment, _NEIGHBOUR_SCORES, np.float64)
        return batch

    def _encode_rows(self, start_row: int, end_row: int) -> None:
        build, rows = self._build, range(start_row, end_row)
        centroids = read_matrix(self._segment, _TRIAL_CENTROIDS, np.uint8)
        encoded = encode_rows(build.reader, rows, self._kind, self._transform, centroids)
        build.append_array(_LIST_KEYS, encoded.list_keys)
        build.append_array(_ROW_CODES, encoded.codes)
        neighbours = self._load_neighbours()
        push_rows = partial(self._push_rows, neighbours, rows, encoded.quantized)
        list(map_ordered(push_rows, range(0, len(self._queries), _CHUNK_QUERIES)))
        build.replace_array(_NEIGHBOUR_ROWS, neighbours.heap_rows)
        build.replace_array(_NEIGHBOUR_SCORES, neighbours.heap_scores)

    def _push_rows(
        self, neighbours: QueryBatch, rows: range, items: Bytes, first_query: int
    ) -> None:
        """Push `rows`, quantized as `items`, on the heaps of one chunk of the queries."""
        chunk, reader = slice(first_query, first_query + _CHUNK_QUERIES), self._build.reader
        batch = neighbours._replace(
            queries=neighbours.queries[chunk],
            heap_rows=neighbours.heap_rows[chunk],
            heap_scores=neighbours.heap_scores[chunk],
            counts=neighbours.counts.copy(),
        )
        if self._kind.metric != DOT:
            vectors, transform = self._quantized_queries[chunk], self._transform
            interleaved = kmeans.interleave_centroids(vectors, transform.projected_dim)
            queries = QuantizedQueries(vectors, interleaved, transform.unit)
            rows = rows[scan_quantized(batch, queries, items, rows.start, reader.segment_table) :]
        if rows:
            mask = np.zeros(self._row_count, np.bool_)
            mask[rows.start : rows.stop] = True
            reader, query_indices = reader.restrict_rows(mask), np.arange(len(batch.queries))
            min_tiled_queries = self._kind.get_min_tiled_queries(len(rows))
            scan_segment(batch, query_indices, min_tiled_queries, reader.segment_table, 0)

    def _write_lists(self) -> None:
        build, segment = self._build, self._segment
        list_keys = read_matrix(segment, _LIST_KEYS, np.uint32)
        layout = ListLayout(list_keys, self._list_count, self._kind.metric)
        for groups in layout.iter_groups(read_matrix(segment, _ROW_CODES, np.uint32)):
            build.append_array(CODES, groups)
        build.replace_array(CENTROIDS, read_matrix(segment, _TRIAL_CENTROIDS, np.uint8))
        build.replace_array(SIZES, layout.sizes)
        build.replace_array(SPREADS, layout.spreads)
        build.replace_array(_SLOTS, layout.slots)

    def _calibrate_depth(self, depth: int) -> None:
        kind, metadata, shape = self._kind, self._segment.metadata, (len(self._queries), -1)
        _, rows, scores, _, _ = sort_heaps(self._load_neighbours(), 0)
        rows, scores = rows.reshape(shape), scores.reshape(shape)
        if kind.metric != DOT:  # Move each query's own row to the end.
            order = np.argsort(rows == self._held_out_rows[:, None], axis=1, kind="stable")
            rows = np.take_along_axis(rows, order, axis=1)
        slots = read_matrix(self._segment, _SLOTS, np.uint32)[rows[:, :depth]].astype(np.int64)
        ivf, segments = IvfSegment(self._segment, kind.metric), self._build.reader.segment_table
        calibration = Calibration(kind, ivf, segments, self._queries, slots)
        if kind.metric == DOT:
            level = calibration.calibrate_dot_products()
        else:
            # A quarter of the held-out items have their tenth neighbour within the short radius.
            tenth_scores = scores[:, min(10, scores.shape[1] - 1)]
            radii = 2 - 2 * tenth_scores if kind.metric == COSINE else tenth_scores * tenth_scores
            short_radius = float(np.sort(radii)[len(radii) // 4]) / ivf.fields.unit**2
            metadata[SHORT_RADIUS] = min(short_radius, 1e8)
            level, reduced_margins = calibration.calibrate_distances(metadata[SHORT_RADIUS])
            metadata[REDUCED_MARGINS] = [*metadata.get(REDUCED_MARGINS, ()), reduced_margins]
        metadata[CALIBRATION] = [*metadata.get(CALIBRATION, ()), level]
