"""A pandas `RangeIndex`, which Parquet and Arrow files store in metadata instead of a column.

The range no longer fits once rows are removed, so it must be written as a column.
"""

import json
from typing import Any, NamedTuple

import numpy as np

from lshdb.formats.pyarrow_support import pa

_UNNAMED_COLUMN = "__index_level_0__"


class RangeIndex(NamedTuple):
    name: str | None
    column_name: str
    labels: range

    @property
    def is_default(self) -> bool:
        """Whether pandas would recreate this index from the row numbers."""
        return self.name is None and (self.labels.start, self.labels.step) == (0, 1)

    def make_column(self, start_row: int, row_count: int) -> Any:
        labels = self.labels[start_row : start_row + row_count]
        return pa.array(np.arange(labels.start, labels.stop, labels.step, dtype=np.int64))

    def add_to_schema(self, schema: Any) -> Any:
        description = schema.pandas_metadata
        description["index_columns"] = [self.column_name]
        column = {"name": self.name, "field_name": self.column_name, "metadata": None}
        description["columns"].append(column | {"pandas_type": "int64", "numpy_type": "int64"})
        metadata = schema.metadata | {b"pandas": json.dumps(description)}
        return schema.append(pa.field(self.column_name, pa.int64())).with_metadata(metadata)


def find_range_index(schema: Any) -> RangeIndex | None:
    match schema.pandas_metadata:
        case {
            "index_columns": [
                {"kind": "range", "start": start, "stop": stop, "step": step} as index
            ]
        }:
            name = index.get("name")
            column_name = _UNNAMED_COLUMN if name is None or name in schema.names else str(name)
            return RangeIndex(name, column_name, range(start, stop, step))
    return None
