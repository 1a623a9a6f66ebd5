"""The interface of the self-join algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lshdb.common.arrays import Ints
from lshdb.common.search_types import SearchParameters
from lshdb.dedupe.match_graph import Edges
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.storage.multi_segment_reader import MultiSegmentReader

# The search for an item's best kept match stops after this many matches.
MAX_MATCHES_PER_ITEM = 16


class ProbeRows(NamedTuple):
    """Restricts a join to the global rows from `start_row` on: the reader's last segment.

    Earlier rows count as kept. `hidden_rows` are matched against other rows, but are never returned
    as another row's match.
    """

    start_row: int
    hidden_rows: Ints


@dataclass(eq=False, repr=False)
class SelfJoin(ABC):
    """Finds the pairs of live rows in `reader` that are within `parameters.threshold`.

    Call one method on each instance. No thread keeps running between the chunks of an iterator.
    """

    algorithm: IndexAlgorithm
    reader: MultiSegmentReader
    parameters: SearchParameters
    probe_rows: ProbeRows | None

    #: The number of items in the hot buckets that the join listed, including stored ones.
    hot_item_count = 0

    @abstractmethod
    def iter_pairs(self) -> Iterator[Edges]:
        """Yield every pair once, in the order of `Edges.sort_by_rank`."""

    @abstractmethod
    def find_duplicates(self) -> Edges:
        """Return an edge from each row that keep-first drops to its best kept match, by row."""

    @abstractmethod
    def find_components(self) -> tuple[Ints, Ints]:
        """Return ascending global rows and their component labels, which ascend by first row."""
