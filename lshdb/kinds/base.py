"""The interface of a kind: the validation, encoding and exact score of its values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from lshdb.common.arrays import Floats, Ints, Ragged, WeightedSets
from lshdb.common.search_types import Matches, Probe, SearchParameters
from lshdb.common.spec import Spec
from lshdb.storage.multi_segment_reader import MultiSegmentReader


class Kind(ABC):
    #: The names that `measure=` accepts; the first is the kind's own score.
    measures: ClassVar[tuple[str, ...]]
    #: The size of every encoded value, or 0 if sizes vary.
    value_bytes = 0
    #: Whether the score is the weighted Jaccard similarity of what `to_weighted_sets` returns.
    scores_sets: ClassVar[bool] = False

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abstractmethod
    def encode_values(self, values: Any) -> Ragged:
        """Validate and encode a list of values, or a slice of an array or a sparse matrix.

        The result may share memory with `values`. An error about one value goes through
        `errors.attach_row`.
        """

    def encode_plain_value(self, value: Any) -> bytes | None:
        """Return the record of a value that is valid as it is; None if it may not be."""
        return None

    @abstractmethod
    def decode_value(self, record: bytes) -> Any:
        """Return the value of a stored record, as `Index.get` presents it."""

    def decode_values(self, records: Ragged) -> Iterator[Any]:
        """Apply `decode_value` to each record."""
        return map(self.decode_value, records.iter_records())

    @abstractmethod
    def prepare_values(self, values: Ragged) -> Any:
        """Return stored values in the form that families hash."""

    def encode_queries(self, values: Any) -> Ragged:
        """Validate and encode queries, which need not have the precision of stored values."""
        return self.encode_values(values)

    def decode_query(self, record: bytes) -> Any:
        """Return the value that `encode_queries` encoded as `record`."""
        return self.decode_value(record)

    def convert_to_queries(self, values: Ragged) -> Ragged:
        """Return stored values in the encoding of `encode_queries`."""
        return values

    def prepare_queries(self, queries: Ragged) -> Any:
        """Return encoded queries in the form that families hash and the kind scores."""
        return self.prepare_values(queries)

    @abstractmethod
    def score_candidates(
        self,
        reader: MultiSegmentReader,
        queries: Any,
        parameters: SearchParameters,
        probe: Probe | None = None,
    ) -> Matches:
        """Score prepared queries exactly against the live rows in the probed buckets.

        Without a probe, score every live row.
        """

    def score_pairs(
        self, reader: MultiSegmentReader, a: Ints, b: Ints, threshold: float
    ) -> Floats | None:
        """Return the score of each pair of global rows, or NaN beyond `threshold`.

        `a` is ascending. If this returns None, a join uses `score_candidates` instead.
        """
        return None

    def to_weighted_sets(self, values: Ragged) -> WeightedSets:
        """Return the features of stored values, for the prefix filter of a join."""
        raise NotImplementedError
