"""Measuring the probe parameters that each recall needs, with items that k-means did not see.

A true neighbour is found if the search scans its list and its estimate falls in the window. Each
held-out query and each of its neighbours gives the margin and the window that this would take, and
the parameters for a recall are quantiles of those.
"""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Floats, Ints, Vectors, get_address
from lshdb.common.kernel_abi import CANDIDATES, IVF_COUNTERS
from lshdb.common.thread_pool import map_ordered
from lshdb.families.ivf.probe_parameters import (
    DEVIATIONS,
    MISS_RATES,
    SPREAD_WEIGHT,
    compute_distance_ratios,
    get_min_scanned_codes,
)
from lshdb.families.ivf.reader import IvfSegment
from lshdb.kernels.ivf.plan import PLAN_LAYOUT, ProbeParameters, TrialFields
from lshdb.kernels.ivf.residual_codes import GROUP_SIZE
from lshdb.kernels.ivf.search import estimate_code_distances, search_index
from lshdb.kernels.vectors.plans import pack_request
from lshdb.kinds.vectors import VectorKind

# Scanning a list costs more than reranking an item, so the lists may cause most of the misses.
_WINDOW_FRACTION = 0.2
#: The queries are cut into this many ranges, and the hardest sets the parameters. That covers drift
#: within the segment, and on uniform data it is a margin of about two standard errors.
QUERY_RANGES = 4
_CHUNK_QUERIES = 128


class _Trials(NamedTuple):
    """Each array is [query, 1]."""

    reference_distances: Floats
    kth_estimates: Floats
    margin_scales: Floats
    mean_code_count: int


def _find_quantile(requirements: Floats, miss_rate: float) -> float:
    """Return the least value that covers all but `miss_rate` of each range's requirements."""
    ranges = np.array_split(requirements, min(QUERY_RANGES, len(requirements)))
    quantiles = (np.sort(each, axis=None)[-1 - int(miss_rate * each.size)] for each in ranges)
    return max(0.0, *map(float, quantiles))


def _find_margins(requirements: Floats) -> list[float]:
    return [_find_quantile(requirements, (1 - _WINDOW_FRACTION) * rate) for rate in MISS_RATES]


