"""Dask graphs against the one-machine results, on Dask's in-process scheduler."""

import gzip
import itertools
import json
import random
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import dask
import dask.array
import dask.bag
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from dask._task_spec import convert_legacy_graph

import lshdb
from lshdb.dask import (
    build_shards,
    dedupe_tasks,
    drop_duplicates,
    duplicates,
    file_partitions,
    graph,
)
from tests.support.cli import make_corpus, use_empty_directory, write_jsonl  # noqa: F401
from tests.support.oracle import compute_jaccard
from tests.support.scale import OPTIONS, make_values, read_contents


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def make_bag(rows, partitions=4):
    return dask.bag.from_sequence(rows, npartitions=partitions)


def find_local_duplicates(db, ids, values, kind="text", **options):
    index = db.create_index(f"local{len(list(db))}", kind, **options)
    index.insert_many(ids, values)
    return list(index.duplicates())


@pytest.mark.parametrize("partitions", [1, 2, 3, 4, 9, 10, 28])
def test_a_staged_shuffle_delivers_every_row_once(partitions):
    tasks, rng = graph.TaskGraph(), np.random.default_rng(partitions)
    batches = [(rng.integers(2**64, size=n, dtype=np.uint64),) for n in range(partitions, 0, -1)]
    with patch.object(graph, "FAN_OUT", 3):
        received = dask.compute(*tasks.to_delayed(tasks.add_shuffle(batches, partitions)))
    all_addresses = sorted(address for batch in batches for address in batch[0].tolist())
    for partition_index, (addresses,) in enumerate(received):
        assert sorted(addresses.tolist()) == [
            w for w in all_addresses if (w >> 32) % partitions == partition_index
        ]


@pytest.mark.parametrize("kind", OPTIONS)
def test_duplicates_equal_the_local_result(kind, db):
    values = make_values(kind, 400)
    expected = find_local_duplicates(db, range(400), values, kind, **OPTIONS[kind])
    assert len(expected) > 50
    assert duplicates(make_bag(enumerate(values)), kind, **OPTIONS[kind]).compute() == expected


@pytest.mark.parametrize("options", [{"recall": 0.5}, {"recall": 0.5, "rows": 5, "tables": 3}])
def test_missed_pairs_equal_the_local_result(options, db):
    values, options = make_values("text", 1200), options | {"threshold": 0.6}
    expected = find_local_duplicates(db, range(1200), values, **options)
    assert expected != find_local_duplicates(db, range(1200), values, threshold=0.6, recall=1)
    with patch.object(graph, "FAN_OUT", 3):
        assert duplicates(make_bag(enumerate(values), 7), **options).compute() == expected


@pytest.mark.parametrize("keep", ["first", "longest"])
@pytest.mark.parametrize("recall", [1, 0.999999])
def test_chain_across_partitions_follows_keep_first(keep, recall):
    rng = random.Random(1)
    sets = [set(range(3 * n, 3 * n + rng.randrange(40, 44))) for n in range(150)]
    sets[::2] = rng.sample(sets[::2], 75)
    kept = []
    for members in sorted(sets, key=len, reverse=True) if keep == "longest" else sets:
        if all(compute_jaccard(members, other) < 0.8 for other in kept):
            kept.append(members)
    actual = drop_duplicates(make_bag(sets, 5), "set", keep=keep, recall=recall).compute()
    assert actual == [members for members in sets if members in kept]


@pytest.mark.parametrize("make_iterator", [iter, lambda rows: (row for row in rows)])
def test_partitions_may_be_iterators(make_iterator):
    texts = [f"text number {n % 7}" for n in range(20)]
    assert drop_duplicates(make_bag(texts).map_partitions(make_iterator)).compute() == texts[:7]


def compute_without_caching(collection):
    """Compute every task again for each of its dependents, as if each result had been lost."""
    partitions = collection.to_delayed(optimize_graph=False)
    tasks = convert_legacy_graph(dict(collection.__dask_graph__()))

    def compute_key(key):
        return tasks[key]({name: compute_key(name) for name in tasks[key].dependencies})

    return [row for partition in partitions for row in compute_key(partition.key)]


def test_a_recomputed_partition_may_have_another_order():
    rng = random.Random(0)
    rows = [(n, f"text number {n % 25}") for n in range(40)]
    shuffled = make_bag(rows, 1).map_partitions(lambda rows: rng.sample(rows, len(rows)))
    kept = compute_without_caching(drop_duplicates(shuffled))
    assert sorted(text for _, text in kept) == sorted({text for _, text in rows})
    removed = compute_without_caching(duplicates(shuffled))
    assert sorted(abs(row.dropped - row.kept) for row in removed) == [25] * 15


@pytest.mark.parametrize("row_step", [0, 1])
def test_a_recomputed_partition_with_other_records_raises(row_step):
    counter = itertools.count()

    def generate_rows(_):
        call_index = next(counter)
        return ["same"] * (40 - row_step * call_index) + [f"call {call_index}"]

    with pytest.raises(lshdb.ClusterError, match="got other records"):
        compute_without_caching(drop_duplicates(make_bag([0], 1).map_partitions(generate_rows)))


def test_hot_bucket_is_shuffled_once():
    send_counts = Counter()
    find_links = dedupe_tasks.find_links

    def count_addresses(encoded_definition, group):
        send_counts.update(group[1].tolist())
        return find_links(encoded_definition, group)

    with patch.object(dedupe_tasks, "find_links", count_addresses):
        actual = duplicates(
            make_bag(["the same words"] * 20_000 + ["no other is like this"])
        ).compute()
    assert len(actual) == len(send_counts) - 1 == 19_999
    assert {kept for _, kept, _ in actual} == {"0:0"}
    assert set(send_counts.values()) == {1}


