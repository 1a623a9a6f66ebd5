"""Kernels for weighted sets: consistent weighted sampling and exact scores."""
