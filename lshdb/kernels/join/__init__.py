"""Kernels for joins: self-joins of an index, TF-IDF matching and passage search."""

from functools import partial
from typing import TYPE_CHECKING

from lshdb.kernels import import_submodule

if TYPE_CHECKING:
    from lshdb.kernels.join import candidate_pairs as candidate_pairs
    from lshdb.kernels.join import match_graph as match_graph
    from lshdb.kernels.join import passage_search as passage_search
    from lshdb.kernels.join import prefix_filter as prefix_filter
else:
    __getattr__ = partial(import_submodule, __name__)
