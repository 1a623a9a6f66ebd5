"""Accuracy, speed and heap of decontamination, with GSM8K's test questions as the benchmark.

measures:
  accuracy  each question is planted in a long document, with up to one word in 20 edited; the
            corpus itself, and documents with a question's phrases scattered, must not be dropped
  speed     `lshdb decontaminate` against `lshdb dedupe`, as whole processes that write the corpus
  heap      the peak heap growth of scanning the corpus once and ten times over
"""

import argparse
import itertools
import multiprocessing
import random
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

import lshdb
from tools.benchmarks.harness import (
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

DATA_SETS = ("gcide", "linux")

_DOCUMENT_WORDS = 2000
_PHRASE_WORDS = 6


def load_questions(path: Path) -> list[str]:
    return [msgspec.json.decode(line)["question"] for line in path.read_bytes().splitlines()]


def edit_words(rng: random.Random, text: str, interval: int, filler: Sequence[str]) -> list[str]:
    """Substitute, insert or delete one word for each `interval` words of `text`."""
    words = text.split()
    for _ in range(len(words) // interval):
        index = rng.randrange(len(words))
        removed_count, added_count = rng.choice([(1, 1), (0, 1), (1, 0)])
        words[index : index + removed_count] = rng.choices(filler, k=added_count)
    return words


def measure_accuracy(args: argparse.Namespace, targets: Targets) -> None:
    questions, rng, rows = load_questions(args.questions), random.Random(0), []
    decontaminator = lshdb.Decontaminator(questions)
    prose = " ".join(load_corpus(args.data, "gcide", 20_000).values).split()

    def embed_passages(passages: Sequence[list[str]]) -> str:
        words = []
        for passage in (*passages, []):
            start = rng.randrange(len(prose) - _DOCUMENT_WORDS)
            words += prose[start : start + _DOCUMENT_WORDS // (len(passages) + 1)] + passage
        return " ".join(words)

    for interval in sys.maxsize, 20, 10:
        documents = (embed_passages([edit_words(rng, text, interval, prose)]) for text in questions)
        found_count = sum(row == item for row, item, _ in decontaminator.scan(documents))
        edits = "verbatim" if interval == sys.maxsize else f"one word in {interval} edited"
        rows.append([f"a planted question, {edits}", len(questions), found_count])
        if interval >= 20:
            targets.check_at_least(f"found, {edits}", 100 * found_count / len(questions), 99, "%")

    unrelated = {name: load_corpus(args.data, name, args.limit).values for name in args.names}
    unrelated["a question's phrases, scattered"] = [
        embed_passages(
            list(map(list, itertools.batched(text.split(), _PHRASE_WORDS, strict=False)))
        )
        for text in questions
    ]
    for name, texts in unrelated.items():
        dropped_count = sum(1 for _ in decontaminator.scan(texts))
        rows.append([name, len(texts), dropped_count])
        targets.check_at_most(f"{name}: dropped", dropped_count, 0, unit="")
    print_table(["documents", "count", "dropped"], rows)


def compare_speed(args: argparse.Namespace, targets: Targets) -> None:
    rows = []
    for name in args.names:
        path, seconds = find_data_file(args.data, name, ".jsonl"), []
        for command in ["decontaminate", path, "--benchmark", args.questions], ["dedupe", path]:
            arguments = [sys.executable, "-m", "lshdb", *command, "-o", args.scratch / "out.jsonl"]
            run_command = partial(subprocess.run, arguments, check=True, capture_output=True)
            seconds.append(time_best_of(args.repeat, run_command)[0])
        rows.append([name, format_bytes(path.stat().st_size), *map(format_seconds, seconds)])
        targets.check_at_least(f"{name}: speed against dedupe", seconds[1] / seconds[0], 1)
    print_table(["corpus", "size", "decontaminate", "dedupe"], rows)


def measure_scan_heap(args: argparse.Namespace, copy_count: int) -> int:
    texts = load_corpus(args.data, args.names[-1], args.limit).values
    decontaminator = lshdb.Decontaminator(load_questions(args.questions))
    list(decontaminator.scan(texts[:10]))
    # Each copy is a new string, so one that the scan retained would count.
    copies = (f"{copy} {text}" for copy in range(copy_count) for text in texts)
    return measure_peak_heap(lambda: list(decontaminator.scan(copies)))


def compare_heap(args: argparse.Namespace, targets: Targets) -> None:
    peaks = {}
    for copy_count in 1, 10:
        # Memory that an earlier scan freed would hide growth, so each has a new process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks[copy_count] = process.submit(measure_scan_heap, args, copy_count).result()
    rows = [[f"{args.names[-1]} x {count}", format_bytes(peak)] for count, peak in peaks.items()]
    print_table(["corpus", "peak heap growth"], rows)
    targets.check_at_most("added heap for 10x the corpus", (peaks[10] - peaks[1]) / 1e6, 20, " MB")


MEASURES = {"accuracy": measure_accuracy, "speed": compare_speed, "heap": compare_heap}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--measures", MEASURES)
    parser.add_argument(
        "--questions",
        type=Path,
        default=Path("data/gsm8k-test.jsonl"),
        help="test.jsonl of openai/grade-school-math",
    )


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    for name in args.measures:
        print_heading(name.capitalize())
        MEASURES[name](args, targets)
    print_heading("Targets")
    targets.print_results()
