"""SimHash (Charikar): each hash is the sign of a Gaussian projection."""

from lshdb.families.random_projection.family import RandomProjection


class SimHash(RandomProjection):
    name = "simhash"
    kinds = ("cosine", "dot")
