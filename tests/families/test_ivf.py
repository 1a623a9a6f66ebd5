"""The IVF family, "learned", against brute force: its recall, its training, and what it stores."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xxhash
from llvmlite import binding

import lshdb
from lshdb.families.ivf import builder, inverted_lists
from lshdb.kernels.vectors.scoring import sort_heaps
from tests.support.vectors import (
    KINDS,
    compute_scores,
    compute_top_k_recall,
    create_loaded_index,
    draw_noise,
    force_method,
    get_ids,
    load_source_vectors,
    plant_neighbours,
    rank_rows,
)

# The first digest is of bytes that the file format fixes. The second is of the calibration, which
# follows the search's arithmetic, but must be the same on every CPU.
PINNED_DIGEST = "8f282497bbcdbdbb 56f53c5854124500"
FORMAT_1_METADATA = "calibration", "centre", "dims", "short_reach", "unit"


def create_ivf_index(db, kind, vectors, metas=None, **options):
    """Return an index that searches its inverted lists even where a scan would be faster."""
    index = create_loaded_index(db, kind, vectors, metas=metas, family="learned", **options)
    force_method(index, "learned buckets")
    return index


def draw_clusters(seed, count, dim=64, clusters=30, spread=0.6):
    centres = draw_noise(seed, clusters, dim)
    return centres[np.arange(count) % clusters] + spread * draw_noise(seed + 1, count, dim)


def assert_recall(index, kind, queries, scores, k=10, recalls=(0.9, 0.99), **options):
    for recall in recalls:
        results = index.query_many(queries, k, recall=recall, **options)
        assert not results[0].guaranteed
        assert compute_top_k_recall(kind, results, scores, k) >= recall - 0.01


def exclude_scores(kind, scores, excluded):
    return np.where(excluded, -np.inf if kind == "cosine" else np.inf, scores)


def hash_stored_columns(index):
    def hash_segment(state):
        [segment] = state.reader.segments
        names = "basis", "centroids", "sizes", "spreads", "codes"
        data = b"".join(segment.columns[name].to_array(np.uint8).tobytes() for name in names)
        metadata = {key: segment.metadata[key] for key in FORMAT_1_METADATA}
        calibration = repr(metadata.pop("calibration")).encode()
        contents = data + repr(metadata).encode(), calibration
        return " ".join(map(xxhash.xxh3_64_hexdigest, contents))

    return index._read(hash_segment)


@pytest.fixture(scope="module")
def passages():
    vectors = load_source_vectors(12_000)
    return vectors[:11_000], vectors[11_000:]


@pytest.mark.parametrize("kind", KINDS)
def test_recall_is_reached_by_scanning_few_codes(db, kind, passages):
    stored, queries = passages
    index, scores = create_ivf_index(db, kind, stored), compute_scores(kind, queries, stored)
    for k in (1, 10, 100):
        assert_recall(index, kind, queries, scores, k, (0.6, 0.9, 0.99))
    explanations = [index.explain(query) for query in queries[:50]]
    assert np.mean([each.candidates for each in explanations]) < len(stored) / 5
    assert np.mean([each.reranked for each in explanations]) < 100
    for each, query_scores, batched in zip(
        explanations, scores, index.query_many(queries), strict=False
    ):
        assert (each.plan, each.recall, each.guaranteed) == ("learned buckets", 0.9, False)
        assert [hit.score for hit in each.hits] == pytest.approx(
            query_scores[get_ids(each.hits)], abs=1e-12
        )
        assert each.hits == batched
    assert index.query_many(stored[:500], 1, recall=0.1, arrays=True).ids.tolist() == [*range(500)]


@pytest.mark.parametrize("kind", KINDS)
def test_recall_after_drift_and_heavy_deletes(db, kind, passages):
    old, old_queries = passages
    new, new_queries = np.split(draw_clusters(1, 6500), [5500])
    index = create_ivf_index(db, kind, old)
    stored = old.copy()
    stored[::2] = new
    for ids in np.array_split(np.arange(0, len(old), 2), 7):
        index.upsert_many(ids, stored[ids])
    both = [(each, compute_scores(kind, each, stored)) for each in (old_queries, new_queries)]
    for queries, scores in both:
        assert_recall(index, kind, queries, scores)
    db.compact()  # One segment now holds both distributions.
    for share in (0, 0.25, 0.8):
        deleted = np.random.default_rng(0).random(len(stored)) < share
        index.delete_many(np.flatnonzero(deleted))
        force_method(index, "learned buckets")
        for queries, scores in both:
            assert_recall(index, kind, queries, exclude_scores(kind, scores, deleted))
    assert db.check() == []


@pytest.mark.parametrize("kind", KINDS)
def test_recall_under_filters_that_follow_the_geometry(db, kind):
    stored, queries = np.split(draw_clusters(2, 10_500, 32), [10_000])
    fields = {
        "cluster": np.arange(10_000) % 30 < 2,
        "side": stored[:, 0] > 0,
        "outliers": (np.arange(10_000) % 30 == 0) | (np.arange(10_000) % 97 == 0),
        "tenth": np.random.default_rng(0).random(10_000) < 0.1,
    }
    metas = [{name: bool(flags[row]) for name, flags in fields.items()} for row in range(10_000)]
    index, scores = create_ivf_index(db, kind, stored, metas), compute_scores(kind, queries, stored)
    for name, flags in fields.items():
        assert_recall(
            index, kind, queries, exclude_scores(kind, scores, ~flags), where={name: True}
        )
    assert get_ids(index.query(queries[0], where={"cluster": "none"})) == []


def test_calibration_finds_the_exact_neighbours_of_held_out_items(db, monkeypatch):
    scan_quantized, outcomes, batches = builder.scan_quantized, set(), []

    def record_outcome(batch, queries, items, *arguments):
        finished_count = scan_quantized(batch, queries, items, *arguments)
        outcomes.add(finished_count == len(items))
        return finished_count

    def record_batch(batch, methods):
        batches.append(batch)
        return sort_heaps(batch, methods)

    monkeypatch.setattr(builder, "scan_quantized", record_outcome)
    monkeypatch.setattr(builder, "sort_heaps", record_batch)
    monkeypatch.setattr("lshdb.storage.builders.STEP_WORK", 200_000)
    vectors = draw_clusters(16, 5000, 160) * np.linspace(0.1, 1, 160, dtype=np.float32)
    for kind in KINDS:
        create_loaded_index(db, kind, vectors, kind, family="learned")
        expected = rank_rows(kind, compute_scores(kind, batches[-1].queries, vectors))[:, :41]
        assert np.array_equal(np.sort(batches[-1].heap_rows), np.sort(expected))
    assert outcomes == {False, True}


@pytest.mark.parametrize("kind", KINDS)
def test_radius_queries_and_exact_search(db, kind, passages):
    stored, queries = passages[0], passages[1][:200]
    index, scores = create_ivf_index(db, kind, stored), compute_scores(kind, queries, stored)
    sign = 1 if kind == "cosine" else -1
    for share in (0.0005, 0.05):
        threshold = sign * np.quantile(sign * scores, 1 - share)
        within = sign * scores >= sign * threshold
        results = index.query_many(queries, threshold=threshold)
        assert all(
            query_scores[get_ids(hits)].all()
            for query_scores, hits in zip(within, results, strict=True)
        )
        assert sum(map(len, results)) >= 0.89 * within.sum()
    score, threshold = (0.99, 0.98999) if kind == "cosine" else (2, 2.0001)
    results = index.query_many(plant_neighbours(kind, stored[:500], score), threshold=threshold)
    assert np.mean([row in get_ids(hits) for row, hits in enumerate(results)]) >= 0.89
    for recall in (0.9999, 1):
        hits = index.query(queries[0], recall=recall)
        assert (hits.recall, hits.guaranteed) == (1, True)
        assert get_ids(hits) == rank_rows(kind, scores[0])[:10].tolist()


def test_pairs_and_duplicates(db):
    originals = draw_clusters(3, 2500)
    stored = np.concatenate((originals, plant_neighbours("cosine", originals[:500], 0.99)))
    index = create_ivf_index(db, "cosine", stored, threshold=0.98)
    planted = {(row, 2500 + row) for row in range(500)}
    pairs = {(a, b) for a, b, _ in index.pairs()}
    dropped = {(kept, id) for id, kept, _ in index.duplicates()}
    for found in (pairs, dropped):
        assert found <= planted
        assert len(found) >= 445


def generate_degenerate_data():
    base = draw_clusters(4, 2300, 24)
    with_outliers = base.copy()
    with_outliers[5], with_outliers[6] = 1e30, -1e25
    yield "outliers", with_outliers
    yield "tiny", base * np.float32(1e-25)
    yield "far from the origin", base + np.float32(1e5)
    yield "tight clusters", draw_clusters(5, 2300, 24, spread=1e-4)
    yield "every length", base * np.exp(4 * draw_noise(6, 2300, 1))
    yield "one dimension", draw_noise(7, 2300, 1)
    yield "two dimensions", draw_noise(8, 2300, 2)
    yield "all equal", np.ones((2300, 5), np.float32)
    yield "few distinct", base[np.arange(2300) % 7]
    yield "low rank", draw_noise(9, 2300, 3) @ draw_noise(10, 3, 200)
    yield "no structure", draw_noise(11, 2300, 400)


@pytest.mark.parametrize(
    "vectors", [pytest.param(v, id=name) for name, v in generate_degenerate_data()]
)
def test_recall_on_degenerate_data(db, vectors):
    stored, queries = vectors[:2000], vectors[2000:]
    index = create_ivf_index(db, "euclidean", stored)
    assert_recall(index, "euclidean", queries, compute_scores("euclidean", queries, stored))
    for row, hits in enumerate(index.query_many(stored[:20], threshold=0)):
        assert row in get_ids(hits)
    assert db.check() == []


def test_small_index_is_scanned_until_a_merge_trains_it(db):
    vectors = draw_clusters(12, 3000)
    index = create_loaded_index(db, "cosine", vectors[:600], family="learned")
    explanation = index.explain(vectors[0])
    assert (explanation.plan, explanation.recall, explanation.guaranteed) == ("scan", 1, True)
    for first in range(600, 3000, 300):
        index.insert_many(range(first, first + 300), vectors[first : first + 300])
    assert "learned buckets" in index.explain(vectors[0]).plan


def test_training_resumed_across_commits_gives_the_same_bytes(path, monkeypatch):
    monkeypatch.setattr("lshdb.write.merge_policy.STEP_BYTES", 50_000)
    monkeypatch.setattr("lshdb.write.merge_policy._MERGE_BYTES_PER_WRITTEN_BYTE", 1)
    monkeypatch.setattr("lshdb.storage.builders.STEP_WORK", 40_000)
    vectors = draw_clusters(13, 2400, 16)
    with lshdb.open(path, create=True) as db:
        expected = hash_stored_columns(
            create_loaded_index(db, "cosine", vectors, "whole", family="learned")
        )
        index = create_loaded_index(db, "cosine", vectors[:1200], family="learned")
        index.insert_many(range(1200, 2400), vectors[1200:])
    for commits in range(100):
        with lshdb.open(path) as db:
            index = db["vectors"]
            assert index.query(vectors[commits])[0].id == commits
            assert db.check() == []
            if not index.stats()["merging"]:
                assert commits >= 3
                assert hash_stored_columns(index) == expected
                return
            with db.transaction():
                index.insert("temporary", vectors[0])
                index.delete("temporary")
    pytest.fail("the merge never ended")


def train_and_hash(path, seed=0):
    raw = np.random.PCG64(0).random_raw((1100, 131)) >> np.uint64(56)
    with lshdb.open(path, create=True) as db:
        return hash_stored_columns(
            create_loaded_index(db, "cosine", raw.cumsum(axis=1), family="learned", seed=seed)
        )


def test_seed_determines_the_trained_bytes(tmp_path):
    assert train_and_hash(tmp_path / "a") == PINNED_DIGEST != train_and_hash(tmp_path / "b", seed=1)


@pytest.mark.parametrize("features", ["", "+avx2,+fma"], ids=["portable", "avx2"])
def test_training_is_deterministic_across_cpu_features(tmp_path, features):
    """`check` encodes a segment again, perhaps on another CPU, and compares the bytes."""
    if features and not binding.get_host_cpu_features().get("avx512f"):
        pytest.skip("without AVX-512, the other tests already run the host's best code path")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    target["LSHDB_FORBID_COMPILE"] = ""  # No cache has kernels for this CPU.
    script = f"import sys, runpy; print(runpy.run_path({__file__!r})[sys.argv[1]](sys.argv[2]))"
    command = [sys.executable, "-c", script, train_and_hash.__name__, str(tmp_path / "database")]
    output = subprocess.check_output(
        command, env=os.environ | target, cwd=Path(lshdb.__file__).parents[1], text=True
    )
    assert output.strip() == PINNED_DIGEST


def test_check_finds_a_code_that_does_not_match_its_vector(db, monkeypatch):
    encode = inverted_lists.encode_residuals

    def encode_with_bit_flip(*arguments):
        codes = encode(*arguments)
        codes[0, -1] ^= 1
        return codes

    with monkeypatch.context() as patched:
        patched.setattr(inverted_lists, "encode_residuals", encode_with_bit_flip)
        create_loaded_index(db, "cosine", draw_clusters(14, 1100), family="learned")
    [fault] = db.check()
    assert "codes" in str(fault)


def test_reindex_switches_family_and_rows_option_raises(db):
    vectors = draw_clusters(15, 4000)
    index = create_loaded_index(db, "cosine", vectors)
    for family in ("learned", "simhash"):
        index.reindex(family=family)
        hits = index.query(vectors[7])
        assert (hits[0].id, hits.guaranteed) == (7, family == "simhash")
    with pytest.raises(lshdb.SpecError, match="leave out rows="):
        db.create_index("other", "cosine", dim=4, family="learned", rows=8)
