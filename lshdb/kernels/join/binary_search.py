"""A binary search in which no branch depends on the values."""

from lshdb.common.arrays import Floats, Keys, Words
from lshdb.kernels.runtime.jit import leaf
from lshdb.kernels.runtime.memory import u64


@leaf
def find_first_at_least(values: Keys | Words | Floats, start: int, end: int, value: float) -> int:
    count = end - start
    while count > 0:
        half = count >> 1
        start += (count - half) * (values[u64(start + half)] < value)
        count = half
    return start
