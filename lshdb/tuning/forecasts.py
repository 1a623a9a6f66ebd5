"""Forecasting the work and size of an index's settings, from trials and from the S-curve."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lshdb.common.arrays import Ints, Ragged
from lshdb.common.banding import compute_hit_probability, get_table_recall, list_sufficient_bandings
from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import POSTING_BYTES, VALUES
from lshdb.common.spec import Spec
from lshdb.errors import InvalidValueError
from lshdb.families.banded_lsh import Family
from lshdb.search.searcher import Searcher
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState
from lshdb.transaction.connection import Connection
from lshdb.tuning.cost_fit import Timing
from lshdb.tuning.sampling import (
    get_mean_value_bytes,
    increment_k_for_self_match,
    sample_live_rows,
    split_into_batches,
)
from lshdb.tuning.score_distribution import FilterPassRate, ScoreDistribution
from lshdb.tuning.settings import Setting, TuningRequest
from lshdb.tuning.trials import IndexFactory, TrialRunner, Work, count_query_work, get_active_costs

_MAX_QUERIES, _MAX_QUERY_BYTES = 1000, 16 << 20
_SAMPLE_ITEMS, _SAMPLE_BYTES = 400_000, 256 << 20
# How many of the S-curve's best banding parameters get a trial index. On skewed data the work also
# depends on which hash functions the seed draws.
_TRIAL_COUNT = 4


@dataclass
class Forecast:
    """A setting's predicted work counters and size, before cost coefficients are applied."""

    definition: IndexDefinition
    work: Work
    byte_count: float
    recall: float
    nanoseconds: float | None = None

    def to_setting(self, costs: Costs) -> Setting:
        spec = self.definition.spec
        return Setting(
            *(spec.family, spec.rows, spec.tables),
            seconds=costs.estimate_nanoseconds(self.work) / 1e9,
            bytes=round(self.byte_count),
            recall=self.recall,
            guaranteed=self.definition.algorithm.guaranteed,
            candidates=self.work["candidates"],
            measured_seconds=self.nanoseconds and self.nanoseconds / 1e9,
        )


def get_setting_key(definition: IndexDefinition) -> tuple[str, int | None, int | None]:
    return definition.spec.family, definition.spec.rows, definition.spec.tables


def _limit_queries(batches: Iterable[Ragged]) -> Iterator[Ragged]:
    count = size = 0
    for batch in batches:
        yield batch.slice_rows(0, _MAX_QUERIES - count)
        count, size = count + batch.row_count, size + batch.byte_count
        if count >= _MAX_QUERIES or size >= _MAX_QUERY_BYTES:
            return


