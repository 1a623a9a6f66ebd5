"""The fraction of equal MinHashes estimates the Jaccard similarity as closely as theory says."""

import math

import numpy as np
import pytest

from lshdb.state.definition import IndexDefinition


@pytest.mark.parametrize("hashes", [32, 256])
@pytest.mark.parametrize("shared", [10, 50, 90])
def test_the_estimate_is_unbiased_and_within_hoeffdings_bound(hashes, shared):
    family = IndexDefinition(
        IndexDefinition.encode_new("set", {"rows": 1, "tables": hashes}), 0
    ).algorithm
    size, jaccard = (100 + shared) // 2, shared / 100
    unions = [range(start, start + 100) for start in range(0, 300_000, 100)]
    left, right = (
        family.compute_stored_keys(family.kind.encode_values([union[subset] for union in unions]))
        for subset in (slice(size), slice(-size, None))
    )
    errors = np.mean(left == right, axis=1) - jaccard
    assert errors.mean() == pytest.approx(0, abs=0.006)
    assert errors.var() == pytest.approx(jaccard * (1 - jaccard) / hashes, rel=0.15)
    for probability in 0.1, 0.01:
        assert (
            np.mean(np.abs(errors) > math.sqrt(math.log(2 / probability) / (2 * hashes)))
            <= probability
        )
