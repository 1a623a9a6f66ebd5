"""A temporary database, for tuning trials, warm-up and Dask tasks."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lshdb.transaction.connection import Connection


@contextmanager
def open_temporary_connection() -> Iterator[Connection]:
    """Yield an empty database in the temporary directory, which is deleted when the block ends."""
    # Windows cannot delete a file that a traceback or a transaction object keeps open.
    with (
        tempfile.TemporaryDirectory(prefix="lshdb-", ignore_cleanup_errors=True) as directory,
        closing(
            Connection(Path(directory), create=True, readonly=False, timeout=math.inf)
        ) as connection,
    ):
        yield connection
