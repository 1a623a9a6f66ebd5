"""A real scheduler and worker processes, on loopback."""

import csv
import os
import signal
import socket
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import dask
import pytest
from distributed import WorkerPlugin

import lshdb
from lshdb.dask import build_shards, file_partitions
from tests.support.cli import make_corpus, run_cli, run_cli_json, use_empty_directory, write_jsonl  # noqa: F401
from tools.benchmarks.scale.cluster import record_frames, start_loopback_cluster


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    # Two tests kill a worker each.
    with start_loopback_cluster(tmp_path_factory.mktemp("cluster"), workers=3) as client:
        yield client


@pytest.fixture(autouse=True)
def use_small_partitions():
    with patch.object(file_partitions, "MIN_PARTITION_BYTES", 1):
        yield


class WorkerKiller(WorkerPlugin):
    """Kills the first worker to start a task of this name, with all the results that it holds."""

    name = "kill-once"

    def __init__(self, task, marker_path):
        self.task, self.marker_path = task, marker_path

    def transition(self, key, start, finish, **_):
        if finish == "executing" and key[0].startswith(self.task):
            try:
                self.marker_path.mkdir()
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def kill_one_worker(client, task):
    marker_path = Path("killed").absolute()
    workers = len(client.nthreads())
    client.register_plugin(WorkerKiller(task, marker_path))
    yield
    assert len(client.nthreads()) == workers - 1


def assert_equals_local_run(client, *arguments):
    local_result = run_cli_json("dedupe", *arguments, "-o", "local", "--removed", "local.csv")
    address = "--scheduler", client.scheduler.address
    assert (
        run_cli_json("dedupe", *arguments, "-o", "cluster", "--removed", "cluster.csv", *address)
        == local_result
    )
    assert local_result[0]["removed"] > 10
    assert Path("cluster.csv").read_bytes() == Path("local.csv").read_bytes()
    assert read_tree("cluster") == read_tree("local")
    assert not list(Path().glob(".lshdb-*"))


def read_tree(name):
    paths = [Path(name), *Path(name).rglob("*")]
    return {path.relative_to(name): path.read_bytes() for path in paths if path.is_file()}


def test_neither_texts_nor_postings_reach_the_client(client):
    count, tables = 40_000, 16
    write_jsonl("a.jsonl", [{"id": n, "text": f"secret {n % 39_000}"} for n in range(count)])
    with record_frames() as frames:
        assert_equals_local_run(client, "a.jsonl")
        assert not any(b"secret" in frame for frame in frames)
        assert sum(map(len, frames)) < 4 * count * tables  # The keys alone are that large.
        client.submit(Path("a.jsonl").absolute().read_bytes).result()
        assert any(b"secret" in frame for frame in frames)


def test_dedupe_survives_a_killed_worker(client):
    records = make_corpus(1500)
    inputs = write_jsonl("a.jsonl", records[:1000]), write_jsonl("b.jsonl", records[1000:])
    with kill_one_worker(client, "select_duplicates"):
        assert_equals_local_run(client, *inputs)


def test_building_shards_survives_a_killed_worker(client):
    records = make_corpus(400)
    with kill_one_worker(client, "require_distinct"), dask.config.set(scheduler=client):
        build_shards([write_jsonl("a.jsonl", records)], "shards", shards=4)
    with lshdb.open_shards("shards") as shards:
        assert [{"id": item.id, "text": item.value} for item in shards.items()] == records


def test_keep_longest_on_a_table_with_a_blank_row(client):
    with open("a.csv", "w", newline="", encoding="utf-8-sig") as file:
        rows = [["id", "text"], ["total", ""], *(record.values() for record in make_corpus())]
        csv.writer(file).writerows(rows)
    assert_equals_local_run(client, "a.csv", "--keep", "longest", "--threshold", 0.7)


def test_keep_by_field_and_mark_on_a_partitioned_directory(client):
    records = [record | {"rank": 2**60 + n * 7 % 11} for n, record in enumerate(make_corpus())]
    for day in range(2):
        Path(f"in/day={day}").mkdir(parents=True)
        write_jsonl(f"in/day={day}/part.jsonl", [{"id": "no text"}, *records[day::2]])
    assert_equals_local_run(client, "in", "--keep", "max:rank", "--mark", "copy_of")


def test_directory_of_documents(client):
    Path("docs").mkdir()
    Path("docs/image").write_bytes(b"\0\xff")
    for record in make_corpus():
        Path("docs", record["id"]).write_text(record["text"])
    assert_equals_local_run(client, "docs")


def test_invalid_input_and_options_are_rejected(client):
    address = "--scheduler", client.scheduler.address
    inputs = (
        write_jsonl("a.jsonl", make_corpus(20)),
        write_jsonl("b.jsonl", [*make_corpus(20), {"id": "x", "text": 5}]),
    )
    assert "b.jsonl, line 21" in run_cli("dedupe", *inputs, "-o", "out", *address, code=2).stderr
    assert sorted(os.listdir()) == ["a.jsonl", "b.jsonl"]
    assert "as a file" in run_cli("dedupe", "-", *address, input="a b\n", code=2).stderr
    for option in ("--db", "x"), ("--against", "x"), ("--report", "x"), ("-o", "-"):
        assert "--scheduler" in run_cli("dedupe", "a.jsonl", *option, *address, code=2).stderr
    assert "address" in run_cli("dedupe", "a.jsonl", "--scheduler", "", code=2).stderr


def test_unreachable_scheduler_exits_with_code_3():
    write_jsonl("a.jsonl", make_corpus(20))
    with (
        socket.socket() as unlistening_socket,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        result = run_cli("dedupe", "a.jsonl", "--scheduler", address, code=3)
    assert f"cannot reach a Dask scheduler at {address}" in result.stderr
