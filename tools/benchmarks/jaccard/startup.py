"""How long the `lshdb` command takes to start, with and without compiled kernels on disk."""

import argparse
import re
from pathlib import Path

import msgspec

from tools.benchmarks.harness import (
    Corpus,
    Targets,
    format_seconds,
    print_table,
    run_python,
    time_call,
)

ONE_CACHED_KERNEL = """\
import numba

@numba.njit(cache=True)
def increment(number):
    return number + 1

increment(1)
"""


def loads_numba(*arguments: str | Path) -> bool:
    imports = run_python("-X", "importtime", *arguments).stderr
    return bool(re.search(r"\|\s+numba$", imports, re.M))


def measure_startup(corpus: Corpus, args: argparse.Namespace, targets: Targets) -> None:
    records, database = args.scratch / "startup.jsonl", args.scratch / "startup.lsh"
    pairs = zip(corpus.ids, corpus.values, strict=True)
    records.write_bytes(
        msgspec.json.Encoder().encode_lines({"id": id_, "text": text} for id_, text in pairs)
    )
    baseline = args.scratch / "one_cached_kernel.py"
    baseline.write_text(ONE_CACHED_KERNEL)
    query = ["-m", "lshdb", "query", database, "--", corpus.values[-1]]
    info = ["-m", "lshdb", "info", database]
    cache_environment = dict.fromkeys(
        ("LSHDB_CACHE_DIR", "NUMBA_CACHE_DIR"), str(args.scratch / "kernels")
    )

    def time_process(arguments: list[str | Path]) -> float:
        return time_call(lambda: run_python(*arguments, env=cache_environment))[0]

    first_add, added = time_call(
        lambda: run_python("-m", "lshdb", "add", database, records, env=cache_environment)
    )
    first_query = time_process(query)
    time_process([baseline])
    commands: list[list[str | Path]] = [[baseline], query, info, ["-c", "import lshdb"]]
    rounds = [list(map(time_process, commands)) for _ in range(args.repeat)]
    one_kernel, warm_query, warm_info, bare_import = map(min, zip(*rounds, strict=True))
    times = {
        f"`lshdb add` of {len(corpus.ids):,} texts, first ever": first_add,
        "`lshdb query`, first ever": first_query,
        "`lshdb query`": warm_query,
        "import numba and call one cached kernel": one_kernel,
        "`lshdb info`": warm_info,
        "`import lshdb`": bare_import,
    }
    print_table(["process", "time"], [[name, format_seconds(t)] for name, t in times.items()])

    for name, arguments in (("`import lshdb`", ["-c", "import lshdb"]), ("`lshdb info`", info)):
        loaded = loads_numba(*arguments)
        targets.record_result(f"{name} loads numba", "yes" if loaded else "no", "no", not loaded)
    targets.check_at_most(
        "`lshdb query` beyond one cached kernel", warm_query - one_kernel, 0.5, " s"
    )
    targets.check_at_most("first-ever `lshdb add`", first_add, 15, " s")
    targets.check_at_most("first-ever `lshdb query`, after that", first_query, 15, " s")
    is_announced = "compil" in added.stderr.lower()
    targets.record_result(
        "the first-ever run says that it compiles",
        "yes" if is_announced else "no",
        "yes",
        is_announced,
    )
