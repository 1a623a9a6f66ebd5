"""Selecting the duplicates that the report shows."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

type Removal = tuple[Any, Any, float]  # The dropped item, the kept item and their score.


class Group(NamedTuple):
    """A kept item, its duplicate count, and its least similar duplicates."""

    kept: Any
    size: int
    members: list[Removal]


def select_least_similar(
    removals: Iterable[Removal], count: int, is_distance: bool
) -> list[Removal]:
    return (heapq.nlargest if is_distance else heapq.nsmallest)(count, removals, key=itemgetter(2))


def select_largest_groups(
    removals: Sequence[Removal], count: int, member_count: int, is_distance: bool
) -> tuple[list[Group], int]:
    """Return the `count` largest groups, of up to `member_count` each, and the group count."""
    sizes = Counter(map(itemgetter(1), removals))
    chosen: dict[Any, list[Removal]] = {kept: [] for kept, _ in sizes.most_common(count)}
    for removal in removals:
        if removal[1] in chosen:
            chosen[removal[1]].append(removal)
    return [
        Group(kept, len(dropped), select_least_similar(dropped, member_count, is_distance))
        for kept, dropped in chosen.items()
    ], len(sizes)
