"""The random numbers of an index, as they are drawn, stored and loaded."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Floats, Vectors
from lshdb.common.spec import Spec
from lshdb.errors import CorruptionError
from lshdb.kernels.random_projection.hashing import JL_SIZE, SIGN_PLANES
from lshdb.kernels.vectors.projection import pack_panels


def _draw_uniform(generator: np.random.PCG64, count: int) -> Floats:
    # Only a bit generator's raw output is the same in every numpy release.
    return ((generator.random_raw(count) >> np.uint64(12)) + 0.5) / 2**52


def draw_planes(generator: np.random.PCG64, plane_count: int, dim: int) -> NDArray[np.float16]:
    """Return Gaussian vectors, by the Box-Muller transform."""
    planes = np.empty((plane_count, dim), "<f2")
    for plane in planes:
        radii = np.sqrt(-2 * np.log(_draw_uniform(generator, dim)))
        plane[:] = radii * np.cos(2 * np.pi * _draw_uniform(generator, dim))
    return planes


def draw_coefficients(spec: Spec) -> dict[str, Any]:
    generator, hash_count = np.random.PCG64(spec.seed), (spec.rows or 0) * (spec.tables or 0)
    plane_count = SIGN_PLANES + JL_SIZE + hash_count
    return {
        "planes": draw_planes(generator, plane_count, spec.dim or 0).tobytes(),
        "offsets": _draw_uniform(generator, hash_count).astype("<f4").tobytes(),
        "multipliers": (generator.random_raw(hash_count) | np.uint64(1)).astype("<u4").tobytes(),
    }


class Coefficients:
    """The planes of the sign sketch, the JL sketch and the tables, in that order."""

    def __init__(self, spec: Spec, parameters: dict[str, Any]) -> None:
        self.max_hashes_per_key, self.table_count = spec.rows or 0, spec.tables or 0
        self.dim = spec.dim or 0
        hash_count = self.max_hashes_per_key * self.table_count
        planes = np.frombuffer(parameters["planes"], "<f2").astype(np.float32)
        self.offsets = np.frombuffer(parameters["offsets"], "<f4").astype(np.float32)
        self.multipliers = np.frombuffer(parameters["multipliers"], "<u4").astype(np.uint32)
        sizes = len(planes), len(self.offsets), len(self.multipliers)
        expected_sizes = (SIGN_PLANES + JL_SIZE + hash_count) * self.dim, hash_count, hash_count
        if sizes != expected_sizes or not np.isfinite(planes).all():
            raise CorruptionError(
                f"the index's planes, offsets and multipliers have sizes {sizes}, expected "
                f"{expected_sizes} and finite values; call `reindex` on it"
            )
        self._planes = parameters["planes"]
        self.panels: Vectors = pack_panels(planes.reshape(-1, self.dim))

    @cached_property
    def float16_panels(self) -> Any:
        """The same values as `panels`, which a single query reads in half the time."""
        return pack_panels(np.frombuffer(self._planes, "<f2").reshape(-1, self.dim))
