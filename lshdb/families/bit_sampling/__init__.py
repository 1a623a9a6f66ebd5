"""Bit-sampling LSH for Hamming distance."""
