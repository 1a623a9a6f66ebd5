"""Query texts that share a template, such as web pages, e-mails or files with a licence header.

Each text starts with the same words, and continues with random words of its own. A query is a
stored text with one of its own words replaced, so it has one hit. The index has default options.
"""

import argparse
from functools import partial

import numpy as np

import lshdb
from tools.benchmarks.harness import (
    Targets,
    format_bytes,
    format_seconds,
    print_heading,
    print_table,
    time_call,
    time_per_call,
)

TEMPLATE_PERCENTAGES = (0, 60, 70, 80)
QUERY_COUNT = 100
VOCABULARY = np.array([f"w{number}" for number in range(50_000)], object)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--texts", type=int, default=100_000, help="texts in each index")
    parser.add_argument("--words", type=int, default=150, help="words in each text")


def make_texts(text_count: int, word_count: int, template_percentage: int) -> list[str]:
    rng = np.random.default_rng(0)
    template_length = word_count * template_percentage // 100
    template = rng.choice(VOCABULARY, template_length).tolist()
    bodies = rng.choice(VOCABULARY, (text_count, word_count - template_length))
    return [" ".join(template + body) for body in bodies.tolist()]


def run(args: argparse.Namespace) -> None:
    with lshdb.open(args.scratch / "warm-up", create=True) as db:
        texts, index = make_texts(1000, args.words, 90), db.create_index("texts", "text")
        index.insert_many(range(len(texts)), texts)
        index.query(texts[0])
    rows, query_seconds = [], {}
    for percentage in TEMPLATE_PERCENTAGES:
        texts = make_texts(args.texts, args.words, percentage)
        queries = [f"{text}x" for text in texts[:: len(texts) // QUERY_COUNT]]
        with lshdb.open(args.scratch / str(percentage), create=True) as db:
            index = db.create_index("texts", "text")
            load_seconds, _ = time_call(partial(index.insert_many, range(len(texts)), texts))
            query_seconds[percentage], results = time_per_call(args.repeat, index.query, queries, 3)
            explanations = [index.explain(query) for query in queries[::10]]
            rows.append(
                [
                    f"{percentage}%",
                    format_seconds(load_seconds),
                    format_bytes(sum(index.stats()["bytes"].values())),
                    format_seconds(query_seconds[percentage]),
                    f"{np.mean([each.candidates for each in explanations]):,.0f}",
                    f"{np.mean([each.reranked for each in explanations]):,.0f}",
                    f"{np.mean(list(map(len, results))):.2f}",
                ]
            )
    print_heading(f"{args.texts:,} texts of {args.words} words")
    print_table(["template", "load", "size", "one query", "candidates", "reranked", "hits"], rows)
    print_heading("Targets")
    targets = Targets()
    targets.check_at_most("a 60% template, over none", query_seconds[60] / query_seconds[0], 10)
    targets.print_results()
