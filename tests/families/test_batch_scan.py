"""A batch of exact Jaccard queries takes one pass over the items, in a kernel of its own."""

import random

import pytest

from tests.support import oracle


@pytest.mark.parametrize("threshold", [0, 0.25, 0.5, 1])
@pytest.mark.parametrize("k", [None, 1, 7, 1000])
def test_batch_scan_equals_brute_force(db, small, threshold, k):
    rng = random.Random(1)
    sets = [rng.choices(range(25), k=rng.randrange(7)) for _ in range(190)]
    items, queries = dict(enumerate(sets[:150])), [*sets[130:], ["unseen"]]
    index = db.create_index("sets", "set", recall=1)
    index.insert_many(range(100), sets[:100])
    index.insert_many(range(100, 148), sets[100:148])
    index.insert_many([148, 149], sets[148:150])
    index.delete_many(deleted_ids := [0, 1, 50, 120])
    items = {id: value for id, value in items.items() if id not in deleted_ids}
    for query, hits in zip(queries, index.query_many(queries, k, threshold), strict=True):
        assert oracle.get_scored_ids(hits) == oracle.search_brute_force(items, query, threshold, k)
