"""Kernels that read columns, postings and item headers in place."""

from functools import partial
from typing import TYPE_CHECKING

from lshdb.kernels import import_submodule

if TYPE_CHECKING:
    from lshdb.kernels.storage import buckets as buckets
    from lshdb.kernels.storage import fsst as fsst
    from lshdb.kernels.storage import item_headers as item_headers
    from lshdb.kernels.storage import metadata_search as metadata_search
    from lshdb.kernels.storage import metadata_terms as metadata_terms
    from lshdb.kernels.storage import msgpack_walker as msgpack_walker
    from lshdb.kernels.storage import records as records
    from lshdb.kernels.storage import write_buffer as write_buffer
else:
    __getattr__ = partial(import_submodule, __name__)
