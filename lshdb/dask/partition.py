"""The interface through which a worker reads one partition of any source."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lshdb.errors import Error
from lshdb.formats.sort_keys import SortKeys
from lshdb.kinds.base import Kind
from lshdb.kinds.batches import Batch, ItemReader
from lshdb.state.definition import IndexDefinition


class PartitionBatch(NamedTuple):
    """Consecutive records. `describe_row` returns the location of one, for error messages."""

    ids: list[Any]
    values: Any
    metas: list[Any] | None
    describe_row: Callable[[int], str]
    #: If set, keep-first follows these keys instead of the input order.
    sort_keys: SortKeys | None = None

    def encode_batches(self, kind: Kind) -> Iterator[Batch]:
        try:
            yield from ItemReader(self.ids, self.values, self.metas).read_batches(kind)
        except Error as error:
            error.location = self.describe_row(error.row or 0)
            raise


class Partition(ABC):
    @abstractmethod
    def read_batches(self, kind: str, notices: list[str]) -> Iterator[PartitionBatch]:
        """Yield the same records on every call; append to `notices` what was skipped."""


@functools.lru_cache(4)
def load_definition(encoded_definition: bytes) -> IndexDefinition:
    """Decode the client's definition, so that every worker uses the same hash coefficients."""
    return IndexDefinition(encoded_definition, 0)
