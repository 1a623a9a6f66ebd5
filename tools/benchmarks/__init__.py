"""Benchmarks: `python -m tools.benchmarks TOPIC --data DIR [NAME ...] [options]`.

Each module in this directory is a topic, and so is each package with a `runner.py`. The other
packages hold what topics share. A topic has

- a docstring, shown by `--help`;
- `run(args)`, which prints its results as Markdown on standard output;
- optionally `DATA_SETS`, the names it runs on when none is given;
- optionally `add_arguments(parser)`, for options of its own.

`args` has `data` (a directory written by `tools.benchmark_data`), `names`, `limit`, `repeat`, and
`scratch`, an empty directory that is removed afterwards.
"""
