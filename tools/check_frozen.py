"""Build a program with a plain `pyinstaller` call, move it, and run it with compiling forbidden.

lshdb and PyInstaller must be installed, in a Python that has a shared library.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

EXECUTABLE_NAME = "app.exe" if os.name == "nt" else "app"
PROGRAM = """
import sys

import numpy as np

import lshdb

random = np.random.default_rng(0)
words = [[f"é{number}" for number in row] for row in random.integers(10**6, size=(3000, 20))]
vectors = random.normal(size=(3000, 32))
cases = [
    ("text", {}, [" ".join(row) for row in words]),
    ("set", {"containment": True}, words),
    ("weighted", {}, [dict.fromkeys(row, 2.5) for row in words]),
    ("cosine", {"dim": 32}, vectors),
    ("euclidean", {"dim": 32, "family": "learned"}, vectors),
    ("hamming", {"bits": 32}, vectors > 0),
]
with lshdb.open(sys.argv[1], create=True) as db:
    for number, (kind, options, values) in enumerate(cases):
        index = db.create_index(str(number), kind, **options)
        index.insert_many(range(len(values)), values)
        assert index.query(values[7], k=1)[0].id == 7, kind
        index.delete(7)
    assert len(list(db["0"].duplicates())) == 0
    db.compact()
    assert db.check() == []
"""


def build_program(source: str, output_directory: Path) -> None:
    """Freeze the program `source`, and move the result to the new `output_directory`."""
    with tempfile.TemporaryDirectory(prefix="lshdb-build-") as directory:
        Path(directory, "app.py").write_text(source, "utf-8")
        command = [sys.executable, "-m", "PyInstaller", "--log-level", "WARN", "app.py"]
        subprocess.run(command, cwd=directory, check=True)
        Path(directory, "dist", "app").move(output_directory)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="lshdb-frozen-") as directory:
        bundle = Path(directory, "moved")
        build_program(PROGRAM, bundle)
        environment = os.environ | {"LSHDB_FORBID_COMPILE": "1", "LSHDB_CACHE_DIR": os.devnull}
        subprocess.run([bundle / EXECUTABLE_NAME, "db"], cwd=directory, env=environment, check=True)
    print("the frozen program ran every kind of index without compiling")


if __name__ == "__main__":
    main()
