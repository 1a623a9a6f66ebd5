import math
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

import lshdb
from lshdb.common.cost_model import Costs
from lshdb.common.spec import make_spec
from lshdb.dedupe.planner import plan_join
from lshdb.families.bit_sampling.builder import BucketBoundsBuilder
from lshdb.families.bit_sampling.family import BitSampling
from lshdb.families.bit_sampling.probabilities import (
    compute_miss_probabilities,
    compute_probe_schedule,
    compute_sketch_limits,
)
from lshdb.kinds import bit_planes, make_kind
from lshdb.storage.builders import Step
from tests.support.oracle import get_scored_ids
from tests.support.vectors import draw_noise, load_source_vectors


def make_random_bits(rng, count, bits):
    return rng.random((count, bits)) < 0.5


def flip_bits(rng, codes, distances):
    """Return `codes` with exactly `distances` bits flipped in each row."""
    ranks = rng.random(codes.shape).argsort(axis=1)
    return codes ^ (ranks < np.reshape(distances, (-1, 1)))


def make_clustered_codes(rng, count, bits):
    centres = make_random_bits(rng, count // 20, bits)[rng.integers(count // 20, size=count)]
    return flip_bits(rng, centres, rng.integers(bits // 8 + 1, size=count))


def search_brute_force(items, query, radius=math.inf, k=None):
    """Brute force over a dict of id to unpacked bits, in insertion order."""
    distances = (np.array(list(items.values())) != query).sum(axis=1).tolist()
    hits = [hit for hit in zip(items, distances, strict=True) if hit[1] <= radius]
    return sorted(hits, key=lambda hit: hit[1])[:k]


def make_family(**options):
    spec = BitSampling.complete_spec(make_spec("hamming", options))
    return BitSampling(make_kind(spec), BitSampling.draw(spec))


def compute_keys(family, codes):
    return family.compute_stored_keys(family.kind.encode_values(codes))


@pytest.fixture
def prefer_tables(monkeypatch):
    """Set costs so that the planner probes tables even on a small index."""
    costs = Costs(BitSampling.costs, scanned_bytes=1e3, reranked=1e4, buckets=1)
    monkeypatch.setattr(BitSampling, "costs", costs)


@pytest.fixture
def prefer_sketches(monkeypatch):
    """Set costs so that the planner uses a sketch scan even on a small index."""
    monkeypatch.setattr(BitSampling, "costs", Costs(BitSampling.costs, buckets=1e12))
    monkeypatch.setattr(bit_planes, "_MIN_SKETCHED_BYTES", 0)


PLANS = {"planned": "db", "tables": "prefer_tables", "sketches": "prefer_sketches"}


@pytest.mark.parametrize("bits", [1, 8, 13, 64, 100, 128, 192, 256, 520, 2112])
@pytest.mark.parametrize("plan", PLANS)
def test_exact_searches_equal_brute_force(db, request, bits, plan):
    request.getfixturevalue(PLANS[plan])
    rng = np.random.default_rng(bits)
    codes = make_clustered_codes(rng, 1500, bits)
    index = db.create_index("codes", "hamming", bits=bits, recall=1)
    index.insert_many(range(1400), np.packbits(codes[:1400], axis=1))
    index.insert_many(range(1400, 1500), codes[1400:])
    items, queries = dict(enumerate(codes)), flip_bits(rng, codes[::41], min(bits, 2))
    for radius, k in (None, 1), (None, 70), (0, None), (bits // 8 + 0.5, None), (bits // 6, 3):
        expected = [
            search_brute_force(items, q, math.inf if radius is None else radius, k) for q in queries
        ]
        results = index.query_many(queries, k, radius)
        assert list(map(get_scored_ids, results)) == expected
        assert [get_scored_ids(index.query(query, k, radius)) for query in queries[:5]] == expected[
            :5
        ]
        assert {hits.recall for hits in results} == {1.0}
    assert (
        len(index.query(queries[0], threshold=math.inf))
        == len(index.query(queries[0], 9999))
        == 1500
    )


@pytest.mark.parametrize("bits", [64, 127, 256])
def test_a_scan_is_exact_for_codes_of_any_density_in_several_tiles(db, prefer_sketches, bits):
    rng = np.random.default_rng(bits)
    densities = np.array([0, 0.03, 0.3, 0.5, 0.7, 0.97, 1])
    codes = rng.random((15_000, bits)) < rng.choice(densities, (15_000, 1))
    queries = rng.random((len(densities), bits)) < densities[:, None]
    index = db.create_index("codes", "hamming", bits=bits, recall=1)
    index.insert_many(range(len(codes)), codes)
    distances = (codes != queries[:, None]).sum(axis=2)
    for radius in 0, 3, bits // 2, bits - 1, bits:
        result = index.query_many(queries, threshold=radius, arrays=True)
        for ids, query_distances in zip(
            np.split(result.ids, result.starts[1:-1]), distances, strict=True
        ):
            assert np.array_equal(np.sort(ids), np.flatnonzero(query_distances <= radius))


@pytest.mark.parametrize("plan", PLANS)
def test_filters_deletes_and_merges(db, small, request, plan):
    request.getfixturevalue(PLANS[plan])
    rng = np.random.default_rng(1)
    bits = 130 if plan == "sketches" else 64
    codes = make_clustered_codes(rng, 900, bits)
    index = db.create_index("codes", "hamming", bits=bits, recall=1)
    items = {}
    for start_row in range(0, 900, 90):
        ids = [int(id) for id in rng.choice(600, 90, replace=False)]
        index.upsert_many(ids, codes[start_row : start_row + 90], [{"n": id % 50} for id in ids])
        for id, code in zip(ids, codes[start_row:], strict=False):
            items.pop(id, None)
            items[id] = code
        deleted_ids = list(items)[::9]
        index.delete_many(deleted_ids)
        items = {id: code for id, code in items.items() if id not in deleted_ids}
        query = codes[start_row]
        assert get_scored_ids(index.query(query, 8)) == search_brute_force(items, query, k=8)
        assert get_scored_ids(index.query(query, threshold=11)) == search_brute_force(
            items, query, 11
        )
        filtered_items = {id: code for id, code in items.items() if id % 50 == ids[1] % 50}
        assert get_scored_ids(
            index.query(query, 20, where={"n": ids[1] % 50})
        ) == search_brute_force(filtered_items, query, k=20)
    assert db.check() == []


@pytest.mark.parametrize("bits", [64, 256])
def test_small_radii_are_exact_at_any_recall(db, prefer_tables, bits):
    rng = np.random.default_rng(2)
    index = db.create_index("codes", "hamming", bits=bits, recall=0.5)
    codes, radius = make_random_bits(rng, 3000, bits), 2 * index.spec.tables - 1
    index.insert_many(range(3000), codes)
    queries = flip_bits(rng, codes, radius)
    assert index.explain(queries[0], threshold=radius).plan == "tables"
    result = index.query_many(queries, threshold=radius, arrays=True)
    assert result.ids.tolist() == list(range(3000))
    assert result.recall.min() == 1


@pytest.mark.parametrize("recall", [0.5, 0.9, 0.99])
@pytest.mark.parametrize(
    ("options", "distance"),
    [({"bits": 256}, 36), ({"bits": 1024}, 150), ({"bits": 64, "rows": 20, "tables": 12}, 12)],
)
def test_recall_holds_exactly_on_the_radius(db, prefer_tables, options, distance, recall):
    rng = np.random.default_rng(3)
    index = db.create_index("codes", "hamming", recall=recall, **options)
    codes = make_random_bits(rng, 2000, options["bits"])
    index.insert_many(range(2000), codes)
    queries = flip_bits(rng, codes, distance)
    assert index.explain(queries[0], threshold=distance).plan == "tables"
    for options in {"threshold": distance}, {"k": 1}:
        results = index.query_many(queries, **options)
        match_count = sum((id, distance) in get_scored_ids(hits) for id, hits in enumerate(results))
        reported_recall = min(hits.recall for hits in results)
        assert reported_recall >= recall
        assert match_count >= stats.binom.ppf(1e-4, 2000, reported_recall)
        if recall == 0.5 and "threshold" in options:
            assert match_count < 2000  # The search must not be exact.


@pytest.mark.parametrize("recall", [0.5, 0.9, 0.99])
@pytest.mark.parametrize(("bits", "distance"), [(128, 25), (256, 60), (1100, 350)])
def test_a_sketch_scan_keeps_its_recall_on_the_radius(db, prefer_sketches, bits, distance, recall):
    rng = np.random.default_rng(6)
    index = db.create_index("codes", "hamming", bits=bits, recall=recall)
    codes = make_random_bits(rng, 2000, bits)
    index.insert_many(range(2000), codes)
    queries = flip_bits(rng, codes, distance)
    explanation = index.explain(queries[0], threshold=distance)
    assert (explanation.plan, explanation.recall) == ("sketch scan", recall)
    assert explanation.counts["streamed_bytes"] < 2000 * bits / 8
    results = index.query_many(queries, threshold=distance)
    match_count = sum((id, distance) in get_scored_ids(hits) for id, hits in enumerate(results))
    assert match_count >= stats.binom.ppf(1e-4, 2000, recall)
    assert recall > 0.5 or match_count < 2000  # The search must not be exact.


@pytest.mark.parametrize(("plan", "bits"), [("tables", 128), ("sketches", 1024)])
def test_top_k_delivers_its_recall_on_real_data(db, request, plan, bits):
    request.getfixturevalue(PLANS[plan])
    vectors = load_source_vectors(4200)
    codes = (vectors - vectors.mean(axis=0)) @ draw_noise(8, 64, bits) > 0
    stored, queries = codes[:4000], codes[4000:]
    index = db.create_index("codes", "hamming", bits=bits)
    index.insert_many(range(4000), stored)
    tenth_distances = [np.sort((stored != query).sum(axis=1))[9] for query in queries]
    for recall in 0.5, 0.9, 0.99, 1:
        result = index.query_many(queries, recall=recall, arrays=True)
        assert np.mean(tenth_distances >= result.scores.reshape(-1, 10).T) >= recall
        assert recall == 1 or result.recall.min() < 1  # The search must not be exact.


def test_sketch_recall_holds_when_adjacent_bits_differ():
    limit = compute_sketch_limits(256, 64, 0.1)[40]
    orders = (make_family(bits=256, seed=seed).kind.plane_layout.bit_order for seed in range(400))
    missed = sum((order[:64] < 40).sum() > limit for order in orders)
    assert 0 < missed <= stats.binom.isf(1e-4, 400, 0.1)


def test_scan_abandons_a_sketch_that_rejects_no_rows(db, prefer_sketches):
    codes = np.random.default_rng(7).random((3000, 512)) < 0.02
    index = db.create_index("codes", "hamming", bits=512, recall=1)
    index.insert_many(range(3000), codes)
    explanation = index.explain(codes[0], k=5)
    assert get_scored_ids(explanation.hits) == search_brute_force(
        dict(enumerate(codes)), codes[0], k=5
    )
    assert explanation.reranked < 700


@pytest.mark.parametrize("bits", [200, 5000])
def test_sketch_limits_are_hypergeometric_quantiles(bits):
    distances = np.arange(0, bits + 1, bits // 100 + 1)
    limits = compute_sketch_limits(bits, 128, 0.001)[distances]
    quantiles = stats.hypergeom.isf(0.001, bits, distances, 128)
    assert 0 <= (limits - quantiles).min() <= (limits - quantiles).max() <= (bits > 256) * 3


def test_recall_of_disjoint_tables_equals_exhaustive_enumeration():
    steps = compute_probe_schedule(14, 4, 3, 0.3)
    approximate_steps = np.flatnonzero(steps[:, 0] > steps[:, 1])
    assert len(approximate_steps) > 2
    for step in approximate_steps:
        covered, _, step_recall = steps[step]
        cases = np.array(list(combinations(range(14), int(covered)))) // 4
        differing = (cases[:, :, None] == np.arange(3)).sum(axis=1)
        assert step_recall == pytest.approx(
            ((differing * 3 + np.arange(3)).min(axis=1) < step).mean()
        )


def test_table_recall_holds_when_adjacent_bits_differ():
    """The probability is over the seed, so it must hold for one fixed, worst-case pair."""
    pair = np.zeros((2, 256), bool)
    pair[1, :40] = True
    steps = compute_probe_schedule(256, 21, 12, 0.7)
    step = int(np.searchsorted(steps[:, 0], 40))
    match_count = 0
    for seed in range(600):
        keys = compute_keys(make_family(bits=256, seed=seed), pair)
        match_count += (np.bitwise_count(keys[0] ^ keys[1]) * 12 + np.arange(12)).min() < step
    assert match_count >= stats.binom.ppf(1e-4, 600, steps[step, 2])


@pytest.mark.parametrize("distance", [8, 64, 128, 200])
def test_collision_rate_of_one_bit_matches_the_formula(distance):
    rng = np.random.default_rng(distance)
    family = make_family(bits=256, rows=1, tables=16)
    codes = make_random_bits(rng, 4000, 256)
    rate = np.mean(
        compute_keys(family, codes) == compute_keys(family, flip_bits(rng, codes, distance))
    )
    assert BitSampling.collision_probability(family.spec, distance) == 1 - distance / 256
    assert rate == pytest.approx(1 - distance / 256, abs=0.008)


def test_miss_probabilities_are_hypergeometric_tails():
    expected = stats.hypergeom.sf(np.arange(-1, 5)[:, None], 64, np.arange(65), 21)
    np.testing.assert_allclose(compute_miss_probabilities(64, 21, 4), expected, atol=1e-12)


def test_keys_and_bit_order_are_pinned():
    keys = compute_keys(make_family(bits=64, seed=7), [bytes.fromhex("d1c4b0a39e8f7265")])
    assert keys.tolist() == [[2995470336, 4152510464, 2992265216]]
    order = make_family(bits=12, seed=7).kind.plane_layout.bit_order
    assert order.tolist() == [6, 11, 5, 2, 8, 9, 4, 7, 3, 10, 0, 1]


def test_planner_probes_sublinearly_and_scans_for_a_wide_radius(db):
    rng = np.random.default_rng(4)
    codes = rng.integers(256, size=(200_000, 32), dtype=np.uint8)
    query = flip_bits(rng, np.unpackbits(codes[:1], axis=1).view(bool), 20)[0]
    work = []
    for size in 25_000, 200_000:
        index = db.create_index(str(size), "hamming", bits=256)
        index.insert_many(range(size), codes[:size])
        explanation = index.explain(query, threshold=20)
        assert (explanation.plan, get_scored_ids(explanation.hits)) == ("tables", [(0, 20)])
        work.append(explanation.buckets + explanation.candidates)
    assert work[1] < min(3 * work[0], 2000)
    assert index.explain(query, k=1).plan == "tables"
    far = index.explain(query, threshold=90)
    assert (far.plan, far.recall) == ("sketch scan", 0.99)
    assert index.explain(query, threshold=90, recall=1).plan == "scan"


def test_hot_bucket_returns_every_match(db):
    index = db.create_index("codes", "hamming", bits=64)
    index.insert_many(range(50_000), np.zeros((50_000, 8), np.uint8))
    assert index.query_many([1], threshold=1, arrays=True).ids.tolist() == list(range(50_000))
    assert get_scored_ids(index.query(3, k=3)) == [(0, 2), (1, 2), (2, 2)]


def test_corrupt_bucket_offsets_are_clamped(db, prefer_tables, monkeypatch):
    iter_steps = BucketBoundsBuilder.iter_steps
    rng = np.random.default_rng(5)

    def iter_corrupting_steps(self, build):
        yield from iter_steps(self, build)
        shape = build.segment.columns["directory"].row_count, 2
        noise = rng.integers(2**32, size=shape, dtype=np.uint32)
        noise >>= rng.integers(32, size=shape, dtype=np.uint32)
        yield Step(0, lambda: build.replace_array("directory", noise))

    codes = make_random_bits(rng, 1000, 64)
    index = db.create_index("codes", "hamming", bits=64)
    with monkeypatch.context() as patch:
        patch.setattr(BucketBoundsBuilder, "iter_steps", iter_corrupting_steps)
        index.insert_many(range(1000), codes)
    for id, hits in enumerate(index.query_many(codes, threshold=4)):
        assert get_scored_ids(hits) in ([], [(id, 0)])
    assert "directory" in str(db.check())


CODE = bytes.fromhex("d1c4b0a39e8f7265")
PACKED = np.frombuffer(CODE, np.uint8)


@pytest.mark.parametrize(
    "value",
    [
        bytearray(CODE),
        memoryview(CODE),
        CODE.hex(),
        0xD1C4B0A39E8F7265,
        0xD1C4B0A39E8F7265 - 2**64,
        np.uint64(0xD1C4B0A39E8F7265),
        list(CODE),
        PACKED,
        PACKED.view(np.int8),
        PACKED.astype(">i4"),
        np.repeat(PACKED, 2)[::2],
        np.unpackbits(PACKED),
        np.unpackbits(PACKED).astype(bool).reshape(8, 8),
    ],
    ids=lambda value: type(value).__name__,
)
def test_all_input_types_encode_to_the_same_code(db, value):
    index = db.create_index("codes", "hamming", bits=64)
    index.insert("one", value)
    index.insert_many(["many"], np.asfortranarray([value]) if hasattr(value, "dtype") else [value])
    assert [item.value for item in index.items()] == [CODE, CODE]
    assert get_scored_ids(index.query(value)) == [("one", 0), ("many", 0)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"abc", "12 bits .* has 3 bytes"),
        (b"\0\1", "bits set after its first 12"),
        (4096, "13 bits as an integer"),
        (-2049, "13 bits as an integer"),
        ("zz00", "hexadecimal"),
        ([256, 0], "from 0 to 255, but this one has 256"),
        ([2] * 12, "from 0 to 1"),
        ([True] * 13, "has 13 bits"),
        ([], "not an array of float64"),
        (np.zeros(12), "not an array of float64"),
        ([[1], [1, 2]], "not list"),
        (None, "not NoneType"),
        (True, "not bool"),
        (1.0, "not float"),
    ],
)
def test_invalid_code_error_names_the_id_and_nothing_is_written(db, value, message):
    index = db.create_index("codes", "hamming", bits=12)
    with pytest.raises(
        lshdb.InvalidValueError if "not " not in message else TypeError, match=f"'bad'.*{message}"
    ):
        index.insert_many(["good", "bad"], [0xFFF, value])
    assert len(index) == 0


def test_hexadecimal_may_end_in_half_a_byte(db):
    index = db.create_index("codes", "hamming", bits=12)
    index.insert_many(["digits", "bytes", "number"], ["a5f", "a5f0", 0xA5F])
    assert {item.value for item in index.items()} == {b"\xa5\xf0"}


def test_invalid_matrix_row_error_names_the_id(db):
    index = db.create_index("codes", "hamming", bits=16)
    with pytest.raises(ValueError, match=r"item 'c'.*has -1"):
        index.insert_many(list("abc"), np.array([[1, 2], [3, 4], [5, -1]]))
    with pytest.raises(lshdb.SpecError, match="at most 16"):
        db.create_index("wide", "hamming", bits=16, rows=17)


@pytest.mark.parametrize(("rows", "join"), [(21, "BucketJoin"), (4, "SearchJoin")])
def test_bucket_join_and_search_join_equal_brute_force(db, rows, join):
    codes = make_clustered_codes(np.random.default_rng(0), 600, 128)
    index = db.create_index("codes", "hamming", bits=128, rows=rows, tables=6, threshold=5)
    index.insert_many(range(600), np.packbits(codes, axis=1))
    index.delete_many(range(0, 600, 7))
    live = [id for id in range(600) if id % 7]
    distances = (codes[:, None] != codes).sum(axis=2)
    pairs = {(a, b, distances[a, b]) for a, b in combinations(live, 2) if distances[a, b] <= 5}
    kept = []
    for id in live:
        if not (distances[id, kept] <= 5).any():
            kept.append(id)

    def get_join_class(state):
        family = state.definition.algorithm
        return type(plan_join(family, state.reader, family.default_parameters)).__name__

    assert index._read(get_join_class) == join
    assert len(pairs) > 20
    assert set(index.pairs()) == pairs
    assert {duplicate.dropped for duplicate in index.duplicates()} == set(live) - set(kept)
