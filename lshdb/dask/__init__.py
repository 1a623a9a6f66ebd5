"""Builds shards and finds duplicates on a Dask cluster. It needs the extra "dask".

A `source` is a list of files, or a Dask bag, data frame or array. The options are those of
`create_index`, and the read options such as `text_field`, `id_field`, `with_meta` and `format`.
"""

from lshdb.errors import make_missing_extra_error

try:
    import dask  # noqa: F401
    import distributed  # noqa: F401
except ImportError as error:
    raise make_missing_extra_error("working on a cluster", "dask[distributed]") from error

from lshdb.dask.dedupe import drop_duplicates, duplicates
from lshdb.dask.shard_builder import build_shards

__all__ = ["build_shards", "drop_duplicates", "duplicates"]
