"""An index's definition: its spec, its random parameters, its fitted costs and its properties."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgpack

from lshdb.common import limits
from lshdb.common.cost_model import Costs
from lshdb.common.spec import Spec, make_spec
from lshdb.errors import InvalidTypeError, LimitError, UnknownFamilyError
from lshdb.families import find_family
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.kinds import make_kind
from lshdb.state.write_buffer import BufferSegment
from lshdb.storage.builders import SegmentBuilder
from lshdb.storage.item_headers import decode_msgpack, encode_meta_value
from lshdb.storage.metadata_columns import MetadataColumnBuilder
from lshdb.storage.records import Block

_EMPTY_MAP = b"\x80"


def _encode_definition(
    spec: Spec, parameters: dict[str, Any], costs: Mapping[str, float], properties: bytes
) -> bytes:
    block: bytes = msgpack.packb([spec.options(), parameters, dict(costs), properties])
    return block


class IndexDefinition:
    """The decoded `block`, which is stored under `block_id`."""

    #: The builders that read only item headers. They run on header patches as well.
    header_builders: Sequence[SegmentBuilder] = (MetadataColumnBuilder(),)

    def __init__(self, block: Block, block_id: int) -> None:
        options, parameters, costs, *properties = msgpack.unpackb(block)
        self.spec = Spec(**options)
        self.parameters: dict[str, Any] = parameters
        self.fitted_costs = Costs(costs)
        self.block_id = block_id
        #: The segment that a state of this index built last, which the next state can extend.
        self.last_buffer_segment: BufferSegment | None = None
        # Format 1 has no properties.
        self._encoded_properties: bytes = properties[0] if properties else _EMPTY_MAP

    @staticmethod
    def encode_new(kind: str, options: dict[str, Any]) -> bytes:
        """Return the block of a new definition."""
        spec = make_spec(kind, options)
        family = find_family(spec)
        spec = family.complete_spec(spec)
        return _encode_definition(spec, family.draw(spec), {}, _EMPTY_MAP)

    def encode_with_costs(self, costs: Costs) -> bytes:
        """Return the block of this definition with other fitted costs."""
        return _encode_definition(self.spec, self.parameters, costs, self._encoded_properties)

    def encode_with_properties(self, properties: Mapping[str, Any]) -> bytes:
        """Return the block of this definition with other properties."""
        if not isinstance(properties, Mapping):
            raise InvalidTypeError(f"properties must be a dict, not {type(properties).__name__}")
        encoded = encode_meta_value(properties)
        if len(encoded) > limits.META_BYTES:
            raise LimitError(
                f"properties take {len(encoded):,} bytes, and the limit is {limits.META_BYTES:,}"
            )
        return _encode_definition(self.spec, self.parameters, self.fitted_costs, encoded)

    def encode_successor(self, block: bytes) -> bytes:
        """Return `block` with these properties, and with these costs if its family is the same."""
        new = IndexDefinition(block, 0)
        costs = self.fitted_costs if new.spec.family == self.spec.family else new.fitted_costs
        return _encode_definition(new.spec, new.parameters, costs, self._encoded_properties)

    @property
    def properties(self) -> dict[str, Any]:
        """A new copy of the application's properties."""
        properties: dict[str, Any] = decode_msgpack(self._encoded_properties)
        return properties

    @cached_property
    def algorithm(self) -> IndexAlgorithm:
        algorithm = find_family(self.spec)(make_kind(self.spec), self.parameters)
        algorithm.costs = Costs(algorithm.costs | self.fitted_costs)
        return algorithm

    @property
    def is_registered(self) -> bool:
        """False if the family is a custom one that this process has not registered."""
        try:
            return self.algorithm is not None
        except UnknownFamilyError:
            return False

    @property
    def segment_builders(self) -> list[SegmentBuilder]:
        """The builders that run on each new segment. Those of an unknown family are omitted."""
        algorithm_builders = self.algorithm.segment_builders if self.is_registered else ()
        return [*algorithm_builders, *self.header_builders]
