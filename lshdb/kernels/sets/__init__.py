"""Kernels for texts and sets: tokenising, MinHash, exact Jaccard and containment."""
