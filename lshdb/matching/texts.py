"""Splits lists of texts into chunks for the thread pool, and encodes them for kernels."""

from collections.abc import Sequence

import numpy as np

from lshdb.common.arrays import Ragged
from lshdb.dedupe.pair_scoring import split_by_size


def split_texts(texts: Sequence[str]) -> list[slice]:
    return split_by_size(np.fromiter(map(len, texts), np.int64, len(texts))) if texts else []


def encode_texts(texts: Sequence[str]) -> Ragged:
    return Ragged.join([text.encode("utf-8", "surrogatepass") for text in texts])
