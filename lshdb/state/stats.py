"""Statistics of an index, computed from its manifest and segment headers alone."""

from collections import Counter
from typing import Any

from lshdb.state.index_state import IndexState


def compute_index_stats(state: IndexState) -> dict[str, Any]:
    states = state.segments.states
    column_bytes: Counter[str] = Counter()
    for each in states:
        for name, column in each.segment.columns.items():
            column_bytes[name] += column.byte_count
        if each.patches:
            column_bytes["patches"] += sum(patch.segment.byte_count for patch in each.patches)
    return {
        "spec": state.definition.spec.options(),
        "items": len(state),
        "deleted": sum(each.deleted_count for each in states),
        "tail_items": len(state.write_buffer),
        "merging": bool(state.segments.merge_block_id),
        "bytes": {**column_bytes, "tail": state.buffer_bytes},
        "segments": [
            {
                "items": each.live_count,
                "deleted": each.deleted_count,
                "bytes": each.segment.byte_count,
            }
            for each in states
        ],
    }
