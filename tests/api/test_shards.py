"""Several databases read as one index."""

import pickle
import subprocess
import sys

import pytest

import lshdb
from tests.support.cli import ROOT
from tests.support.oracle import get_scored_ids, search_brute_force
from tests.support.scale import OPTIONS, make_values, read_contents


def write_shard(path, ids, values, kind="set", name="main", **options):
    with lshdb.open(path, create=True) as db:
        index = db.create_index(name, kind, exist_ok=True, **OPTIONS[kind] | options)
        index.insert_many(ids, values, [{"odd": id % 2} for id in ids])
    return path


@pytest.mark.parametrize("kind", OPTIONS)
def test_shards_match_a_single_index(kind, small, tmp_path):
    values = make_values(kind, 120)
    merged_path = write_shard(tmp_path / "merged_path", range(120), values, kind)
    # The second is all write buffer, and the third is empty.
    for shard_index, ids in enumerate([range(50), range(50, 53), range(0), range(53, 120)]):
        write_shard(
            tmp_path / "shards" / f"{shard_index}.lsh", ids, [values[id] for id in ids], kind
        )
    for path in merged_path, tmp_path / "shards" / "0.lsh":
        with lshdb.open(path) as db:
            db["main"].delete_many(range(0, 50, 7))
    with lshdb.open(merged_path) as db, lshdb.open_shards(tmp_path / "shards") as shards:
        single = db["main"]
        assert (len(shards), shards.spec) == (len(single), single.spec)
        assert read_contents(shards) == read_contents(single)
        assert 7 not in shards and shards[51].meta == {"odd": 1}
        for arguments in {}, {"k": 2}, {"where": {"odd": 1}}, {"recall": 1}:
            assert shards.query_many(values, **arguments) == single.query_many(values, **arguments)
        assert list(shards.duplicates()) == list(single.duplicates()) != []


def test_calls_see_new_commits_and_iterators_keep_their_snapshot(tmp_path):
    sets = dict(enumerate(make_values("set", 600)))
    paths = [
        write_shard(tmp_path / str(n), range(n, n + 300), list(sets.values())[n : n + 300])
        for n in (0, 300)
    ]
    with lshdb.open_shards(paths) as shards, lshdb.open(paths[1]) as db:
        old_iterator = iter(shards)
        db["main"].delete_many(range(300, 600))
        db["main"].insert(1000, sets[0])
        db.compact()
        stored = {id: sets[id] for id in range(300)} | {1000: sets[0]}
        assert get_scored_ids(shards.query(sets[0], recall=1)) == search_brute_force(
            stored, sets[0], 0.6
        )
        assert list(old_iterator) == list(range(600))
        unfinished = iter(shards)
    with pytest.raises(lshdb.ClosedError):
        next(unfinished)
    with pytest.raises(lshdb.ClosedError):
        len(shards)


@pytest.mark.parametrize("row_count", [2, 700])
def test_id_in_two_shards_raises_until_one_copy_is_deleted(tmp_path, monkeypatch, row_count):
    monkeypatch.setattr("lshdb.api.shard_conflicts._KEYS_PER_PARTITION", 500)
    paths = [
        write_shard(tmp_path / str(shard), range(shard, 3 * row_count, 3), [{0}] * row_count)
        for shard in range(3)
    ]
    with lshdb.open_shards(paths) as shards, lshdb.open(paths[2]) as db:
        db["main"].insert(3, {1})
        for call in lambda: len(shards), lambda: lshdb.open_shards(paths):
            with pytest.raises(lshdb.ExistsError, match=r"id 3 is in both .*0 and .*2") as raised:
                call()
            assert raised.value.id == 3
        with lshdb.open(paths[0]) as first_db:
            first_db["main"].delete(3)
        assert (len(shards), shards[3].value) == (3 * row_count, {1})


def test_shards_pickle_as_their_paths(tmp_path):
    paths = [write_shard(tmp_path / str(id), [id], [{id}]) for id in range(2)]
    with lshdb.open_shards(paths) as shards, pickle.loads(pickle.dumps(shards)) as copy:
        assert list(copy) == [0, 1]


def test_150_shards_fit_in_the_address_space(tmp_path):
    paths = [write_shard(tmp_path / str(id), [id], [{id}]) for id in range(150)]
    with lshdb.open_shards(paths) as shards:
        assert get_scored_ids(shards.query({149})) == [(149, 1.0)]


def test_invalid_shards_and_writes_raise(tmp_path):
    a, b = write_shard(tmp_path / "a", [1], [{1}]), write_shard(tmp_path / "b", [2], [{2}], seed=5)
    with pytest.raises(lshdb.SpecError, match="seed=5"):
        lshdb.open_shards([a, b])
    with pytest.raises(lshdb.InvalidValueError, match="once"):
        lshdb.open_shards([a, a])
    with pytest.raises(lshdb.DatabaseNotFoundError, match="directory of shards"):
        lshdb.open_shards(a)
    write_shard(a, [1], [{1}], name="second")
    with pytest.raises(lshdb.NotFoundError, match="index="):
        lshdb.open_shards([a])
    with pytest.raises(lshdb.NotFoundError, match="b: the database has no index 'second'"):
        lshdb.open_shards([a, b], "second")
    with lshdb.open_shards([a], "second") as shards:
        for change in (
            shards.reindex,
            lambda: shards.delete(1),
            lambda: shards.load([3], [{3}]),
            lambda: shards.insert_if_new(3, {1}),
            lambda: shards.insert_many_if_new([3], [{1}]),
        ):
            with pytest.raises(lshdb.ReadOnlyError):
                change()


def test_open_shards_works_without_dask(tmp_path):
    write_shard(tmp_path / "0.lsh", [1], [{1}])
    code = (
        "import sys; sys.modules['dask'] = None; import lshdb;"
        f"print(len(lshdb.open_shards({str(tmp_path)!r}))); import lshdb.dask"
    )
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.stdout == "1\n"
    assert (
        "MissingExtraError" in process.stderr
        and "pip install 'dask[distributed]'" in process.stderr
    )
