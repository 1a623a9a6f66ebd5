"""The root and the manifests, which list the blocks of each index at one commit."""

from collections.abc import Mapping
from typing import NamedTuple

import msgpack
import msgspec

from lshdb.errors import FormatError
from lshdb.storage.records import Block

#: Every commit writes this version. Each version is a superset of the one before.
FORMAT_VERSION = 2

# Every commit encodes a manifest and a root, and `msgpack.packb` allocates a large buffer per call.
_encode = msgspec.msgpack.Encoder().encode


class Manifest(NamedTuple):
    """The block ids of one index. 0 means that there is no such block."""

    definition: int
    #: For each segment: its header, its count of deleted rows, its deletion bitmap, and then the
    #: header of each of its patches.
    segments: tuple[tuple[int, ...], ...]
    write_buffer: tuple[int, ...]
    merge: int

    def encode(self) -> bytes:
        return _encode(self)

    @classmethod
    def decode(cls, block: Block) -> Manifest:
        return cls(*msgpack.unpackb(block, use_list=False))

    def get_segment_header_ids(self) -> set[int]:
        """Return the header blocks of all segments and patches."""
        return {block_id for entry in self.segments for block_id in (entry[0], *entry[3:])}

    def get_non_segment_block_ids(self) -> set[int]:
        """Return the blocks that belong to no segment or patch."""
        bitmap_ids = (entry[2] for entry in self.segments)
        return {self.definition, self.merge, *self.write_buffer, *bitmap_ids} - {0}


class Root(NamedTuple):
    """Blocks with an id of `next_block_id` or higher are not part of the database."""

    next_block_id: int
    manifests: Mapping[str, int]
    #: The version that a decoded root was stored with. `encode` always writes FORMAT_VERSION.
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        fields = {"format": FORMAT_VERSION, "next": self.next_block_id, "indexes": self.manifests}
        return _encode(fields)

    @classmethod
    def decode(cls, block: Block) -> Root:
        fields = msgpack.unpackb(block)
        if fields["format"] not in range(1, FORMAT_VERSION + 1):
            raise FormatError(
                f"this database has format version {fields['format']}, and this release of lshdb "
                f"reads versions 1 to {FORMAT_VERSION}; upgrade lshdb"
            )
        return cls(fields["next"], fields["indexes"], fields["format"])