class Calibration:
    """One value of k. `slots` are those of the queries' true neighbours: [query, rank, copy]."""

    def __init__(
        self, kind: VectorKind, ivf: IvfSegment, segments: Ints, queries: Vectors, slots: Ints
    ) -> None:
        self._kind, self._ivf, self._segments, self._queries = kind, ivf, segments, queries
        self._k, self._slots = slots.shape[1], slots.reshape(len(queries), -1)
        self._list_ids = ivf.list_starts.searchsorted(self._slots // GROUP_SIZE, "right") - 1
        self._min_scanned_codes = get_min_scanned_codes(ivf.row_count, self._k)
        starts = range(0, len(queries), _CHUNK_QUERIES)
        self._chunks = [slice(start, start + _CHUNK_QUERIES) for start in starts]

    def _create_plans(self, parameters: ProbeParameters, trials: int = 0) -> bytes:
        fields = PLAN_LAYOUT.pack(self._ivf.fields, parameters, TrialFields(trials))
        return PLAN_LAYOUT.join([(0, 0, fields)])

    def _estimate_neighbours(self, parameters: ProbeParameters) -> Floats:
        """Return the result of `estimate_code_distances` as [quantity, query, rank, copy]."""
        plans, metric = self._create_plans(parameters), self._kind.metric

        def estimate_chunk(chunk: slice) -> Vectors:
            codes = self._list_ids[chunk], self._slots[chunk]
            return estimate_code_distances(self._queries[chunk], metric, plans, *codes)

        with closing(map_ordered(estimate_chunk, self._chunks)) as results:
            values = np.concatenate(list(results), axis=1, dtype=np.float64)
        return values.reshape(3, len(self._queries), self._k, 2)

    def _run_trials(self, parameters: ProbeParameters, k: int, min_limits: Floats) -> _Trials:
        records = np.repeat(min_limits.astype(np.float32)[:, None], 3, axis=1)
        options = self._kind.create_options(k, counters=IVF_COUNTERS)

        def search_chunk(chunk: slice) -> int:
            plans = self._create_plans(parameters, get_address(records[chunk]))
            request = pack_request(options, self._kind.dim, self._segments, plans)
            _, _, result = search_index(request, self._queries[chunk].tobytes())
            assert result is not None
            return int(result[3][CANDIDATES])

        with closing(map_ordered(search_chunk, self._chunks)) as code_counts:
            mean_code_count = sum(code_counts) // len(self._queries)
        references, kth_estimates, scales = records.astype(np.float64).T[:, :, None]
        return _Trials(references, kth_estimates, scales + 1e-20, mean_code_count)

    def calibrate_distances(self, short_radius: float) -> tuple[dict[str, Any], list[float]]:
        """Return the stored level, and the margins that suffice beside the distance ratio."""
        parameters = ProbeParameters(
            self._min_scanned_codes, SPREAD_WEIGHT, short_radius=short_radius
        )
        copies = self._estimate_neighbours(parameters)
        # Only the copy that is scanned first counts.
        is_first = copies[0, ..., 0] <= copies[0, ..., 1]
        distances, estimates, deviations = np.where(is_first, copies[..., 0], copies[..., 1])
        # Each query is stored too, and takes one of the best estimates.
        trials = self._run_trials(parameters, self._k + 1, distances.max(axis=1))
        required_margins = (distances - trials.reference_distances) / trials.margin_scales
        margins = _find_margins(required_margins)
        windows = [
            _find_quantile(
                (estimates - factor * deviations - trials.kth_estimates) / trials.margin_scales,
                _WINDOW_FRACTION * rate,
            )
            for rate, factor in zip(MISS_RATES, DEVIATIONS, strict=True)
        ]
        reduced_margins = [
            _find_quantile(
                np.where(distances <= ratio * trials.kth_estimates, 0, required_margins),
                (1 - _WINDOW_FRACTION) * rate,
            )
            for rate, ratio in zip(MISS_RATES, compute_distance_ratios(margins), strict=True)
        ]
        level = {"margins": margins, "windows": windows, "read": trials.mean_code_count}
        return level, reduced_margins

    def calibrate_dot_products(self) -> dict[str, Any]:
        """Return the stored level. Its margins multiply a list's spread, and its windows an
        estimate's standard deviation, so neither depends on the norms."""
        copies = self._estimate_neighbours(ProbeParameters())
        spreads = self._ivf.list_spreads[self._list_ids].reshape(copies.shape[1:]) + 1e-9

        def compute_margins(radii: Floats) -> Floats:
            return np.asarray((copies[0] - radii[:, :, None]) / (2 * spreads))

        # The neighbours' own estimates give a first radius; a wide search then gives the real one.
        first_margins = compute_margins(copies[1].min(axis=2).max(axis=1, keepdims=True))
        weight = -2 * _find_quantile(first_margins.min(axis=2), 0.02)
        parameters = ProbeParameters(self._min_scanned_codes, weight, distance_ratio=1.0)
        trials = self._run_trials(parameters, self._k, np.full(len(self._queries), -np.inf))
        margins = compute_margins(trials.kth_estimates)
        is_first = margins[..., 0] <= margins[..., 1]
        _, estimates, deviations = np.where(is_first, copies[..., 0], copies[..., 1])
        required_windows = (estimates - trials.kth_estimates) / deviations
        return {
            "margins": _find_margins(margins.min(axis=2)),
            "windows": [
                _find_quantile(required_windows, _WINDOW_FRACTION * rate) for rate in MISS_RATES
            ],
            "read": trials.mean_code_count,
        }