class Forecaster:
    """Forecasts settings for one state of an index, and collects each family's timings."""

    def __init__(
        self,
        state: IndexState,
        request: TuningRequest,
        scratch: Connection,
        index_factory: IndexFactory,
    ) -> None:
        self._current, self._request, self._item_count = state.definition, request, len(state)
        searcher = Searcher(state, request.k, request.threshold, request.recall)
        reader, self._parameters = state.reader, searcher.parameters
        default_sample_size = min(
            _SAMPLE_ITEMS, int(_SAMPLE_BYTES / get_mean_value_bytes(reader)) + 8
        )
        self._sample = sample_live_rows(reader, request.sample or default_sample_size, seed=0)
        self._is_full_sample = len(self._sample) == self._item_count
        self._query_rows: Ints | None = None
        if request.queries is None:
            # Stored queries must be in every trial, also in those of a quarter of the sample.
            query_count = len(self._sample) // (1 if self._is_full_sample else 4)
            query_rows = self._sample[: min(_MAX_QUERIES, query_count)]
            batches = (
                searcher.algorithm.kind.convert_to_queries(reader.read_records(VALUES, row_chunk))
                for row_chunk in split_into_batches(reader, query_rows, _MAX_QUERIES // 2)
            )
            queries = list(_limit_queries(batches))
            query_rows = query_rows[: sum(batch.row_count for batch in queries)]
            self._query_rows = np.sort(self._sample).searchsorted(query_rows)
            self._parameters = increment_k_for_self_match(self._parameters)
        elif not (queries := list(_limit_queries(searcher.encode_queries(request.queries)))):
            raise InvalidValueError("queries is empty; omit it to tune on stored items")
        self._query_bytes = sum(q.byte_count for q in queries) / sum(q.row_count for q in queries)
        self._runner = TrialRunner(scratch, index_factory, reader, queries)
        self.timings: dict[str, list[Timing]] = {}
        self.forecasts: dict[tuple[str, int | None, int | None], Forecast] = {}

    def forecast_family(self, name: str, search_options: dict[str, Any]) -> None:
        """Forecast the settings of one family. The current one comes first, if it is among them."""
        current = self._current
        is_current = name == current.spec.family
        options = current.spec.options() | search_options
        options.update(family=name, rows=None, tables=None)
        kind = options.pop("kind")

        def make_definition(overrides: dict[str, Any]) -> IndexDefinition:
            definition = IndexDefinition(IndexDefinition.encode_new(kind, options | overrides), 0)
            definition.fitted_costs = current.fitted_costs if is_current else Costs()
            return definition

        reference = current if is_current else make_definition({})
        requested_spec = Spec(kind, **options)
        self.timings[name] = []
        trial_options = reference.algorithm.get_trial_options(requested_spec)
        self._run_trial(reference, extrapolate=bool(trial_options))
        if self._request.family not in (None, name):
            return
        if not trial_options:
            self._forecast_from_curve(reference, requested_spec, make_definition)
            return
        if self._request.timed:  # The planner also needs the costs of plans not chosen here.
            for recall, budget_fraction in ((1 + self._parameters.recall) / 2, 0.3), (1.0, 0.1):
                measurement = self._runner.measure_queries(
                    self._parameters._replace(recall=recall), True, budget_fraction
                )
                self.timings[name] += measurement.timings
        for definition in map(make_definition, trial_options):
            self._run_trial(definition, extrapolate=True)

    def _forecast_from_curve(
        self,
        reference: IndexDefinition,
        requested_spec: Spec,
        make_definition: Callable[[dict[str, Any]], IndexDefinition],
    ) -> None:
        family = reference.algorithm
        assert isinstance(family, Family)  # Other algorithms have trial options.
        distribution = self._runner.sample_scores(family, self._query_rows, self._item_count)
        definitions = [reference]
        if requested_spec.threshold is not None and requested_spec.recall < 1:
            collision = family.collision_probability(requested_spec, requested_spec.threshold)
            bandings = list_sufficient_bandings(collision, get_table_recall(requested_spec.recall))
            definitions += [make_definition(banding._asdict()) for banding in bandings[:64]]
        predicted = self._predict_work(definitions, distribution)
        costs, budget = get_active_costs(family), self._request.max_bytes or math.inf
        within_budget = [forecast for forecast in predicted[1:] if forecast.byte_count <= budget]
        within_budget.sort(key=lambda forecast: costs.estimate_nanoseconds(forecast.work))
        for forecast in within_budget[:_TRIAL_COUNT]:
            self._run_trial(forecast.definition, extrapolate=False)
        for forecast in self._predict_work(definitions, distribution):
            key = get_setting_key(forecast.definition)
            if key in self.forecasts and not self._is_full_sample:
                self.forecasts[key].work = forecast.work
            self.forecasts.setdefault(key, forecast)

    def _predict_work(
        self, definitions: list[IndexDefinition], distribution: ScoreDistribution
    ) -> list[Forecast]:
        """Predict work from the S-curve; sizes and filter pass rates come from the trials."""
        name, parameters = definitions[0].spec.family, self._parameters
        trials = [forecast for key, forecast in self.forecasts.items() if key[0] == name]
        trials.sort(key=lambda forecast: forecast.definition.algorithm.tables)
        min_tables = trials[0].definition.algorithm.tables
        max_tables = trials[-1].definition.algorithm.tables
        table_bytes: float = POSTING_BYTES * self._item_count
        if max_tables > min_tables:
            table_bytes = (trials[-1].byte_count - trials[0].byte_count) / (max_tables - min_tables)
        pass_rate = FilterPassRate([forecast.work for forecast in trials], len(self._sample))

        def predict(definition: IndexDefinition) -> Forecast:
            family = definition.algorithm
            assert isinstance(family, Family)
            hashes_per_key, recall = family.count_probed_hashes(parameters), 1.0
            if hashes_per_key and parameters.threshold is not None:
                collision = family.collision_probability(family.spec, parameters.threshold)
                recall = compute_hit_probability(collision, hashes_per_key, family.tables)
            work = distribution.predict_work(
                family, parameters, segment_count=-(-self._item_count // family.max_segment_rows)
            )
            work = pass_rate.adjust_work(work, self._item_count) | count_query_work(
                family, self._query_bytes, hashes_per_key > 0
            )
            size = trials[0].byte_count + table_bytes * (family.tables - min_tables)
            return Forecast(definition, work, size, recall)

        return list(map(predict, definitions))

    def _run_trial(self, definition: IndexDefinition, extrapolate: bool) -> None:
        """Build a trial index of `definition` on the sample, and count its work."""
        if get_setting_key(definition) in self.forecasts:
            return
        sample_sizes = [len(self._sample)]
        if extrapolate and not self._is_full_sample:
            sample_sizes.insert(0, len(self._sample) // 4)
        measurements = []
        for item_count in sample_sizes:
            byte_count = self._runner.build_index(definition, np.sort(self._sample[:item_count]))
            measurements.append(self._runner.measure_queries(self._parameters, self._request.timed))
            self.timings[definition.spec.family] += measurements[-1].timings
        growth, last = self._item_count / len(self._sample), measurements[-1]
        work = _extrapolate_work(measurements[0].work, last.work, growth)
        measured = last.nanoseconds if self._is_full_sample else None
        forecast = Forecast(definition, work, byte_count * growth, last.recall, measured)
        self.forecasts[get_setting_key(definition)] = forecast


def _extrapolate_work(quarter_work: Work, full_work: Work, growth: float) -> Work:
    """Scale each counter by `growth ** p`, with p in [0, 1] estimated from the two trials."""

    def estimate_exponent(small_count: float, large_count: float) -> float:
        return math.log(min(max(large_count / small_count, 1), 4), 4) if small_count else 1.0

    return {
        name: count * growth ** estimate_exponent(quarter_work[name], count)
        for name, count in full_work.items()
    }
