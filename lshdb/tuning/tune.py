"""`Index.tune`: choosing the family and banding parameters from an index's own data."""

import math
from typing import Any

from lshdb.common.spec import Spec, check_integer, check_options, format_options
from lshdb.errors import InvalidValueError, SpecError, TransactionError
from lshdb.families import find_family, list_built_in_families
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState
from lshdb.storage.block_writer import BlockWriter
from lshdb.transaction.scratch import open_temporary_connection
from lshdb.tuning.cost_fit import fit_costs
from lshdb.tuning.forecasts import Forecaster, get_setting_key
from lshdb.tuning.settings import Setting, Tuning, TuningRequest
from lshdb.tuning.trials import IndexFactory, get_active_costs, get_default_costs
from lshdb.write.reindex import rebuild_index

__all__ = ["TuningRequest", "apply_tuning", "tune_index"]

# Among settings within this ratio of the fastest, the smallest is chosen.
_TIE_RATIO = 1.02
# The current setting is kept unless another improves time or size by these ratios.
_MIN_SPEEDUP, _MIN_SIZE_RATIO = 1.05, 1.15


def _choose_setting(settings: list[Setting], current: Setting) -> Setting:
    fastest = min(setting.seconds for setting in settings)
    tied = [setting for setting in settings if setting.seconds <= _TIE_RATIO * fastest]
    best = min(tied, key=lambda setting: (not setting.guaranteed, setting.bytes))
    is_fast = current.seconds <= _MIN_SPEEDUP * best.seconds
    is_small = current.bytes <= _MIN_SIZE_RATIO * best.bytes
    return current if current in settings and is_fast and is_small else best


def _validate_request(state: IndexState, request: TuningRequest) -> dict[str, Any]:
    for name, minimum in ("max_bytes", 1), ("sample", 8):
        if getattr(request, name) is not None:
            check_integer(name, getattr(request, name), minimum)
    names = "k", "threshold", "recall", "family"
    spec = state.definition.spec
    search_options = check_options(spec.kind, {name: getattr(request, name) for name in names})
    find_family(Spec(spec.kind, search_options.pop("family", spec.family), spec.recall))
    if not len(state):
        raise InvalidValueError(
            "the index is empty; tuning samples its items, so insert some first"
        )
    return search_options


def tune_index(state: IndexState, request: TuningRequest, index_factory: IndexFactory) -> Tuning:
    spec, search_options = state.definition.spec, _validate_request(state, request)
    family_names = [request.family] if request.family else list_built_in_families(spec.kind)
    with open_temporary_connection() as scratch:
        forecaster = Forecaster(state, request, scratch, index_factory)
        for name in dict.fromkeys([spec.family, *family_names]):
            forecaster.forecast_family(name, search_options)
    families = {
        key[0]: forecast.definition.algorithm for key, forecast in forecaster.forecasts.items()
    }
    costs = {
        name: fit_costs(timings, get_default_costs(family))
        if (timings := forecaster.timings[name])
        else get_active_costs(family)
        for name, family in families.items()
    }
    settings_by_key = {
        key: forecast.to_setting(costs[key[0]]) for key, forecast in forecaster.forecasts.items()
    }
    current = settings_by_key[get_setting_key(state.definition)]
    settings = sorted(settings_by_key.values(), key=lambda setting: setting.seconds)
    allowed = [setting for setting in settings if request.family in (None, setting.family)]
    guarantee_preserving = [
        setting
        for setting in allowed
        if setting.guaranteed or not current.guaranteed or request.family
    ]
    budget = request.max_bytes or math.inf
    if (smallest := min(setting.bytes for setting in guarantee_preserving)) > budget:
        raise SpecError(
            f"the smallest setting takes {smallest:,} bytes, and the budget is {budget:,}; raise "
            "the budget, or ask for less recall"
        )
    best, chosen = (
        _choose_setting([setting for setting in group if setting.bytes <= budget], current)
        for group in (allowed, guarantee_preserving)
    )
    return Tuning(spec, search_options, current, best, chosen, settings, costs, request.timed)


def apply_tuning(tuning: Tuning, state: IndexState, block_writer: BlockWriter) -> IndexState:
    if state.definition.spec != tuning.spec:
        raise TransactionError(
            f"the index became ({format_options(state.definition.spec.options())}) while it was "
            "being tuned; nothing was written. Tune it again."
        )
    if changes := tuning.changes():
        state = rebuild_index(changes, state, block_writer)
    if not tuning.timed:
        return state
    block = state.definition.encode_with_costs(tuning.costs[tuning.chosen.family])
    return IndexState(
        IndexDefinition(block, block_writer.add_block(block)),
        state.segments,
        state.write_buffer,
        state.buffer_bytes,
    )
