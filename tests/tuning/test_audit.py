import random

import numpy as np
import pytest
from scipy.stats import binomtest

import lshdb
from lshdb.families.minhash import MinHash
from lshdb.tuning.recall_statistics import compute_wilson_interval
from tests.support import oracle
from tests.support.cli import run_cli, run_cli_json, use_empty_directory, write_jsonl  # noqa: F401


def make_set_clusters(count, seed=0):
    """Groups of three sets, each a base of 20 tokens with up to four replaced."""
    rng = random.Random(seed)
    bases = [[rng.getrandbits(40) for _ in range(20)] for _ in range(count // 3)]
    return [
        base[(changed := rng.randrange(5)) :] + [rng.getrandbits(40) for _ in range(changed)]
        for base in bases
        for _ in range(3)
    ]


@lshdb.register_family
class OverstatedProbabilityFamily(MinHash):
    name = "overstated"

    @classmethod
    def collision_probability(cls, spec, score):
        return score**0.1


@pytest.fixture
def low_recall_index(db):
    """Return an index that misses many matches, and its values by id."""
    index = db.create_index("sets", "set", threshold=0.65, recall=0.4, rows=4, tables=3)
    items = dict(enumerate(make_set_clusters(330)))
    index.insert_many(list(items), items.values(), ({"odd": id % 2} for id in items))
    index.delete_many(range(0, 60, 7))
    index.insert(1000, items[1], {"odd": 0})
    return index, {item.id: item.value for item in index.items()}


@pytest.mark.parametrize("where", [None, {"odd": 1}])
def test_audit_counts_match_brute_force(low_recall_index, where):
    index, items = low_recall_index
    allowed = {id: value for id, value in items.items() if not where or id % 2}
    pairs = [
        (score, other in {hit.id for hit in index.query(value, where=where)})
        for id, value in items.items()
        for other, score in oracle.search_brute_force(allowed, value, 0.65)
        if other != id
    ]
    audit = index.audit(where=where)
    found = sum(was_found for _, was_found in pairs)
    assert (audit.queries, audit.pairs, audit.found) == (len(items), len(pairs), found)
    assert 0.4 < audit.interval[0] < audit.recall == found / len(pairs) < audit.interval[1] < 1
    assert audit.passed
    for band in audit.bands:
        band_hits = [
            hit for score, hit in pairs if band.low <= score < band.high + (band.high == 1)
        ]
        assert (band.pairs, band.found) == (len(band_hits), sum(band_hits))
    assert sum(band.pairs for band in audit.bands) == len(pairs)


def test_audit_excludes_self_matches_of_explicit_queries(low_recall_index):
    index, items = low_recall_index
    explicit, sampled = index.audit(iter(items.values())), index.audit()
    assert (explicit.pairs, explicit.found) == (sampled.pairs, sampled.found)


def test_sample_has_requested_size_and_depends_on_seed(low_recall_index):
    index, _ = low_recall_index
    assert index.audit(sample=100) == index.audit(sample=100) != index.audit(sample=100, seed=1)
    assert index.audit(sample=100).queries == 100
    with pytest.raises(lshdb.InvalidValueError, match="mutually exclusive"):
        index.audit([[1]], sample=5)


def test_audit_reports_insufficient_true_pairs(db):
    index = db.create_index("sets", "set")
    assert (index.audit().queries, index.audit().recall) == (0, None)
    index.insert_many(range(302), [[n] for n in [*range(300), 0, 1]])
    audit = index.audit()
    assert (audit.pairs, audit.recall, audit.interval, audit.passed) == (4, None, None, None)
    assert "too few true pairs" in str(audit)


def test_audit_fails_when_collision_probability_is_overstated(db, path):
    index = db.create_index("sets", "set", family="overstated", threshold=0.65, rows=8, tables=4)
    index.insert_many(range(300), make_set_clusters(300))
    assert index.audit().passed is False
    assert "less than promised" in run_cli("audit", path, code=1).stdout


@pytest.mark.parametrize("stored", [True, False])
def test_top_k_recall_matches_numpy(db, stored):
    points = np.random.default_rng(0).standard_normal((20_200, 48), np.float32)
    index = db.create_index("points", "euclidean", dim=48, recall=0.3)
    index.insert_many(range(20_000), points[:20_000])
    queries = points[:200] if stored else points[20_000:]
    audit = index.audit(queries, k=5)
    recalls = []
    for query, hits in zip(queries, index.query_many(queries, 5 + stored), strict=True):
        nearest = np.argsort(np.linalg.norm(points[:20_000] - query, axis=1))[stored : 5 + stored]
        recalls.append(np.isin(nearest, [hit.id for hit in hits]).mean())
    assert audit.pairs == sum(band.pairs for band in audit.bands) == 1000
    assert audit.bands[0].low > audit.bands[-1].low
    assert audit.recall == pytest.approx(np.mean(recalls))
    assert audit.recall < 0.99


def test_any_item_tied_at_rank_k_counts_as_found(db):
    index = db.create_index("sets", "set", threshold=0.5, recall=0.2, rows=2, tables=1)
    sets = [[f"a{n // 30}", f"b{n // 30}", n] for n in range(900)]
    index.insert_many(range(900), sets)
    others = sum(len(hits) > 1 for hits in index.query_many(sets))
    audit = index.audit(k=1)
    assert (audit.pairs, audit.found) == (900, others)


@pytest.mark.parametrize(("found", "trials"), [(0, 20), (19, 20), (500, 500), (310, 1000)])
def test_confidence_interval_is_the_wilson_interval(found, trials):
    expected = binomtest(found, trials).proportion_ci(method="wilson")
    assert compute_wilson_interval(found / trials, trials) == pytest.approx(tuple(expected))


def test_the_command_audits_a_file_and_locates_an_invalid_record(low_recall_index, path, db):
    index, items = low_recall_index
    queries = [[*sorted(value)[1:], "new"] for value in items.values()]
    write_jsonl("queries.jsonl", [{"tokens": query} for query in queries])
    [result] = run_cli_json("audit", path, "--file", "queries.jsonl", "--threshold", 0.7)
    assert (result["recall"], result["passed"]) == (
        index.audit(queries, threshold=0.7).recall,
        True,
    )
    assert "95% interval" in run_cli("audit", path).stdout
    db.create_index("vectors", "cosine", dim=2)
    write_jsonl("vectors.jsonl", [{"vector": [float(n != 40), 0.0]} for n in range(50)])
    failed = run_cli("audit", path, "--index", "vectors", "--file", "vectors.jsonl", code=2)
    assert "vectors.jsonl" in failed.stderr
    assert "41" in failed.stderr