def test_data_frames_arrays_and_empty_partitions(db):
    records = make_corpus()
    frame = pd.DataFrame(records).rename(columns={"text": "prose"})
    dropped = {d.dropped for d in find_local_duplicates(db, frame["id"], frame["prose"])}
    kept = drop_duplicates(dask.dataframe.from_pandas(frame, 3), text_field="prose").compute()
    assert kept["id"].tolist() == [id for id in frame["id"] if id not in dropped]

    vectors, options = np.array(make_values("cosine", 100)), OPTIONS["cosine"]
    expected = find_local_duplicates(db, range(100), vectors, "cosine", **options)
    array = dask.array.from_array(vectors, chunks=(40, 5))
    assert duplicates(array, "cosine", **options).compute() == expected
    kept_vectors = np.delete(vectors, [d.dropped for d in expected], axis=0)
    assert np.array_equal(drop_duplicates(array, "cosine", **options).compute(), kept_vectors)

    sparse = make_bag(records).filter(lambda record: record["id"] == "d119")
    assert drop_duplicates(sparse).compute() == records[-1:]
    assert duplicates([]).compute() == []


@pytest.fixture
def use_small_partitions():
    with (
        patch.object(file_partitions, "MIN_PARTITION_BYTES", 1),
        patch.object(file_partitions, "UNSEEKABLE_PARTITION_BYTES", 1),
    ):
        yield


@pytest.mark.parametrize("line_terminator", ["\n", "\r\n", "\r", "\n\n"])
def test_splitting_files_preserves_records(line_terminator, use_small_partitions):
    records = [{"uid": f"u{n}", "text": f"é {n}", "n": n} for n in range(60)]
    for record in records[1::2]:
        record["id"] = record.pop("uid")  # A file's first record determines its fields.
    lines = line_terminator.join(json.dumps(record, ensure_ascii=False) for record in records)
    Path("a.jsonl").write_text("\ufeff" + lines, newline="")
    Path("b.txt.gz").write_bytes(gzip.compress(b"".join(b"b %d\n" % n**9 for n in range(200))))
    Path("c.txt").write_text("c")
    paths = build_shards(["a.jsonl", "b.txt.gz", "c.txt"], "shards", shards=8)
    assert len(paths) > 8
    step = 2 if line_terminator == "\n\n" else 1
    expected = [(r.get("uid", f"a.jsonl:{r['n'] * step + 1}"), r["text"]) for r in records]
    expected += [*((f"b.txt.gz:{n + 1}", f"b {n**9}") for n in range(200)), ("c.txt:1", "c")]
    with lshdb.open_shards("shards") as shards:
        assert [(item.id, item.value) for item in shards.items()] == expected


@pytest.mark.parametrize("kind", ["text", "cosine"])
def test_shards_equal_a_single_index(kind, db):
    rows = [(n, value, {"n": n}) for n, value in enumerate(make_values(kind, 90))]
    single = db.create_index("single", kind, **OPTIONS[kind])
    single.insert_many(*zip(*rows, strict=True))
    paths = build_shards(make_bag(rows, 3), "out/shards", kind, name="docs", **OPTIONS[kind])
    assert sorted(Path("out").rglob("*.lsh")) == [path.relative_to(Path.cwd()) for path in paths]
    for path in paths:
        db.merge(path)
    assert db.check() == []
    with lshdb.open_shards(paths) as shards:
        assert read_contents(shards) == read_contents(db["docs"]) == read_contents(single)
        assert shards.query(rows[0][1]) == single.query(rows[0][1])


@pytest.mark.parametrize("ids", [[1, 1, 2, 3], [1, 2, "1", 1]])
def test_a_repeated_id_leaves_no_shard(ids):
    with pytest.raises(lshdb.ExistsError, match="the id 1 occurs twice"):
        build_shards(make_bag([(id, "text") for id in ids], 2), "out/shards")
    assert list(Path("out").iterdir()) == []


def test_errors_locate_invalid_input(use_small_partitions):
    write_jsonl("a.jsonl", [*make_corpus(40), {"id": "x", "text": 5}])
    with pytest.raises(lshdb.InvalidValueError, match=r"a\.jsonl, line 41"):
        duplicates("a.jsonl").compute()
    with pytest.raises(lshdb.InvalidTypeError, match="partition 1, row 0: item 'c'"):
        duplicates(make_bag([("a", ""), ("b", ""), ("c", 5)], 2)).compute()
    planned = duplicates(write_jsonl("a.jsonl", make_corpus(40)))
    write_jsonl("a.jsonl", make_corpus(41))
    with pytest.raises(lshdb.InvalidValueError, match="changed during the run"):
        planned.compute()
    with pytest.raises(lshdb.InvalidValueError, match="threshold"):
        duplicates(make_bag([[1.0]]), "cosine", dim=1)
    with pytest.raises(lshdb.InvalidTypeError, match="treshold"):
        duplicates(make_bag(["a"]), treshold=0.5)
    with pytest.raises(lshdb.InvalidTypeError, match="list of paths"):
        duplicates([("id", "text")])
    with pytest.raises(lshdb.ExistsError, match="new or an empty directory"):
        build_shards("a.jsonl", ".")
