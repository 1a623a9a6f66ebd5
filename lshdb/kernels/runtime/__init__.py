"""What all kernels share: the JIT cache, raw memory, SIMD, hashing and the top-k heap."""
