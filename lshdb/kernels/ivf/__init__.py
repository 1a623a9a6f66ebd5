"""Kernels that train and search the inverted file (IVF)."""
