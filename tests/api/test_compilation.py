"""Ahead-of-time compilation, and the rule that no kernel compiles under the writer lock."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numba
import numpy as np
import pytest

import lshdb
from lshdb.common.arrays import Ragged
from lshdb.common.compile_guard import CompilationRequired, is_compilation_deferred
from lshdb.common.spec import KINDS
from lshdb.kernels import catalog
from lshdb.kernels.runtime import cache, signatures, target
from lshdb.kernels.runtime.compiler import KernelDispatcher
from lshdb.kernels.runtime.signatures import Specialization
from tests.support.cli import run_cli
from tools.record_kernel_signatures import find_kernels
from tools.small_segments import small_segments

SMALL_KERNEL = Specialization("hamming.tables.compute_sampled_keys", '["uint64[2C]", "uint32[2C]"]')
CALL_SMALL_KERNEL = """
import numpy as np
from lshdb.kernels.hamming.tables import compute_sampled_keys
from lshdb.kernels.runtime.target import TARGET
codes = np.frombuffer(b"\\x80" * 8, np.uint64).reshape(1, 1)  # Read-only.
print(TARGET.cpu_name, compute_sampled_keys(codes, np.zeros((1, 1), np.uint32))[0, 0] >> 31)
"""


def test_every_kernel_has_a_recorded_signature():
    """If this fails, run `python -m tools.record_kernel_signatures`."""
    kernels, specializations = find_kernels(), signatures.read_specializations()
    assert {each.name for each in specializations} == set(kernels)
    assert set(catalog.list_specializations(KINDS)) == set(specializations)
    for name, encoded in specializations:
        argument_types = signatures.decode_signature(encoded)
        assert signatures.encode_signature(argument_types) == encoded
        assert len(argument_types) == kernels[name].py_func.__code__.co_argcount, name


@pytest.fixture
def one_kernel(monkeypatch):
    monkeypatch.setattr(catalog, "list_specializations", lambda kinds: [SMALL_KERNEL])


@pytest.mark.skipif(
    "+avx2" not in target.NATIVE_TARGET.features, reason="needs a CPU above x86-64-v2"
)
def test_portable_kernels_run_from_a_moved_package_and_stale_ones_do_not(
    tmp_path, monkeypatch, one_kernel
):
    def call_kernel(**variables):
        variables |= {"LSHDB_CACHE_DIR": os.devnull, cache.FORBID_VARIABLE: "1"}
        command = [sys.executable, "-c", CALL_SMALL_KERNEL]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )

    progress = []
    directory = lshdb.compile_kernels(
        output_directory=tmp_path / "out",
        cpu="x86-64-v2",
        progress=lambda *counts: progress.append(counts),
    )
    assert (directory, progress) == (tmp_path / "out", [(1, 1)])
    package = tmp_path / "lshdb"
    ignore = shutil.ignore_patterns("precompiled", "*.kernel")
    shutil.copytree(Path(lshdb.__file__).parent, package, ignore=ignore)
    directory.rename(package / "kernels" / "precompiled")
    assert call_kernel().stdout == "x86-64-v2 1\n"
    # A CPU without SSE4.2 must not load the file.
    assert "run `lshdb compile`" in call_kernel(NUMBA_CPU_FEATURES="+sse2").stderr
    with (package / "kernels" / "runtime" / "memory.py").open("a") as source:
        source.write("# An edit in a module that the kernel imports.\n")
    assert "run `lshdb compile`" in call_kernel().stderr


def test_command_copies_cached_kernels_and_replaces_a_damaged_file(
    tmp_path, monkeypatch, one_kernel
):
    monkeypatch.setenv("LSHDB_CACHE_DIR", str(tmp_path / "cache"))
    assert lshdb.compile_kernels("hamming") == tmp_path / "cache"
    monkeypatch.setattr(subprocess, "Popen", None)  # No further compiler process may start.
    for _ in range(2):
        assert "1 kernel ready" in run_cli("compile", "-o", tmp_path / "copy").stdout
        [path] = (tmp_path / "copy").glob("*.kernel")
        assert path.read_bytes() == (tmp_path / "cache" / path.name).read_bytes()
        path.write_bytes(b"damaged")


def test_worker_failure_is_reported_and_leaves_no_marker(tmp_path, monkeypatch):
    missing_kernel = SMALL_KERNEL._replace(name="hamming.tables.no_such_kernel")
    monkeypatch.setattr(catalog, "list_specializations", lambda kinds: [missing_kernel])
    with pytest.raises(lshdb.Error, match="no_such_kernel"):
        lshdb.compile_kernels(output_directory=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kinds": "texts"}, lshdb.InvalidValueError, "kinds must be one or more of text"),
        ({"kinds": []}, lshdb.InvalidValueError, "kinds must be"),
        ({"cpu": ["native", 3]}, lshdb.InvalidValueError, "cpu must be one or more of native"),
        ({"output_directory": f"{__file__}/out"}, lshdb.StorageError, "cannot write"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error, message):
    with pytest.raises(error, match=message):
        lshdb.compile_kernels(**arguments)


def test_warm_up_validates_its_value_and_needs_no_lock(db, path):
    db.create_index("codes", "hamming", bits=8)
    with db.transaction(), lshdb.open(path, readonly=True) as other:
        other["codes"].warm_up(b"a")
        with pytest.raises(lshdb.InvalidTypeError):
            other["codes"].warm_up(0.5)


class ColdCache:
    """Simulates an empty cache, and records each kernel that would compile under the writer lock.

    The kernels' code is really loaded, so the simulation costs no compiler time.
    """

    def __init__(self, monkeypatch, path):
        self.compiled_names, self.locked_names, self._path = set(), set(), path
        self._names = {dispatcher: name for name, dispatcher in find_kernels().items()}
        call = KernelDispatcher.__call__

        def call_kernel(dispatcher, *arguments, **keywords):
            if (name := self._names[dispatcher]) not in self.compiled_names:
                if is_compilation_deferred.get():
                    raise CompilationRequired(lambda: self.compile(name))
                self.compile(name)
            return call(dispatcher, *arguments, **keywords)

        monkeypatch.setattr(KernelDispatcher, "__call__", call_kernel, raising=False)
        monkeypatch.setattr(cache, "is_cached", lambda each: each.name in self.compiled_names)
        monkeypatch.setattr(Specialization, "load", lambda each: self.compile(each.name))
        monkeypatch.setattr(catalog, "compile_missing", catalog.compile_missing.__wrapped__)

    def compile(self, name):
        self.compiled_names.add(name)
        if is_writer_lock_held(self._path):
            self.locked_names.add(name)


def is_writer_lock_held(path):
    # TransactionError means that this thread holds it.
    errors = lshdb.LockTimeoutError, lshdb.TransactionError
    with lshdb.open(path, timeout=0) as other, suppress(*errors), other.transaction():
        return False
    return True


def make_values(kind, count):
    random = np.random.default_rng(0)
    words = [[f"w{number}" for number in row] for row in random.integers(999, size=(count, 12))]
    return {
        "text": [" ".join(row) for row in words],
        "set": words,
        "weighted": [dict.fromkeys(row, 2) for row in words],
        "hamming": list(random.random((count, 64)) < 0.5),
    }.get(kind, list(random.normal(size=(count, 16))))


INDEX_OPTIONS = [
    ("text", {"containment": True}),
    ("set", {}),
    ("weighted", {}),
    ("cosine", {"dim": 16, "family": "simhash", "threshold": 0.99}),
    ("euclidean", {"dim": 16, "family": "learned", "threshold": 0.1}),
    ("hamming", {"bits": 64, "threshold": 2}),
]


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize(("kind", "options"), INDEX_OPTIONS)
def test_no_kernel_compiles_under_the_writer_lock(db, path, monkeypatch, kind, options, container):
    values = make_values(kind, 300)
    index = db.create_index("items", kind, **options)
    cold_cache = ColdCache(monkeypatch, path)
    writes = [
        lambda: index.insert_many(container(range(100)), container(values[:100])),
        lambda: index.upsert_many(container(range(50, 200)), container(values[50:200])),
        lambda: index.load(container(range(250)), container(values[:250]), step=100),
        lambda: index.insert_many_if_new(container(range(250, 290)), container(values[250:290])),
        lambda: [index.insert_if_new(id, values[id]) for id in range(290, 300)],
        lambda: index.update_meta_many(container(range(99)), container([{"n": 1}] * 99)),
        lambda: index.update_meta_where({"n": 1}, {"n": 2}),
        lambda: index.delete_many(container(range(0, 300, 2))),
        lambda: index.reindex(seed=1),
        db.compact,
    ]
    with small_segments():
        for write in writes:
            cold_cache.compiled_names.clear()
            write()
    assert cold_cache.locked_names == set()
    assert sorted(item.id for item in index.items()) == list(range(1, 300, 2))
    assert db.check() == []


@pytest.mark.parametrize(("kind", "options"), INDEX_OPTIONS)
def test_warm_up_covers_calls_in_a_transaction(db, path, monkeypatch, kind, options):
    values = make_values(kind, 200)
    index = db.create_index("items", kind, **options)
    cold_cache = ColdCache(monkeypatch, path)
    index.warm_up()
    with small_segments(), db.transaction():
        index.insert_many(range(200), values, [{"n": id} for id in range(200)])
        assert index.insert_if_new("copy", values[7], where={"n": 7}).id == 7
        assert index.query(values[3], k=1)[0].id == index.explain(values[3]).hits[0].id == 3
        assert len(index.query_many(values, recall=1)) == 200
        assert list(index.duplicates()) == list(index.clusters()) == []
        assert cold_cache.locked_names == set()
        cold_cache.compiled_names.clear()
        index.get(3)
        assert cold_cache.locked_names  # The simulation can detect a violation.


def test_iterator_value_is_not_consumed_by_an_aborted_attempt(db, path, monkeypatch):
    index = db.create_index("items", "set")
    index.insert_many(range(2000), [[id] for id in range(2000)])
    cold_cache = ColdCache(monkeypatch, path)
    index.insert("one", iter(["a", "b"]))
    cold_cache.compiled_names.clear()
    index.insert_many(["two"], [iter(["c", "d"])])
    assert [sorted(index[id].value) for id in ("one", "two")] == [["a", "b"], ["c", "d"]]


def test_real_cache_miss_releases_the_lock_before_compiling(tmp_path):
    script = """
