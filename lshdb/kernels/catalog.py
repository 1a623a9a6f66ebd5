"""Which kernels each kind of index needs."""

import functools
import re
from collections.abc import Iterable
from contextlib import suppress

from numba.core.errors import NumbaError

from lshdb.kernels.runtime import cache
from lshdb.kernels.runtime.signatures import Specialization, read_specializations

_VECTOR_PACKAGES = ("vectors", "random_projection", "ivf")
# A package that is not listed here serves every kind.
_KIND_PACKAGES = {
    "text": ("sets",),
    "set": ("sets",),
    "weighted": ("sets", "weighted_sets"),
    "cosine": _VECTOR_PACKAGES,
    "euclidean": _VECTOR_PACKAGES,
    "dot": _VECTOR_PACKAGES,
    "hamming": ("hamming",),
}
# No insert, delete or merge calls the kernels that match.
_READ_ONLY_PATTERN = re.compile(
    r"join\.|storage\.(buckets|metadata_search)\.|(hamming|random_projection|sets)\.search\."
    r"|sets\.(batch_scan|candidate_rows|containment_search|jaccard_pairs|minhash_query)\."
    r"|weighted_sets\.weighted_jaccard\.|vectors\.(pair_scores|sketch_join)\."
)
# These packages serve one family each.
_FAMILY_PACKAGES = {"ivf": ("learned",), "random_projection": ("simhash", "pstable")}


def _get_package(specialization: Specialization) -> str:
    return specialization.name.partition(".")[0]


def list_specializations(kinds: Iterable[str]) -> list[Specialization]:
    """Return everything that a call on an index of one of `kinds` can run."""
    unused_packages = {package for packages in _KIND_PACKAGES.values() for package in packages}
    unused_packages.difference_update(*(_KIND_PACKAGES[kind] for kind in kinds))
    return [each for each in read_specializations() if _get_package(each) not in unused_packages]


def list_write_specializations(kind: str, family: str | None) -> list[Specialization]:
    """Return everything that a write without a search can run, for one family or for any."""
    return [
        each
        for each in list_specializations([kind])
        if not _READ_ONLY_PATTERN.match(each.name)
        and family in (None, *_FAMILY_PACKAGES.get(_get_package(each), (family,)))
    ]


@functools.cache
def compile_missing(kind: str, family: str | None = None, *, writes_only: bool = False) -> None:
    """Compile the uncached kernels of a kind, or only those for writes to an index of `family`."""
    specializations = (
        list_write_specializations(kind, family) if writes_only else list_specializations([kind])
    )
    for specialization in specializations:
        # In a checkout, an entry is stale from a kernel's edit until the list is recorded again.
        # That must not break the writes that record it; `lshdb compile` reports the error.
        with suppress(FileNotFoundError, AttributeError, TypeError, NumbaError):
            if not cache.is_cached(specialization):
                specialization.load()
