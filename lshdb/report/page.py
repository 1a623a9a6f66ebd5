"""Rendering the deduplication report as HTML."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

import lshdb
from lshdb.common.spec import Spec, make_spec
from lshdb.formats.values import format_value
from lshdb.report import charts
from lshdb.report.differences import Comparison, compare_elementwise, compare_texts
from lshdb.report.groups import Group, Removal, select_largest_groups, select_least_similar
from lshdb.report.rendering import render_template
from lshdb.tuning import Curve

_SHOWN_GROUPS = 20
_LISTED_MEMBERS = 25
_COMPARED_MEMBERS = 3


@dataclass(frozen=True)
class ReportData:
    """The report's input. An item is any key that `fetch_items` maps to an `Item`.

    `index` is None if the texts were scored by TF-IDF, without an index.
    """

    title: str
    index: lshdb.Index | None
    item_count: int
    threshold: float
    duplicates: Sequence[Removal]
    fetch_items: Callable[[set[Any]], Mapping[Any, lshdb.Item]]


class _Duplicate(NamedTuple):
    kept: lshdb.Item
    dropped: lshdb.Item
    score: float
    comparison: Comparison | None


class _Group(NamedTuple):
    size: int
    members: list[_Duplicate]


def render_report(data: ReportData) -> bytes:
    spec = make_spec("text", {}) if data.index is None else data.index.spec
    bucket_sizes = {} if data.index is None else data.index.buckets(top=0).sizes
    curve = None if data.index is None else Curve.of(spec)
    largest_groups, group_count = select_largest_groups(
        data.duplicates, _SHOWN_GROUPS, _LISTED_MEMBERS, spec.is_distance
    )
    borderline, groups = _select_examples(data, spec, largest_groups)
    return render_template(
        "duplicates.html",
        data=data,
        group_count=group_count,
        borderline=borderline,
        groups=groups,
        spec=None if data.index is None else spec,
        curve=curve and charts.make_curve_chart(*curve.points(), data.threshold),
        buckets=any(bucket_sizes.values())
        and charts.make_bar_chart(
            list(bucket_sizes), list(bucket_sizes.values()), logarithmic=True
        ),
        scores=data.duplicates and _make_score_chart(data, spec),
    )


def _select_examples(
    data: ReportData, spec: Spec, groups: list[Group]
) -> tuple[list[_Duplicate], list[_Group]]:
    """Return the least similar duplicates, and the largest groups, least similar member first."""
    borderline = select_least_similar(data.duplicates, _LISTED_MEMBERS, spec.is_distance)
    shown = chain(borderline, *(group.members for group in groups))
    items_by_key = data.fetch_items({item for removal in shown for item in removal[:2]})
    compare_words = partial(compare_texts, prose=spec.kind == "text")
    compare_values = compare_elementwise if spec.dim or spec.bits else compare_words

    def describe_duplicates(removals: list[Removal]) -> Iterator[_Duplicate]:
        compared: set[tuple[str, ...]] = set()
        for dropped, kept, score in removals:
            items, comparison = (items_by_key[kept], items_by_key[dropped]), None
            if len(compared) < _COMPARED_MEMBERS:
                texts = tuple(format_value(item.value, spec.kind) for item in items)
                if texts not in compared:
                    compared.add(texts)
                    comparison = compare_values(*texts)
            yield _Duplicate(*items, score, comparison)

    return (
        [
            duplicate
            for duplicate in describe_duplicates(borderline)
            if duplicate.comparison and not duplicate.comparison.identical
        ],
        [_Group(group.size, list(describe_duplicates(group.members))) for group in groups],
    )


def _make_score_chart(data: ReportData, spec: Spec) -> charts.Chart:
    scores = np.array([score for _, _, score in data.duplicates])
    low, high = sorted((spec.best_score, data.threshold))
    # A dot product has no best score, and a threshold may be infinite.
    low, high = np.nan_to_num((low, high), neginf=scores.min(), posinf=scores.max()).tolist()
    return charts.make_score_histogram(scores, low, high, is_integer=bool(spec.bits))
