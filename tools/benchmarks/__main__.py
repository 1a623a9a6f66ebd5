"""Run one benchmark topic and print its results as Markdown."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from tools.benchmarks.harness import describe_hardware


def list_topics() -> dict[str, str]:
    """Map each topic to its module: `NAME.py`, or `runner.py` in the package `NAME`."""
    directory = Path(__file__).parent
    modules = {path.stem: path.stem for path in directory.glob("[!_]*.py")}
    packages = {path.parent.name for path in directory.glob("*/runner.py")}
    return dict(sorted((modules | {name: f"{name}.runner" for name in packages}).items()))


def main(argv: list[str]) -> None:
    # Only the chosen topic is imported, so one topic's peers are not needed to run another.
    topics = list_topics()
    chooser = argparse.ArgumentParser(prog="python -m tools.benchmarks", description=__doc__)
    chooser.add_argument("topic", choices=topics, help="TOPIC --help lists its options")
    name = chooser.parse_args(argv[:1]).topic
    topic = importlib.import_module(f"tools.benchmarks.{topics[name]}")

    parser = argparse.ArgumentParser(
        prog=f"{chooser.prog} {name}",
        description=topic.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if data_sets := list(getattr(topic, "DATA_SETS", ())):
        parser.add_argument(
            "names", nargs="*", metavar="NAME", default=data_sets, help=", ".join(data_sets)
        )
        parser.add_argument("--limit", type=int, help="use only the first LIMIT records")
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help="the --out of tools.benchmark_data"
    )
    parser.add_argument("--repeat", type=int, default=3, help="runs of a timing; the best counts")
    parser.add_argument("--scratch", type=Path, help="a directory on the disk to measure")
    if hasattr(topic, "add_arguments"):
        topic.add_arguments(parser)
    args = parser.parse_intermixed_args(argv[1:])

    print(f"Measured on {describe_hardware()}.", flush=True)
    with tempfile.TemporaryDirectory(prefix="lshdb-benchmark-", dir=args.scratch) as scratch:
        args.scratch = Path(scratch)
        topic.run(args)


if __name__ == "__main__":
    main(sys.argv[1:])
