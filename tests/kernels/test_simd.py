"""Each instruction set's version of the SIMD operations, against numpy."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite import binding

from lshdb.kernels.runtime.lanes import load_lanes, splat, store_lanes
from lshdb.kernels.runtime.simd import (
    add_byte_dots,
    add_byte_products,
    complete_sums,
    compute_int16_dots,
)


@numba.njit
def apply(small, signed, sums, out):
    left, right = load_lanes(small, np.int32, 64), load_lanes(signed, np.int32, 64)
    once = add_byte_dots(left, right, load_lanes(sums, np.int32, 64))
    # The bytes of several terms must add up to less than 128.
    first, second = load_lanes(small + 256, np.int32, 64), load_lanes(small + 512, np.int32, 64)
    partial_sums = add_byte_products(first, right, splat(np.int32(0), 64))
    store_lanes(out, once + complete_sums(add_byte_products(second, right, partial_sums)))
    store_lanes(out + 256, compute_int16_dots(left, right))


def compare_with_numpy():
    random = np.random.default_rng(0)
    extremes = [(np.full(256, 127), np.full(256, value)) for value in (-128, 127)]
    others = [(random.integers(0, 128, 256), random.integers(-128, 128, 256)) for _ in range(50)]
    for small, signed in extremes + others:
        sums = random.integers(-(10**6), 10**6, 64).astype(np.int32)
        out = np.empty((2, 64), np.int32)
        smalls = np.concatenate([small, small // 3, small - small // 3])
        inputs = [smalls.astype(np.uint8), signed.astype(np.int8), sums]
        apply(*(array.ctypes.data for array in inputs), out.ctypes.data)
        assert np.array_equal(out[0], sums + 2 * (small * signed).reshape(64, 4).sum(axis=1))
        left, right = (array[:256].view(np.int16).astype(int) for array in inputs[:2])
        assert np.array_equal(out[1], (left * right).reshape(64, 2).sum(axis=1))


def test_this_machine():
    compare_with_numpy()


@pytest.mark.parametrize("features", ["", "+avx2"], ids=["portable", "avx2"])
def test_other_instruction_sets(features):
    if features and not binding.get_host_cpu_features().get(features[1:]):
        pytest.skip(f"this processor lacks {features[1:]}")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    environment = os.environ | target | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, check=True
    )
    assert "vpdpbusd" not in done.stdout
    assert ("vpmaddubsw" in done.stdout) == bool(features)


if __name__ == "__main__":
    compare_with_numpy()
    print(apply.inspect_asm(apply.signatures[0]))
