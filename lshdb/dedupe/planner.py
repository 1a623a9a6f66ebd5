"""Chooses the self-join algorithm."""

from typing import Any

import numpy as np

from lshdb.common.kernel_abi import CANDIDATES, VALUES
from lshdb.common.search_types import Probe, SearchParameters, make_search_parameters
from lshdb.common.spec import Spec
from lshdb.dedupe.base import ProbeRows, SelfJoin
from lshdb.dedupe.bucket_join import BucketJoin
from lshdb.dedupe.edge_list_join import EdgeListJoin
from lshdb.dedupe.match_graph import Edges
from lshdb.dedupe.search_join import SearchJoin
from lshdb.errors import InvalidValueError
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.storage.multi_segment_reader import MultiSegmentReader

# If the tables cannot reach the recall, a scan for this many rows is faster than a prefix filter.
MAX_SCANNED_PROBE_ROWS = 2048
# One search costs about as much as scoring this many candidate pairs.
_CANDIDATES_PER_SEARCH = 10
_SAMPLE_SIZE = 32


def make_join_parameters(spec: Spec, threshold: Any, recall: Any) -> SearchParameters:
    parameters = make_search_parameters(spec, None, threshold, recall)
    if parameters.threshold is None:
        raise InvalidValueError(
            f"this {spec.kind} index has no threshold, and finding duplicates needs one; "
            "pass threshold="
        )
    return parameters


def _has_large_buckets(
    algorithm: IndexAlgorithm,
    reader: MultiSegmentReader,
    parameters: SearchParameters,
    ignored_bits: int,
) -> bool:
    kind = algorithm.kind
    values = reader.read_records(VALUES, np.arange(_SAMPLE_SIZE) * reader.row_count // _SAMPLE_SIZE)
    probe = Probe(algorithm.compute_stored_keys(values), ignored_bits)
    counts = kind.score_candidates(
        reader,
        kind.prepare_queries(kind.convert_to_queries(values)),
        parameters._replace(k=1),
        probe,
    ).counts
    return bool(counts[CANDIDATES] > _SAMPLE_SIZE * _CANDIDATES_PER_SEARCH)


def plan_join(
    algorithm: IndexAlgorithm,
    reader: MultiSegmentReader,
    parameters: SearchParameters,
    probe_rows: ProbeRows | None = None,
) -> SelfJoin:
    probe_count = reader.row_count - (probe_rows.start_row if probe_rows else 0)
    if pairs := algorithm.find_all_pairs(reader, parameters, probe_count):
        return EdgeListJoin(algorithm, reader, parameters, probe_rows, Edges(*pairs))
    ignored_bits = algorithm.get_join_ignored_bits(parameters)
    has_few_probe_rows = probe_rows is not None and probe_count <= MAX_SCANNED_PROBE_ROWS
    # At recall 1 both algorithms return the same pairs, so the faster one is chosen.
    exact_parameters = parameters._replace(recall=1.0)
    may_search = reader.row_count and not (has_few_probe_rows or algorithm.kind.scores_sets)
    exact_ignored_bits = algorithm.get_join_ignored_bits(exact_parameters) if may_search else None
    if exact_ignored_bits is not None and _has_large_buckets(
        algorithm, reader, exact_parameters, exact_ignored_bits
    ):
        return SearchJoin(algorithm, reader, exact_parameters, probe_rows)
    if ignored_bits is not None or (algorithm.kind.scores_sets and not has_few_probe_rows):
        return BucketJoin(algorithm, reader, parameters, probe_rows, ignored_bits)
    return SearchJoin(algorithm, reader, parameters, probe_rows)
