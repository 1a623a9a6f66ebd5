"""Find the duplicates in a corpus, from raw text to result, against the MinHash peers.

The job is keep-first: a record is dropped if an earlier record that was kept is within Jaccard
0.8. "Verified" peers check their candidates exactly, in Python; "unverified" is a peer's fastest
mode. Two of those only flag every record that has a match, so they are scored on that question.
Against an exact search in plain Python (kept in DATA/truth), "missed" counts records left in,
"extra" records taken out, and "wrong" those whose named match is beyond the threshold. One miss
can cause extras, as the record that stayed then drops others. datasketch takes only the start of a
corpus, and its time is scaled to the whole by size.

measures:
  duplicates  insert_many, then duplicates
  if-new      insert_many_if_new against insert_many
  hot         identical, near and just too distant copies of one template, at two sizes
  heap        growth of the heap on the largest corpus, once and repeated with other words
"""

import argparse
import functools
import multiprocessing
import random
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tools.benchmarks.harness import (
    Corpus,
    Targets,
    add_choices,
    find_data_file,
    format_bytes,
    format_seconds,
    load_corpus,
    measure_peak_heap,
    print_heading,
    print_table,
    time_best_of,
)
from tools.benchmarks.jaccard import oracle
from tools.benchmarks.jaccard.comparison import describe_engine
from tools.benchmarks.jaccard.engines import (
    HASHES,
    SEED,
    Datasketch,
    Engine,
    FastSketch,
    Gaoya,
    Lshdb,
    Rensa,
)
from tools.benchmarks.jaccard.trial import TIME_BUDGET_SECONDS, Trial

DATA_SETS = ("gcide", "linux", "help-zh", "debian-depends")

# Each dropped row with the kept row that it duplicates, or only the rows that have some match.
type Outcome = dict[int, int] | set[int]


def apply_keep_first(
    candidates: Iterable[Iterable[int]], accepts: Callable[[int, int], bool]
) -> dict[int, int]:
    dropped: dict[int, int] = {}
    for row, others in enumerate(candidates):
        for other in others:
            if other < row and other not in dropped and accepts(row, other):
                dropped[row] = other
                break
    return dropped


def verify_candidates(engine: Engine, candidates: Iterable[Iterable[int]]) -> Outcome:
    values = engine.corpus.values
    get_features = functools.cache(lambda row: frozenset(engine.shingle(values[row])))
    return apply_keep_first(
        candidates,
        lambda row, other: (
            values[row] == values[other]
            or oracle.is_similar(get_features(row), get_features(other))
        ),
    )


def collect_flagged_rows(flags: Iterable[bool]) -> Outcome:
    return {row for row, flag in enumerate(flags) if flag}


def run_lshdb(engine: Lshdb) -> Outcome:
    engine.build()
    return {dropped: kept for dropped, kept, _ in engine.index.duplicates()}


class LenientGaoya(Gaoya):
    # gaoya filters by its estimate, which for a pair at 0.8 is under 0.7 once in a hundred times.
    threshold = 0.7


def run_gaoya_verified(engine: Gaoya) -> Outcome:
    engine.build()
    return verify_candidates(engine, engine.query_many(engine.corpus.values))


def run_gaoya_unverified(engine: Gaoya) -> Outcome:
    engine.build()
    return apply_keep_first(engine.query_many(engine.corpus.values), lambda row, other: True)


def run_rensa_verified(engine: Rensa) -> Outcome:
    sketches = engine.make_sketches(engine.corpus.values)
    engine.index.insert_many(sketches)
    return verify_candidates(engine, engine.index.query_all(sketches))


def run_rensa_unverified(engine: Rensa) -> Outcome:
    """The "rho" pipeline of rensa's own benchmark, which samples each record's tokens."""
    tokens = map(engine.shingle, engine.corpus.values)
    matrix = engine.minhash.digest_matrix_from_token_sets_rho(tokens, HASHES, SEED)
    return collect_flagged_rows(engine.index.query_duplicate_flags_matrix_one_shot(matrix))


def run_fastsketch_verified(engine: FastSketch) -> Outcome:
    sketches = engine.make_sketches(engine.corpus.values)
    engine.index.insert(sketches)
    return verify_candidates(engine, engine.index.query(sketches))


def run_fastsketch_unverified(engine: FastSketch) -> Outcome:
    sketches = engine.make_sketches(engine.corpus.values)
    return collect_flagged_rows(engine.index.insert_and_query_duplicates(sketches).tolist())


def run_datasketch_verified(engine: Datasketch) -> Outcome:
    def iter_candidates() -> Iterator[list[int]]:
        for row, value in enumerate(engine.corpus.values):
            sketch = engine.make_sketch(value)
            yield engine.index.query(sketch)
            engine.index.insert(row, sketch, check_duplication=False)

    return verify_candidates(engine, iter_candidates())


