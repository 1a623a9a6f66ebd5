"""A self-join over a list of all matching pairs, which the index's algorithm has computed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lshdb.common.arrays import Ints
from lshdb.dedupe.base import SelfJoin
from lshdb.dedupe.match_graph import Edges, apply_keep_first, label_components


@dataclass(eq=False, repr=False)
class EdgeListJoin(SelfJoin):
    edges: Edges

    def __post_init__(self) -> None:
        if self.probe_rows:
            start_row, hidden_rows = self.probe_rows
            is_hidden = np.isin(self.edges.earlier, hidden_rows)
            self.edges = self.edges.select((self.edges.later >= start_row) & ~is_hidden)

    def iter_pairs(self) -> Iterator[Edges]:
        yield self.edges.sort_by_rank(self.algorithm.spec.is_distance)

    def find_duplicates(self) -> Edges:
        [edges], dropped = self.iter_pairs(), np.zeros(self.reader.row_count, np.bool_)
        return edges.select(apply_keep_first(edges.later, edges.earlier, dropped))

    def find_components(self) -> tuple[Ints, Ints]:
        row_count, edges = self.reader.row_count, self.edges
        return np.arange(row_count), label_components(edges.later, edges.earlier, row_count)
