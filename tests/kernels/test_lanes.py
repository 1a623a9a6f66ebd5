import numpy as np
from numba import njit

from lshdb.kernels.runtime import lanes


@njit
def arithmetic(left, right, out):
    a = lanes.load_lanes(left.ctypes.data, np.float32, 16)
    b = lanes.load_first_lanes(right.ctypes.data, np.float32, 16, right.size)
    whole = lanes.convert_lanes(lanes.maximum(a, b), np.int32)
    two = lanes.splat(np.int32(2), 16)
    mixed = ((whole << two) ^ (whole >> two)) & (whole | two)
    lanes.store_lanes(out[0].ctypes.data, lanes.multiply_add(a, b, a - b * lanes.minimum(a, b)))
    lanes.store_lanes(out[1].ctypes.data, lanes.convert_lanes(mixed, np.float32))
    lanes.store_lanes(out[2].ctypes.data, lanes.reinterpret_lanes(a, np.uint8))
    return (
        lanes.reduce_add(lanes.convert_lanes(a + b, np.float64)),
        lanes.reduce_min(whole),
        lanes.compare_greater_equal(a, b),
    )


def test_lanes_compute_what_numpy_does():
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 16)).astype(np.float32)
    out = np.empty((3, 16), np.float32)
    total, least, mask = arithmetic(a, b[:11], out)
    b[11:] = 0
    whole = np.maximum(a, b).astype(np.int32)
    assert out[0].tolist() == (a * b + a - b * np.minimum(a, b)).tolist()
    assert out[1].tolist() == (((whole << 2) ^ (whole >> 2)) & (whole | 2)).tolist()
    assert out[2].tolist() == a.tolist()
    assert (total, least) == ((a + b).sum(), whole.min())
    assert [mask >> lane & 1 for lane in range(16)] == (a >= b).tolist()
