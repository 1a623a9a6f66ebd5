"""Kernels that search bit codes, by table probes or by a bit-sliced scan."""
