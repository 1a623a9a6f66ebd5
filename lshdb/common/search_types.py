"""The parameters of a search, and its matches before their rows are resolved to ids."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Bytes, Flags, Floats, Ints, Keys
from lshdb.common.spec import Spec, check_integer, check_recall, check_threshold


class SearchParameters(NamedTuple):
    """At least one of `k` and `threshold` is set. `measure` is None for the kind's own score."""

    k: int | None
    threshold: float | None
    recall: float
    measure: str | None = None


def make_search_parameters(
    spec: Spec, k: Any = None, threshold: Any = None, recall: Any = None, measure: str | None = None
) -> SearchParameters:
    """Validate a query's arguments and fill in the index's defaults."""
    threshold = spec.threshold if threshold is None else check_threshold(spec.kind, threshold)
    if k is not None:
        k = min(check_integer("k", k, 1), 2**62)
    elif threshold is None:
        k = spec.k
    return SearchParameters(
        k, threshold, spec.recall if recall is None else check_recall(recall), measure
    )


class Probe(NamedTuple):
    """The buckets to read: a key for each query and table, without its low `ignored_bits`."""

    keys: Keys
    ignored_bits: int


#: Packed hits for each query, with the `recall` and `guaranteed` of their matches.
type PackedHits = tuple[bytes | Bytes, float | Floats, bool]
#: Searches for one value that is not encoded yet; None if it needs validation or conversion.
type PreparedQuery = Callable[[Any], PackedHits | None]


@dataclass(slots=True)
class Matches:
    """Query `i` found `global_rows[starts[i]:starts[i + 1]]`, best first and ties by row.

    `counts` follows the algorithm's `counters`, summed over the queries. `recall` is what was
    achieved, by all the queries or by each.
    """

    starts: Ints
    global_rows: Ints
    scores: Floats
    counts: Ints
    plan: str = "scan"
    recall: float | Floats = 1.0
    guaranteed: bool = True

    def get_query_indices(self) -> Ints:
        """Return the index of the query that found each match."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def apply_mask(self, mask: Flags) -> None:
        self.starts = np.concatenate(([0], np.cumsum(mask)))[self.starts]
        self.global_rows, self.scores = self.global_rows[mask], self.scores[mask]

    def keep_top_k(self, k: int) -> None:
        self.apply_mask(
            np.arange(len(self.global_rows)) - self.starts[self.get_query_indices()] < k
        )
