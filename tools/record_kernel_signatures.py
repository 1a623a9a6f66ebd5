"""Regenerate lshdb/kernels/runtime/signatures.json after adding a kernel or changing its types.

    python -m tools.record_kernel_signatures                      # Runs all the tests.
    python -m tools.record_kernel_signatures tests/families/test_hamming.py
    python -m tools.record_kernel_signatures --from-cache

It runs pytest with an empty kernel cache, and lists the signatures that were compiled. A kernel
that the tests did not call keeps its entry; one that they called keeps only the types they used.
`--from-cache` reads the usual cache instead.
"""

import argparse
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from importlib import import_module

import lshdb.kernels
from lshdb.kernels.runtime import cache
from lshdb.kernels.runtime.compiler import KernelDispatcher
from lshdb.kernels.runtime.signatures import SIGNATURES_PATH, Specialization
from lshdb.kernels.runtime.target import list_output_directories


def find_kernels() -> dict[str, KernelDispatcher]:
    """Return every kernel in the package, by its name in `signatures.json`."""
    return {
        f"{module.name}.{name}".removeprefix("lshdb.kernels."): value
        for module in pkgutil.walk_packages(lshdb.kernels.__path__, "lshdb.kernels.")
        for name, value in vars(import_module(module.name)).items()
        if isinstance(value, KernelDispatcher) and value.py_func.__module__ == module.name
    }


def read_cached_signatures(name: str) -> set[str]:
    """Return the signatures for which the current source of a kernel has been compiled."""
    paths = (path for each in list_output_directories() for path in each.glob(f"{name}-*.kernel"))
    signatures = set(filter(None, map(cache.read_signature, paths)))
    return {each for each in signatures if cache.is_cached(Specialization(name, each))}


def write_signatures(previous_entries: dict[str, list[object]]) -> None:
    entries = []
    for name in sorted(find_kernels()):
        signatures = read_cached_signatures(name) or map(json.dumps, previous_entries.get(name, []))
        if lines := ",\n".join(f"    {signature}" for signature in sorted(signatures)):
            entries.append(f'  "{name}": [\n{lines}\n  ]')
        else:
            print(f"no test calls the kernel {name}", file=sys.stderr)
    SIGNATURES_PATH.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--from-cache", action="store_true", help="do not run the tests")
    args, pytest_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="lshdb-signatures-") as directory:
        previous_entries = json.loads(SIGNATURES_PATH.read_bytes())
        try:
            if not args.from_cache:
                SIGNATURES_PATH.write_text("{}")  # Otherwise stale entries would be compiled too.
                os.environ |= {"LSHDB_CACHE_DIR": directory, cache.FORBID_VARIABLE: ""}
                command = [sys.executable, "-m", "pytest", "-k", "not test_compilation"]
                subprocess.run([*command, *pytest_arguments], check=False)
        finally:
            write_signatures(previous_entries)


if __name__ == "__main__":
    main()
