"""The functions that take lists and data frames, timed on a scenario's texts."""

from collections.abc import Callable, Mapping
from typing import Any

import polars

import lshdb
from tools.benchmarks.matrix.calls import Call, has_texts, time_action
from tools.benchmarks.matrix.scenarios import Data


def make_matching_call(action: Callable[[Data], object]) -> Call:
    return Call(
        lambda fixture: time_action(lambda: action(fixture.data)),
        growth_exponent=1,
        applies_to=has_texts,
        timeout_factor=2,
    )


def join_frames(data: Data) -> Any:
    left, right = (polars.DataFrame({"text": texts}) for texts in (data.queries, data.values))
    return lshdb.join(left, right, on="text").to_frame(how="left")


MATCHING: Mapping[str, Call] = {
    "join-1000": make_matching_call(lambda data: lshdb.join(data.queries, data.values)),
    "join-1000-to_frame": make_matching_call(join_frames),
    "join-halves": make_matching_call(lambda data: lshdb.join(data.values[::2], data.values[1::2])),
    "drop_duplicates": make_matching_call(lambda data: lshdb.drop_duplicates(data.values)),
    "drop_duplicates-jaccard": make_matching_call(
        lambda data: lshdb.drop_duplicates(data.values, scoring="jaccard")
    ),
    "decontaminate": make_matching_call(
        lambda data: lshdb.decontaminate(data.values, data.queries)
    ),
}