@dataclass(frozen=True)
class Method:
    engine_type: type[Engine]
    find: Callable[[Any], Outcome]
    exact: bool = True


METHODS = [
    Method(Lshdb, run_lshdb),
    Method(LenientGaoya, run_gaoya_verified),
    Method(Rensa, run_rensa_verified),
    Method(FastSketch, run_fastsketch_verified),
    Method(Datasketch, run_datasketch_verified),
    Method(Gaoya, run_gaoya_unverified, exact=False),
    Method(Rensa, run_rensa_unverified, exact=False),
    Method(FastSketch, run_fastsketch_unverified, exact=False),
]


def time_job[Result](
    engine: Engine, job: Callable[[Any], Result], args: argparse.Namespace
) -> tuple[float, Result]:
    """Time `job` from an empty index, after an untimed run on a few records has loaded its code."""
    with closing(type(engine)(engine.corpus.take_prefix(1000, size=1e6), args.scratch)) as small:
        small.reset()
        job(small)
    with closing(engine):
        return time_best_of(
            args.repeat, lambda: job(engine), TIME_BUDGET_SECONDS, prepare=engine.reset
        )


def count_errors(trial: Trial, engine: Engine, outcome: Outcome) -> list[str]:
    """Return table cells: rows reported, missed, extra and wrong."""
    dropped, matched = trial.truth.get_duplicates(engine.unit)
    expected = set(filter(engine.contains_row, dropped if isinstance(outcome, dict) else matched))
    counts = [len(outcome), len(expected.difference(outcome)), len(set(outcome) - expected)]
    if isinstance(outcome, set):
        return [*(f"{count:,}" for count in counts), "names no match"]
    get_features = functools.cache(lambda row: oracle.TO_SET[engine.unit](trial.corpus.values[row]))
    wrong = sum(
        not oracle.is_similar(get_features(row), get_features(kept))
        for row, kept in outcome.items()
    )
    return [f"{count:,}" for count in (*counts, wrong)]


def compare_duplicates(trial: Trial) -> None:
    times: dict[str, float] = {}
    rows = []
    for method in METHODS:
        if method.engine_type.name.lower() not in ("lshdb", *trial.args.peers):
            continue
        engine = method.engine_type(trial.corpus, trial.args.scratch)
        seconds, outcome = time_job(engine, method.find, trial.args)
        seconds *= trial.corpus.size / engine.corpus.size
        if method.exact:
            times[engine.name] = seconds
        mode = "verified" if method.exact else "unverified"
        errors = count_errors(trial, engine, outcome)
        rows.append([describe_engine(engine, trial.corpus), mode, format_seconds(seconds), *errors])
    print_table(["library", "mode", "time", "duplicates", "missed", "extra", "wrong"], rows)

    lshdb_seconds = times.pop("lshdb")
    if "datasketch" in times:
        label = trial.format_label("duplicates, speed against datasketch")
        trial.targets.check_at_least(label, times.pop("datasketch") / lshdb_seconds, 50)
    if times:
        fastest = min(times, key=times.__getitem__)
        label = trial.format_label(f"duplicates, speed against {fastest}, verified")
        trial.targets.check_at_least(label, times[fastest] / lshdb_seconds, 2)


def insert_new(engine: Lshdb) -> Sequence[Any]:
    return list(engine.index.insert_many_if_new(engine.ids, engine.corpus.values))


def compare_if_new(trial: Trial) -> None:
    engine = Lshdb(trial.corpus, trial.args.scratch)
    insert_seconds, _ = time_job(engine, Lshdb.build, trial.args)
    conditional_seconds, hits = time_job(engine, insert_new, trial.args)
    outcome = {row: hit.id for row, hit in enumerate(hits) if hit is not None}
    print_table(
        ["call", "time", "duplicates", "missed", "extra", "wrong"],
        [
            ["insert_many", format_seconds(insert_seconds), *[None] * 4],
            [
                "insert_many_if_new",
                format_seconds(conditional_seconds),
                *count_errors(trial, engine, outcome),
            ],
        ],
    )
    label = trial.format_label("insert_many_if_new as a multiple of insert_many")
    trial.targets.check_at_most(label, conditional_seconds / insert_seconds, 2)


# The indices at which each copy of a 60-word template has a unique word.
HOT_BUCKET_CASES: dict[str, Callable[[random.Random], list[int]]] = {
    "identical texts": lambda _: [],
    "near copies": lambda rng: [rng.randrange(60)],
    "filled-in forms": lambda _: [10, 30, 50],  # At 0.73, they share buckets but do not match.
}


def make_hot_corpus(case_name: str, count: int) -> Corpus:
    rng = random.Random(0)
    template = [f"word{number}" for number in range(60)]
    texts = []
    for row in range(count):
        words = template.copy()
        for word_index in HOT_BUCKET_CASES[case_name](rng):
            words[word_index] = f"own{row}at{word_index}"
        texts.append(" ".join(words))
    return Corpus(case_name, "text", list(map(str, range(count))), texts)


