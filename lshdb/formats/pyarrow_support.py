"""Imports the optional dependency pyarrow, or raises an error that says how to install it.

`pyarrow.dataset` is deliberately not used. Importing it also imports pandas if that is installed,
which adds half of the command's start-up time.
"""

from lshdb.errors import make_missing_extra_error

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise make_missing_extra_error("reading or writing Parquet or Arrow IPC", "pyarrow") from error

__all__ = ["pa", "pq"]
