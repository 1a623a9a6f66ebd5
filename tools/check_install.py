"""Install lshdb outside the checkout, as a user would, and add and query files under each Python.

Every Python also queries the databases that the others wrote, and must get the same hits.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# Each Python has a standard library of its own, so all of them read this one's.
CORPUS = Path(os.__file__).parent / "encodings"


def run_command(
    *command: str | Path, cwd: Path, expected_exit_code: int = 0
) -> subprocess.CompletedProcess[str]:
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if process.returncode != expected_exit_code:
        sys.exit(
            f"{' '.join(map(str, command))} ended with {process.returncode}:\n{process.stderr}"
        )
    return process


def install_package(source: str, python: str, directory: Path) -> Path:
    """Make an environment with lshdb alone, and a database; return the lshdb script."""
    run_command(python, "-m", "venv", "venv", cwd=directory)
    scripts = directory / "venv" / ("Scripts" if os.name == "nt" else "bin")
    run_command(scripts / "pip", "install", "--no-compile", source, cwd=directory)
    run_command(scripts / "lshdb", "add", "db", CORPUS, "--glob", "*.py", cwd=directory)
    run_command(scripts / "lshdb", "check", "db", cwd=directory)
    (directory / "table.parquet").write_bytes(b"PAR1")
    error_output = run_command(
        scripts / "lshdb", "add", "db", "table.parquet", cwd=directory, expected_exit_code=2
    ).stderr
    if "pip install" not in error_output:
        sys.exit(f"a missing extra did not give its install command:\n{error_output}")
    return scripts / "lshdb"


def query_hits(command: Path, database: Path) -> Any:
    text = (CORPUS / "cp850.py").read_text("utf-8")
    output = run_command(
        command, "query", database, "--json", "--", text, cwd=database.parent
    ).stdout
    return json.loads(output)["hits"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="what pip installs: a wheel's absolute path, or a git URL")
    parser.add_argument("pythons", nargs="*", default=[sys.executable], help="interpreters")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directories = [Path(tempfile.mkdtemp(dir=scratch)) for _ in args.pythons]
        commands = [
            install_package(args.source, *pair)
            for pair in zip(args.pythons, directories, strict=True)
        ]
        results = [
            query_hits(command, directory / "db")
            for command in commands
            for directory in directories
        ]
    if "encodings/cp858.py" not in [hit["id"] for hit in results[0]]:
        sys.exit(f"the near-duplicate cp858.py was not found: {results[0]}")
    if any(result != results[0] for result in results):
        sys.exit(f"the hits differ between Pythons: {results}")
    print(
        f"{len(results)} pairings of a Python and a database gave the same {len(results[0])} hits"
    )


if __name__ == "__main__":
    main()
