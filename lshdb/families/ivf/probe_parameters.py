"""The probe parameters for a recall, interpolated from a segment's calibration."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lshdb.families.ivf.transform import PROJECTED_DIM
from lshdb.kernels.ivf.plan import ProbeParameters
from lshdb.kernels.vectors.metrics import DOT
from lshdb.kinds.vectors import VectorKind

# The stored names of the metadata. Format 1 lacks the last.
CALIBRATION, SHORT_RADIUS, REDUCED_MARGINS = "calibration", "short_reach", "reduced_margins"
#: The values of k, and the fractions of missed neighbours, that are calibrated.
DEPTHS = (1, 10, 40)
MISS_RATES = (0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
#: For each miss rate, the standard deviations by which an estimate is lowered.
DEVIATIONS = (0, 0, 0.25, 0.5, 1, 1.25, 1.75, 2, 2.25, 2.75, 3)
#: A thousand held-out items can verify no more than this.
MAX_RECALL = 0.999
#: The fraction of its mean squared residual that is added to a list's squared distance.
SPREAD_WEIGHT = 0.3

# For each miss rate, the distance ratio less 1, in units of the tail scale. Fitted to the worst of
# sums, differences, masked and shifted vectors, noise and questions, on the benchmark data.
_RATIO_FACTORS = (0.2, 0.9, 1.65, 2.1, 2.4, 2.75, 3.2, 3.5, 3.8, 4.1, 4.4)
_MIN_TAIL_SCALE, _MAX_TAIL_SCALE = 0.055, 0.2
# The squared norm outside the basis, as fractions of the short radius: that of a typical item, and
# the most that the calibration covers. Beyond that, the search widens by this many deviations.
_TYPICAL_OUTSIDE_FRACTION, _COVERED_OUTSIDE_FRACTION, _OUTSIDE_DEVIATIONS = 0.25, 0.45, 10.5
# Without this margin, times the fraction of rows that are excluded, a search could not follow a
# filter into a distant cluster.
_EXCLUSION_MARGIN = 0.2


class IvfWorkload(NamedTuple):
    """A search of one segment."""

    k: int
    #: How many of the k matches this segment is expected to hold.
    segment_k: int
    recall: float
    has_threshold: bool
    live_count: int
    query_count: int


def get_min_scanned_codes(row_count: int, k: int) -> int:
    return max(math.isqrt(row_count) * 3 // 4, 8 * k)


def compute_distance_ratios(margins: Sequence[float]) -> list[float]:
    """Return the distance ratio for each miss rate, given the margins calibrated without one.

    The fraction of neighbours beyond a margin falls about exponentially. The scale of that tail
    says how far below its list's distance an item can lie, even if the query is unlike the data.
    """
    low, high = MISS_RATES.index(0.05), MISS_RATES.index(0.005)
    tail_scale = (margins[high] - margins[low]) / 2.3  # The logarithm of 10.
    tail_scale = min(max(tail_scale, _MIN_TAIL_SCALE), _MAX_TAIL_SCALE)
    return [1 + factor * tail_scale for factor in _RATIO_FACTORS]


def choose_probe_parameters(
    kind: VectorKind, metadata: dict[str, Any], row_count: int, workload: IvfWorkload
) -> tuple[ProbeParameters, float]:
    """Return the parameters, and about how many codes they scan if no row is excluded."""
    levels = metadata[CALIBRATION]

    def interpolate_depth(values: list[float]) -> float:
        if workload.has_threshold:  # There may be any number of matches.
            return max(values)
        # One neighbour for each held-out item is too small a sample to be used alone.
        depths = np.log([workload.segment_k, max(workload.k, 10)])
        return float(np.interp(depths, np.log(DEPTHS[: len(values)]), values).max())

    def interpolate(tables: Sequence[Sequence[float]]) -> float:
        position, positions = -math.log(1 - workload.recall), -np.log(MISS_RATES)
        return interpolate_depth([float(np.interp(position, positions, row)) for row in tables])

    margins = [level["margins"] for level in levels]
    window = interpolate([level["windows"] for level in levels])
    min_scanned_codes = get_min_scanned_codes(row_count, workload.k)
    code_count = interpolate_depth([level["read"] for level in levels]) + min_scanned_codes
    # Every match of a threshold search might lie right on the threshold.
    min_deviations = DEVIATIONS[-1] if workload.has_threshold else 0.0
    if kind.metric == DOT:
        parameters = ProbeParameters(
            min_scanned_codes=min_scanned_codes,
            spread_weight=-2 * interpolate(margins),
            distance_ratio=1.0,
            deviations=max(window, min_deviations),
        )
        return parameters, code_count
    short_radius, outside_dim = metadata[SHORT_RADIUS], kind.dim - metadata[PROJECTED_DIM]
    # The components of a query and an item outside the basis add twice their dot product to a
    # distance. Its standard deviation is `outside_factor` times the product of their norms.
    outside_factor = 2 / math.sqrt(max(outside_dim, 1))
    outside_fraction = min(_TYPICAL_OUTSIDE_FRACTION, outside_dim / kind.dim / 2)
    # Clustered items hardly need a window, but a query between the clusters has many near ties.
    deviations = interpolate([DEVIATIONS])
    min_window = (1 + deviations / 2) * outside_factor * outside_fraction
    exclusion_margin = _EXCLUSION_MARGIN * round(max(1 - workload.live_count / row_count, 0), 1)
    parameters = ProbeParameters(
        min_scanned_codes=min_scanned_codes,
        spread_weight=SPREAD_WEIGHT,
        margin=max(interpolate(metadata.get(REDUCED_MARGINS, margins)), exclusion_margin),
        distance_ratio=interpolate(list(map(compute_distance_ratios, margins))),
        window=max(window, min_window),
        deviations=max(deviations, min_deviations),
        short_radius=short_radius,
        outside_allowance=math.sqrt(_COVERED_OUTSIDE_FRACTION * short_radius),
        outside_weight=_OUTSIDE_DEVIATIONS
        * outside_factor
        * math.sqrt(outside_fraction * short_radius),
    )
    return parameters, code_count
