"""Rebuilding an index from its stored items, under another spec."""

from typing import Any

from lshdb.common.spec import Spec
from lshdb.errors import SpecError
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState
from lshdb.state.items import iter_batches
from lshdb.storage.block_writer import BlockWriter
from lshdb.write.mutations import flush_buffer

# These options determine how values are encoded.
_ENCODING_OPTIONS = ("kind", "dim", "bits", "dtype")
# `rows` and `tables` were derived from these options, and from each other.
_BANDING_OPTIONS = ("threshold", "recall", "family", "rows", "tables")


def _apply_option_changes(spec: Spec, changes: dict[str, Any]) -> dict[str, Any]:
    options = spec.options()
    for name in _ENCODING_OPTIONS:
        if name in changes and changes[name] != options.get(name):
            raise SpecError(
                f"reindex cannot change {name}, which the stored values depend on; create another "
                "index and insert the items there"
            )
    if any(name in changes and changes[name] != options.get(name) for name in _BANDING_OPTIONS):
        options |= {"rows": None, "tables": None}
    return {name: value for name, value in (options | changes).items() if name != "kind"}


def rebuild_index(
    changes: dict[str, Any], state: IndexState, block_writer: BlockWriter
) -> IndexState:
    old = state.definition
    options = _apply_option_changes(old.spec, changes)
    block = old.encode_successor(IndexDefinition.encode_new(old.spec.kind, options))
    empty_state = IndexState(IndexDefinition(block, block_writer.add_block(block)))
    return flush_buffer(empty_state, block_writer, iter_batches(state.reader))
