"""Decontamination against a brute-force edit distance."""

import itertools
import random

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import lshdb
from tests.matching.oracle import count_passage_edits

QUESTION = (
    "A baker sells twelve loaves each morning and nine each evening, "
    "so how many does she sell in a week?"
)
FILLER = "Nothing in this sentence comes from any test. " * 50


def edit_words(rng, words, edit_count, vocabulary):
    words = list(words)
    for _ in range(edit_count):
        index = rng.randrange(len(words))
        words[index : index + rng.randrange(2)] = rng.choices(vocabulary, k=rng.randrange(2))
    return words


def compute_expected_score(item, text, threshold):
    if len(item) < 3:
        return float(item == text)
    score = (len(item) - count_passage_edits(item, text)) / len(item)
    return score if score >= (threshold if len(item) >= 10 else 1) else 0.0


@pytest.mark.parametrize("vocabulary_size", [4, 300])
@pytest.mark.parametrize("threshold", [0.6, 0.75, 0.8, 1])
def test_scan_equals_brute_force(both_limits, threshold, vocabulary_size):
    rng = random.Random(threshold)
    vocabulary = [f"w{n}" for n in range(vocabulary_size)]
    items = [rng.choices(vocabulary, k=length) for length in (1, 2, 5, 9, 10, 11, 16, 20, 45)]
    texts = []
    for _ in range(80):
        item = rng.choice(items)
        passage = edit_words(rng, item, rng.randrange(len(item) // 2 + 1), vocabulary)
        prefix, suffix = (rng.choices(vocabulary, k=rng.choice([0, 0, 12])) for _ in range(2))
        texts.append(prefix + passage + suffix)
    scanner = lshdb.Decontaminator(list(map(" ".join, items)), threshold=threshold)
    matches = {match.row: match for match in scanner.scan(map(" ".join, texts))}
    assert 10 < len(matches) < len(texts)
    for row, text in enumerate(texts):
        scores = [compute_expected_score(item, text, threshold) for item in items]
        _, item, score = matches.get(row, (row, 0, 0.0))
        assert score == scores[item] == max(scores)


def test_scattered_phrases_do_not_match():
    words = QUESTION.split()
    scattered = FILLER.join(" ".join(words[start : start + 6]) + " " for start in range(0, 20, 3))
    assert lshdb.decontaminate([scattered], [QUESTION]) == [scattered]


def test_frames_with_chat_messages_and_missing_rows():
    messages = [FILLER, FILLER + QUESTION.upper().replace("NINE", "TEN") + "\n" + FILLER, None]
    corpus = pl.DataFrame(
        {"id": [0, 1, 2], "messages": [[{"role": "user", "content": text}] for text in messages]}
    )
    benchmark = [{"question": None, "answer": 1}, {"question": QUESTION, "answer": 147}]
    kept, removed = lshdb.decontaminate(
        corpus, benchmark, "messages", benchmark_on="question", return_removed=True
    )
    assert kept["id"].to_list() == [0, 2]
    assert removed == [lshdb.Contamination(row=1, item=1, score=0.95)]


def test_scan_reads_lazily():
    texts = itertools.chain([QUESTION], itertools.repeat(FILLER))
    assert next(lshdb.Decontaminator([QUESTION]).scan(texts)) == (0, 0, 1.0)


def test_invalid_arguments_raise():
    with pytest.raises(lshdb.InvalidValueError, match="no item"):
        lshdb.decontaminate(["text"], [None, " "])
    with pytest.raises(lshdb.InvalidValueError, match=r"between 0\.6 and 1"):
        lshdb.decontaminate(["text"], [QUESTION], threshold=0.5)
    with pytest.raises(lshdb.InvalidValueError, match="pass benchmark_on="):
        lshdb.decontaminate(["text"], [{"question": QUESTION, "answer": 1}])
    with pytest.raises(lshdb.InvalidTypeError, match="iterable of texts"):
        next(lshdb.Decontaminator([QUESTION]).scan(QUESTION))


@pytest.mark.parametrize("make_input", [dict, pd.DataFrame, pl.DataFrame, pa.table, str])
def test_scan_refuses_input_that_does_not_iterate_over_texts(make_input):
    decontaminator = lshdb.Decontaminator(["the test item"])
    texts = make_input({"text": ["this has the test item"]})
    with pytest.raises(lshdb.InvalidTypeError, match="texts must be an iterable of texts"):
        list(decontaminator.scan(texts))
    with pytest.raises(lshdb.InvalidTypeError, match="each batch must be an iterable of texts"):
        list(decontaminator.scan_batches([texts]))


def test_batch_may_have_missing_texts():
    batches = lshdb.Decontaminator(["the test item"]).scan_batches([[None, "the test item"]])
    assert list(batches) == [[(1, 0, 1.0)]]
