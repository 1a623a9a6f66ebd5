"""Greedy assignment over the edges of a bipartite graph whose nodes have capacities."""

import numpy as np

from lshdb.common.arrays import Ints
from lshdb.kernels.runtime.jit import kernel


@kernel
def assign_greedily(left: Ints, right: Ints, left_capacities: Ints, right_capacities: Ints) -> Ints:
    """Give each edge in turn as many matches as both ends allow, and subtract them from both."""
    match_counts = np.empty(len(left), np.int64)
    for edge in range(len(left)):
        match_counts[edge] = min(left_capacities[left[edge]], right_capacities[right[edge]])
        left_capacities[left[edge]] -= match_counts[edge]
        right_capacities[right[edge]] -= match_counts[edge]
    return match_counts
