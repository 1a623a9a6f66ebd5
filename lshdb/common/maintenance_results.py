"""The results of `check` and `repair`."""

from typing import NamedTuple

from lshdb.common.results import Id


class Fault(NamedTuple):
    """A fault of an index, or of the whole file if `index` is None."""

    index: str | None  # type: ignore[assignment]
    message: str

    def __str__(self) -> str:
        return f"{'file' if self.index is None else f'index {self.index!r}'}: {self.message}"


class Loss(NamedTuple):
    """Data that `repair` could not save: the items `ids`, and `unnamed` more whose ids are lost.

    `unnamed` is None if their count is unknown.
    """

    index: str | None  # type: ignore[assignment]
    message: str
    ids: list[Id]
    unnamed: int | None

    def __str__(self) -> str:
        return str(Fault(self.index, self.message))


class Repair(NamedTuple):
    """The faults that `repair` found, which are now corrected, and the data that was lost."""

    faults: list[Fault]
    losses: list[Loss]
