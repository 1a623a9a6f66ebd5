"""db.merge and `lshdb merge`."""

import random
from unittest.mock import patch

import pytest

import lshdb
from lshdb.families.minhash import MinHash
from tests.support.cli import make_text, run_cli, run_cli_json
from tests.support.oracle import get_scored_ids, search_brute_force
from tests.support.scale import OPTIONS, make_values, read_contents


def create_database(path, items, name="main", **options):
    with lshdb.open(path, create=True) as db:
        db.create_index(name, "text", **options).insert_many(
            list(items), map(make_text, items.values())
        )
    return path


def make_seeds(start, end):
    return {n: n for n in range(start, end)}


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_merged_index_equals_one_built_from_all_items(kind, small, db, tmp_path):
    values = make_values(kind, 120)
    metas = [{"n": n} for n in range(120)]
    expected = db.create_index("whole", kind, **OPTIONS[kind])
    expected.insert_many(range(120), values, metas)
    expected.delete_many(range(0, 120, 9))
    for start, end in (0, 50), (50, 52), (52, 120):
        with lshdb.open(tmp_path / f"from{start}", create=True) as source:
            index = source.create_index("main", kind, **OPTIONS[kind])
            index.insert_many(
                range(start, end - 1), values[start : end - 1], metas[start : end - 1]
            )
            index.insert(end - 1, values[end - 1], metas[end - 1])
            index.delete_many(range(0, 120, 9))
            assert db.merge(source) == {"main": len(index)}
    assert read_contents(db["main"]) == read_contents(expected)
    assert db["main"].query_many(values) == expected.query_many(values)
    assert db.check() == []


@pytest.mark.parametrize("on_clash", ["replace", "skip"])
@pytest.mark.parametrize("seed", range(4))
def test_conflicts_follow_on_clash(on_clash, seed, small, path, tmp_path):
    rng, model = random.Random(seed), {}
    for source_index in range(6):
        incoming = {}
        with lshdb.open(tmp_path / str(source_index), create=True) as source:
            index = source.create_index("main", "set", threshold=0.5)
            for _ in range(rng.randrange(1, 5)):
                ids = rng.sample(range(80), rng.choice([1, 2, 30]))
                sets = [set(rng.sample(range(9), 5)) for _ in ids]
                index.upsert_many(ids, sets)
                incoming = {k: v for k, v in incoming.items() if k not in ids}
                incoming |= dict(zip(ids, sets, strict=True))
        old_count = len(model)
        if on_clash == "replace":
            model = {id: value for id, value in model.items() if id not in incoming}
        model |= {id: value for id, value in incoming.items() if id not in model}
        with lshdb.open(path, create=True) as db:
            assert db.merge(source.path, on_clash=on_clash) == {"main": len(model) - old_count}
        with lshdb.open(path) as db:
            assert [(item.id, item.value) for item in db["main"].items()] == list(model.items())
            query = {0, 1, 2, 3, 4}
            assert get_scored_ids(db["main"].query(query, recall=1)) == search_brute_force(
                model, query, 0.5
            )


@pytest.mark.parametrize("source_items", [make_seeds(299, 600), {"new": 1, 5: 2}])
def test_a_conflict_raises_and_writes_nothing(source_items, path, tmp_path):
    create_database(path, make_seeds(0, 300))
    create_database(tmp_path / "other", {1: 1}, name="first")
    create_database(tmp_path / "other", source_items)
    with lshdb.open(path) as db:
        with pytest.raises(lshdb.ExistsError, match="on_clash") as raised:
            db.merge(tmp_path / "other")
        assert raised.value.id in (299, 5)
        assert list(db) == ["main"]
        assert list(db["main"]) == list(range(300))


def test_items_in_segments_are_not_hashed_again(db, tmp_path):
    paths = [create_database(tmp_path / str(n), make_seeds(n, n + 300)) for n in (0, 300)]
    with patch.object(MinHash, "keys", side_effect=AssertionError):
        for path in paths:
            db.merge(path)
    assert db["main"].query(make_text(450))[0].id == 450


def test_invalid_merges_raise(path, tmp_path):
    create_database(path, {1: 1})
    create_database(tmp_path / "seeded", {2: 2}, seed=7)
    with lshdb.open(path) as db:
        with pytest.raises(lshdb.SpecError, match=r"\(seed=0\) in .* \(seed=7\) in .*seeded"):
            db.merge(tmp_path / "seeded")
        with pytest.raises(lshdb.InvalidValueError, match="itself"):
            db.merge(path)
        with pytest.raises(lshdb.InvalidValueError, match="on_clash"):
            db.merge(tmp_path / "seeded", on_clash="first")
        with pytest.raises(lshdb.NotFoundError, match="mian"):
            db.merge(tmp_path / "seeded", indexes=["mian"])
        with pytest.raises(lshdb.DatabaseNotFoundError):
            db.merge(tmp_path / "missing")
        assert list(db["main"]) == [1]


def test_a_merge_rolls_back_with_its_transaction(db, tmp_path):
    with pytest.raises(KeyError), db.transaction():
        db.merge(create_database(tmp_path / "other", make_seeds(0, 300)))
        assert len(db["main"]) == 300
        raise KeyError
    assert list(db) == []


def test_merge_command_is_atomic_across_sources(path, tmp_path):
    a, b = (
        create_database(tmp_path / "a", make_seeds(0, 300)),
        create_database(tmp_path / "b", make_seeds(290, 600)),
    )
    create_database(b, {1: 1}, name="extra")
    assert "no database" in run_cli("merge", path, a, tmp_path / "typo", code=2).stderr
    assert not path.exists()
    assert "--on-clash" in run_cli("merge", path, a, b, code=2).stderr
    assert run_cli_json("merge", path, a, b, "--on-clash", "skip", "--index", "main") == [
        {"index": "main", "added": 600, "items": 600}
    ]
    assert "'extra' now has 1." in run_cli("merge", path, b, "--on-clash", "replace").stdout
