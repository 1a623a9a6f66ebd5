"""The columns of a trained segment. docs/file-format/vectors.md describes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import get_address
from lshdb.families.ivf.kmeans import interleave_centroids
from lshdb.families.ivf.transform import VectorTransform
from lshdb.kernels.ivf.plan import ModelFields
from lshdb.kernels.ivf.query_projection import pack_fixed_point_panels
from lshdb.kernels.ivf.residual_codes import GROUP_SIZE, HEADER_WORDS
from lshdb.kernels.vectors.metrics import DOT, Metric
from lshdb.storage.segments import Segment

# The stored names of the columns.
CODES, BASIS, CENTROIDS, SIZES, SPREADS = "codes", "basis", "centroids", "sizes", "spreads"


def read_matrix(segment: Segment, name: str, dtype: Any) -> NDArray[Any]:
    """Return a copy of a column, with a row for each record."""
    column = segment.columns[name]
    return column.to_array(dtype).reshape(column.row_count, -1)


def load_transform(segment: Segment, metric: Metric) -> VectorTransform:
    return VectorTransform.load(metric, segment.metadata, read_matrix(segment, BASIS, np.float32))


class IvfSegment:
    """The arrays of a trained segment that a search needs, and their addresses in `fields`."""

    def __init__(self, segment: Segment, metric: Metric) -> None:
        transform = load_transform(segment, metric)
        centroid_vectors = read_matrix(segment, CENTROIDS, np.uint8)
        centroids = interleave_centroids(centroid_vectors, transform.projected_dim)
        padding = (0, len(centroids.steps) - len(centroid_vectors))
        sizes = np.pad(segment.columns[SIZES].to_array(np.uint32), padding).astype(np.int64)
        # Without the norms, a squared distance becomes -2 times the dot product.
        norms = np.float32(0) if metric == DOT else centroids.squared_norms
        self.row_count = segment.row_count
        self.code_bytes = segment.columns[CODES].width // GROUP_SIZE
        self.list_starts = np.concatenate(([0], np.cumsum(-(-sizes // GROUP_SIZE))))
        self.list_spreads = np.pad(segment.columns[SPREADS].to_array(np.float32), padding)
        self._arrays: dict[str, NDArray[Any]] = {
            "centre": transform.centre,
            "query_origin": np.zeros_like(transform.centre) if metric == DOT else transform.centre,
            "basis": pack_fixed_point_panels(transform.panels),
            "centroid_strips": centroids.strips,
            "centroid_steps": centroids.steps,
            "centroid_norms": np.where(sizes > 0, norms, np.float32(np.inf)),
            "list_starts": self.list_starts,
            "list_sizes": sizes,
            "list_spreads": self.list_spreads,
        }
        self.fields = ModelFields(
            **{name: get_address(array) for name, array in self._arrays.items()},
            codes=segment.columns[CODES].pointer,
            list_count=len(sizes),
            projected_dim=transform.projected_dim,
            digit_words=self.code_bytes // 4 - HEADER_WORDS,
            routing_products=transform.panels.size // 2 + centroids.strips.size,
            unit=transform.unit,
        )
