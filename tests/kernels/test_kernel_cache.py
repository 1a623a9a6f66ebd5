"""The on-disk kernel cache never serves stale or damaged code."""

import importlib
import logging
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher

import lshdb.kernels
from lshdb.kernels.runtime import cache, target
from lshdb.kernels.runtime.jit import kernel


def double_number(number: int) -> int:
    return 2 * number


def count_compilations():
    """Call a new dispatcher, as a new process would; return 1 if it compiled, else 0."""
    dispatcher = kernel(double_number)
    assert dispatcher(21) == 42
    return sum(dispatcher.stats.cache_misses.values())


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LSHDB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_every_kernel_has_a_cache():
    modules = pkgutil.walk_packages(lshdb.kernels.__path__, "lshdb.kernels.")
    kernels = [
        value
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, Dispatcher) and not value.targetoptions.get("no_cpython_wrapper")
    ]
    assert len(kernels) > 40
    assert [each for each in kernels if not isinstance(each._cache, cache.KernelCache)] == []


def test_cache_directory_can_be_moved(cache_directory, tmp_path, monkeypatch):
    assert count_compilations() == 1
    monkeypatch.setenv("LSHDB_CACHE_DIR", str(cache_directory.rename(tmp_path / "moved")))
    assert count_compilations() == 0


def test_damaged_file_is_detected_and_rebuilt(cache_directory):
    count_compilations()
    [path] = cache_directory.iterdir()
    content = path.read_bytes()
    start = len(content) // 4
    zeroed_sector = content[:start] + bytes(512) + content[start + 512 :]
    flipped_bit = content[:-1] + bytes([content[-1] ^ 1])
    for damaged_content in b"", content[:-100], zeroed_sector, flipped_bit:
        path.write_bytes(damaged_content)
        assert (count_compilations(), count_compilations()) == (1, 0)


@pytest.mark.parametrize(
    "attribute",
    [
        "numba.__version__",
        "llvmlite.__version__",
        "sys.implementation.cache_tag",
        "lshdb.__version__",
        f"{target.__name__}.CACHE_VERSION",
    ],
)
def test_file_from_another_version_is_not_loaded(cache_directory, monkeypatch, attribute):
    count_compilations()
    monkeypatch.setattr(attribute, "other")
    assert count_compilations() == 1


def test_unwritable_cache_logs_one_warning(cache_directory, caplog):
    cache_directory.touch()  # A file in place of the directory stops even root.
    cache._log_save_failure_once.cache_clear()
    assert (count_compilations(), count_compilations()) == (1, 1)
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert str(cache_directory) in warning.getMessage()


LARGE_TABLE = np.arange(1 << 18)


def read_large_table(index: int) -> int:
    return LARGE_TABLE[index]


def test_kernel_with_an_embedded_address_runs_uncached(cache_directory, caplog):
    assert kernel(read_large_table)(7) == 7
    assert not cache_directory.exists()
    assert "embeds an address" in caplog.text


def test_kernel_without_source_runs_uncached(cache_directory, monkeypatch, caplog):
    monkeypatch.setitem(globals(), "__file__", "missing.pyc")
    assert (count_compilations(), count_compilations()) == (1, 1)
    assert not cache_directory.exists()
    assert caplog.text.count("cannot be cached") == 1


@pytest.mark.parametrize(
    "statement",
    [
        "from lshdb.a.b.middle import name",
        "from lshdb.a.b import middle",
        "from lshdb.a.b import (\n    other,\n    middle as alias,\n)",
        "import lshdb.a.b.middle",
    ],
)
def test_fingerprint_depends_on_transitive_imports_and_not_on_paths(
    tmp_path, monkeypatch, statement
):
    def compute_fingerprint(directory_name, limit, unrelated):
        package = tmp_path / directory_name / "lshdb"
        sources = {
            "top.py": statement,
            "a/b/middle.py": "from lshdb import limits, top",
            "limits.py": f"LIMIT = {limit}",
            "unrelated.py": unrelated,
        }
        (package / "a" / "b").mkdir(parents=True)
        for name, source in sources.items():
            Path(package, name).write_text(source)
        monkeypatch.setattr(cache, "PACKAGE_DIRECTORY", package)
        return cache.compute_source_fingerprint(package / "top.py")

    original = compute_fingerprint("original", 1, "")
    assert compute_fingerprint("moved", 1, "edited = True") == original
    assert compute_fingerprint("changed", 2, "") != original
