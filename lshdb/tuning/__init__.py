"""S-curves, and the results of `Index.audit` and `Index.tune`. Importing this loads no numba."""

from lshdb.tuning.recall_statistics import Audit, Band
from lshdb.tuning.s_curve import Curve, curve, hit_probability
from lshdb.tuning.settings import Setting, Tuning

__all__ = ["Audit", "Band", "Curve", "Setting", "Tuning", "curve", "hit_probability"]
