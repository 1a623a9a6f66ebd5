"""The arguments and the result of `Index.tune`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from lshdb.common.cost_model import Costs
from lshdb.common.spec import Spec


class TuningRequest(NamedTuple):
    queries: Any
    k: int | None
    threshold: float | None
    recall: float | None
    family: str | None
    max_bytes: int | None
    sample: int | None
    timed: bool


@dataclass(frozen=True)
class Setting:
    """A family and banding parameters, with the predictions for a freshly built index.

    `seconds` and `candidates` are those of one `query`. `measured_seconds` is set if a trial index
    with all the items was timed.
    """

    family: str
    rows: int | None
    tables: int | None
    seconds: float
    bytes: int
    recall: float
    guaranteed: bool
    candidates: float
    measured_seconds: float | None

    def options(self) -> dict[str, Any]:
        """Return the `reindex` keyword arguments for this setting."""
        return {"family": self.family, "rows": self.rows, "tables": self.tables}


@dataclass(frozen=True)
class Tuning:
    """The result of `Index.tune`. `settings` has all that were considered, fastest first.

    `chosen` is what `apply` takes. It differs from `best` only if that would give up a guaranteed
    recall for an average. `goal` has the options that the call overrode, and `costs` each family's
    nanoseconds for a unit of work.
    """

    spec: Spec
    goal: dict[str, Any]
    current: Setting
    best: Setting
    chosen: Setting
    settings: list[Setting]
    costs: dict[str, Costs]
    timed: bool

    def changes(self) -> dict[str, Any]:
        """Return the `reindex` keyword arguments for `chosen`; empty if it is already current."""
        requested = self.goal | self.chosen.options()
        is_current = all(getattr(self.spec, name) == value for name, value in requested.items())
        return {} if is_current else requested