import sys
from numba.core import event
import lshdb
from tests.api.test_compilation import is_writer_lock_held

class Recorder(event.Listener):
    def on_start(self, started):
        lock_states.append(is_writer_lock_held(sys.argv[1]))
    def on_end(self, ended):
        pass

lock_states = []
event.register("numba:compile", Recorder())
with lshdb.open(sys.argv[1], create=True) as db:
    index = db.create_index("codes", "hamming", bits=64, tables=1)
    index.insert_many(range(100), list(range(100)))
    print(len(index), set(lock_states))
"""
    package = Path(lshdb.__file__).parent
    ignore = shutil.ignore_patterns("precompiled", "*.kernel")
    shutil.copytree(package, tmp_path / "lshdb", ignore=ignore)
    environment = os.environ | {
        "LSHDB_CACHE_DIR": str(tmp_path / "cache"),
        cache.FORBID_VARIABLE: "",
        "PYTHONPATH": str(package.parent),
    }
    command = [sys.executable, "-c", script, tmp_path / "db"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output == "100 {False}\n"


def test_signature_encoding_round_trips_every_supported_type():
    record = [("count", np.int64), ("flag", np.uint8), ("centre", np.float32, (3,))]
    arguments = (
        np.zeros((2, 2), np.uint32),
        np.zeros(2, np.dtype(record)),
        np.zeros(2, np.dtype(record, align=True))[0],
        (1, 2.0, True, None),
        Ragged.join([b"a"]),
    )
    signature = tuple(map(numba.typeof, arguments))
    assert signatures.decode_signature(signatures.encode_signature(signature)) == signature
