"""p-stable hashing (Datar et al.): each hash is the cell in which a Gaussian projection falls."""

from lshdb.families.random_projection.family import RandomProjection


class PStable(RandomProjection):
    name = "pstable"
    kinds = ("euclidean",)
