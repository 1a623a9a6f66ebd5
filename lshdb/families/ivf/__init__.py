"""The family "learned": an inverted file (IVF) with SOAR spilling and 2-bit residual codes."""

from lshdb.families.ivf.family import InvertedFile

__all__ = ["InvertedFile"]
