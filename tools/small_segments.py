"""Shrinks the storage's thresholds, so that a few items exercise every path of a large index."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

_THRESHOLDS = {
    "lshdb.families.ivf.builder.MIN_TRAINING_ROWS": 8,
    "lshdb.families.ivf.builder.KMEANS_ITERATIONS": 2,
    "lshdb.families.random_projection.builder._MIN_HASHED_ROWS": 24,
    "lshdb.families.random_projection.builder._MIN_HASHED_SCAN_BYTES": 0,
    "lshdb.dedupe.bucket_join.MAX_PAIRS_PER_ROUND": 32,
    "lshdb.dedupe.bucket_join.MAX_STEPS_PER_ROUND": 256,
    "lshdb.dedupe.candidate_lists.MAX_COLD_BUCKET_SIZE": 4,
    "lshdb.dedupe.batch_match.GROUP_BYTES": 4096,
    "lshdb.dedupe.planner.MAX_SCANNED_PROBE_ROWS": 8,
    "lshdb.dedupe.pair_scoring.CHUNK_BYTES": 4096,
    "lshdb.dedupe.search_join.DENSE_MATCH_COUNT": 4,
    "lshdb.dedupe.search_join.MAX_ITEMS_PER_STEP": 16,
    "lshdb.dedupe.search_join.MAX_MATCHES_PER_STEP": 64,
    "lshdb.dedupe.self_join.IDS_PER_CHUNK": 8,
    "lshdb.families.bit_sampling.builder._MIN_PLANE_ROWS": 16,
    "lshdb.kinds.bit_planes._MAX_TILE_ROWS": 512,
    "lshdb.kinds.bit_planes._MIN_SKETCHED_BYTES": 256,
    "lshdb.storage.builders.STEP_WORK": 1024,
    "lshdb.storage.columns.BLOCK_BYTES": 512,
    "lshdb.storage.columns._MIN_COMPRESSED_BYTES": 64,
    "lshdb.storage.header_compression.MIN_HEADER_BYTES": 24,
    "lshdb.storage.header_compression.MIN_STREAM_BYTES": 2048,
    "lshdb.storage.header_compression.MIN_TRAINING_BYTES": 1024,
    "lshdb.storage.header_compression._TRAINING_ROUNDS": 3,
    "lshdb.storage.block_writer.FLUSH_BYTES": 8192,
    "lshdb.storage.multi_segment_reader._CHUNK_BLOCKS": 4,
    "lshdb.write.mutations.WRITE_BUFFER_ROWS": 4,
    "lshdb.write.segment_merger.MIN_REUSE_BYTES": 256,
    "lshdb.write.segment_merger.MIN_REUSE_HEADER_BYTES": 256,
    "lshdb.write.header_patches.MIN_PATCH_ROWS": 2,
    "lshdb.write.header_patches.MIN_INDEXED_PATCH_ROWS": 4,
    "lshdb.write.merge_builders.SLICE_POSTINGS": 100,
    "lshdb.write.merge_builders.STEP_BLOCKS": 6,
    "lshdb.write.merge_policy.MIN_COPY_BYTES": 512,
    "lshdb.write.merge_policy.MIN_REWRITE_PATCHED_ROWS": 24,
    "lshdb.write.merge_policy.ROW_RANGE_BYTES": 1024,
    "lshdb.write.segment_writer.GROUP_POSTINGS": 64,
    "lshdb.write.segment_writer.MAX_HEAP_KEY_BYTES": 4096,
    "lshdb.write.merge_policy.SMALL_SEGMENT_ROWS": 32,
    "lshdb.write.merge_policy.STEP_BYTES": 1024,
    "lshdb.write.merge_policy._MERGE_BYTES_PER_WRITTEN_BYTE": 1,
}


@contextmanager
def small_segments() -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in _THRESHOLDS.items():
            stack.enter_context(patch(name, value))
        yield