def count_clusters(engine: Lshdb) -> int:
    engine.build()
    return sum(1 for _ in engine.index.clusters())


# Each job returns how many results it had.
HOT_JOBS: dict[str, Callable[[Lshdb], int]] = {
    "insert_many and duplicates": lambda engine: len(run_lshdb(engine)),
    "insert_many and clusters": count_clusters,
    "insert_many_if_new": lambda engine: sum(hit is not None for hit in insert_new(engine)),
}


def measure_hot_buckets(args: argparse.Namespace, targets: Targets) -> None:
    """Ten times the items take 10 times as long if a job is linear, and 100 if it is quadratic."""
    item_count = args.limit or 50_000
    rows = []
    for case_name in HOT_BUCKET_CASES:
        corpus = make_hot_corpus(case_name, item_count)
        for name, job in HOT_JOBS.items():
            small_seconds, _ = time_job(
                Lshdb(corpus.take_prefix(item_count // 10), args.scratch), job, args
            )
            large_seconds, results = time_job(Lshdb(corpus, args.scratch), job, args)
            rows.append(
                [
                    corpus.name,
                    name,
                    *map(format_seconds, (small_seconds, large_seconds)),
                    f"{results:,}",
                ]
            )
            targets.check_at_most(
                f"{corpus.name}: {name}, time for 10x the items", large_seconds / small_seconds, 20
            )
    print_table(
        ["input", "job", f"{item_count // 10:,} items", f"{item_count:,} items", "results"], rows
    )


def iter_shifted_copies(texts: Sequence[str], copies: int) -> Iterator[str]:
    """Yield the texts `copies` times, with the alphabet shifted so that the copies are unlike."""
    alphabet = string.ascii_lowercase.encode()
    for shift in range(copies):
        table = bytes.maketrans(
            alphabet + alphabet.upper(), 2 * (alphabet[shift:] + alphabet[:shift])
        )
        yield from (text.encode().translate(table).decode() for text in texts)


def measure_heap_growth(name: str, copies: int, args: argparse.Namespace) -> tuple[int, int]:
    """Stream texts into an index and find its duplicates; return their size and the heap's peak."""
    corpus = load_corpus(args.data, name, args.limit)
    with closing(Lshdb(corpus.take_prefix(1000, size=1e6), args.scratch)) as engine:
        engine.reset()
        run_lshdb(engine)
        engine.reset()

        def load_and_count_duplicates() -> int:
            ids = range(copies * len(corpus.ids))
            engine.index.load(ids, iter_shifted_copies(corpus.values, copies))
            return sum(1 for _ in engine.index.duplicates())

        return copies * corpus.size, measure_peak_heap(load_and_count_duplicates)


def compare_heap_use(args: argparse.Namespace, targets: Targets) -> None:
    texts = [name for name in args.names if load_corpus(args.data, name, 1).kind == "text"]
    if not texts:
        return
    name = max(texts, key=lambda name: find_data_file(args.data, name, ".jsonl").stat().st_size)
    peaks, rows = [], []
    for copies in (1, args.copies):
        # Memory that an earlier job freed would hide growth, so each has a new process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            size, peak = process.submit(measure_heap_growth, name, copies, args).result()
        peaks.append(peak)
        rows.append([f"{name} x {copies}", f"{size:,}", format_bytes(peak)])
    print_table(["input", "characters", "peak growth of the heap"], rows)
    targets.check_at_most(f"{name}: heap for {args.copies}x the input", peaks[1] / peaks[0], 2)


CORPUS_MEASURES = {"duplicates": compare_duplicates, "if-new": compare_if_new}
GLOBAL_MEASURES = {"hot": ("Hot buckets", measure_hot_buckets), "heap": ("Heap", compare_heap_use)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    peers = dict.fromkeys(method.engine_type.name.lower() for method in METHODS[1:])
    add_choices(parser, "--peers", peers)
    add_choices(parser, "--measures", [*CORPUS_MEASURES, *GLOBAL_MEASURES])
    parser.add_argument(
        "--copies", type=int, default=10, choices=range(2, 27), metavar="N", help="for heap"
    )


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    per_corpus = [
        run_measure for measure, run_measure in CORPUS_MEASURES.items() if measure in args.measures
    ]
    for name in args.names if per_corpus else ():
        trial = Trial(load_corpus(args.data, name, args.limit), args, targets)
        print_heading(trial.corpus.title)
        for run_measure in per_corpus:
            run_measure(trial)
    for measure, (heading, run_measure_once) in GLOBAL_MEASURES.items():
        if measure in args.measures:
            print_heading(heading)
            run_measure_once(args, targets)
    print_heading("Targets")
    targets.print_results()
