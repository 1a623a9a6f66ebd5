"""The cost model: a query's time is a weighted sum of its work counters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lshdb.common.arrays import Floats


class Costs(dict[str, float]):
    """Nanoseconds per unit of each counter. A missing counter costs nothing.

    The names are a family's `counters`, and four that every query has: `query` (1), `query_bytes`
    (its encoded size), `hashed_bytes` (that size for each hash of the tables) and `hits`.
    """

    def estimate_nanoseconds(self, counts: Mapping[str, Any]) -> Any:
        """Return the predicted time of `counts`; an array if the counts are arrays."""
        return sum(self.get(name, 0.0) * count for name, count in counts.items())

    def to_array(self, names: Sequence[str]) -> Floats:
        """Return the coefficients in the order of `names`, for a planner that runs in a kernel."""
        return np.array([self.get(name, 0.0) for name in names], np.float64)
