"""Kernels that score and project vectors, shared by the vector families."""
