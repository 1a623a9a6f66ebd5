"""Kernels for SimHash and p-stable LSH."""
