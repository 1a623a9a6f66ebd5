import dataclasses
import random

import numpy as np
import pytest

import lshdb
from lshdb.common.cost_model import Costs
from lshdb.tuning import trials
from lshdb.tuning.tune import apply_tuning
from tests.support import oracle
from tests.support.cli import run_cli, run_cli_json, use_empty_directory, write_jsonl  # noqa: F401
from tests.support.kinds import CASES


def make_overlapping_sets(count, seed=0):
    """Return sets from a small vocabulary, so that short keys give many candidates."""
    rng = random.Random(seed)
    return [rng.sample(range(150), 20) for _ in range(count)]


@pytest.fixture(autouse=True)
def shorten_trials(monkeypatch):
    monkeypatch.setattr(trials, "_PASS_NANOSECONDS", 1e7)


@pytest.fixture
def index(db):
    index = db.create_index("sets", "set", rows=1, tables=3)
    index.insert_many(range(2000), make_overlapping_sets(2000))
    return index


def read_fitted_costs(index):
    return index._read(lambda state: state.definition.fitted_costs)


def test_tune_finds_better_banding_and_writes_only_with_apply(db, index, monkeypatch):
    monkeypatch.setattr(trials, "_read_clock", None)  # Nothing may be timed.
    before, items = index.spec, list(index.items())
    tuning = index.tune(timed=False)
    assert index.spec == before
    assert (tuning.current.rows, tuning.current.tables) == (1, 3)
    assert tuning.best.seconds < tuning.current.seconds
    assert tuning.best.candidates < tuning.current.candidates / 10
    assert all(setting.recall >= 0.99 for setting in tuning.settings)
    assert index.tune(timed=False, apply=True) == tuning
    assert index.spec == dataclasses.replace(before, **tuning.best.options())
    assert list(index.items()) == items
    assert index.query(items[0].value).recall == tuning.best.recall
    assert sum(index.stats()["bytes"].values()) == pytest.approx(tuning.best.bytes, rel=0.01)
    assert index.tune(timed=False).changes() == read_fitted_costs(index) == {}


@pytest.mark.parametrize("sample", [None, 500])
def test_predicted_candidates_follow_from_all_pairs(index, sample):
    sets, queries = make_overlapping_sets(2000), make_overlapping_sets(150, seed=1)
    scores = np.array(
        [oracle.compute_jaccard(query, value) for query in queries[:40] for value in sets]
    )
    tuning = index.tune(queries, threshold=0.5, timed=False, sample=sample, max_bytes=260_000)
    by_rows = {setting.rows: setting for setting in tuning.settings}
    for rows in 3, 4, 5:  # Too large for the budget, so these were not built.
        expected = np.sum(1 - (1 - scores**rows) ** by_rows[rows].tables) / 40
        assert by_rows[rows].candidates == pytest.approx(expected, rel=0.2)
    assert tuning.best.bytes <= 260_000
    assert tuning.changes()["threshold"] == 0.5


def test_fitted_costs_explain_the_timings_and_are_stored(db, path, index, monkeypatch):
    true_costs = Costs(query=30_000, buckets=200, reranked=400)

    def simulate_timing(runner, values, parameters):
        explained = (runner._index.explain(value, *parameters[:2]) for value in values)
        return sum(
            true_costs.estimate_nanoseconds(each.counts | {"query": 1}) for each in explained
        )

    monkeypatch.setattr(trials.TrialRunner, "_time_queries", simulate_timing)
    monkeypatch.setattr(trials, "_PASS_COUNT", 1)
    tuning = index.tune(apply=True)
    timed = [setting for setting in tuning.settings if setting.measured_seconds]
    assert len(timed) >= 4
    for setting in timed:
        assert setting.seconds == pytest.approx(setting.measured_seconds, rel=0.05)
    index.reindex(seed=1)
    db.close()
    with lshdb.open(path) as reopened:
        assert read_fitted_costs(reopened["sets"]) == tuning.costs["minhash"]
        assert reopened["sets"].tune(timed=False).costs == tuning.costs


def test_invalid_budget_family_and_queries_and_empty_index_are_rejected(db, index):
    with pytest.raises(lshdb.SpecError, match="smallest setting takes"):
        index.tune(timed=False, max_bytes=100)
    with pytest.raises(lshdb.SpecError, match="is for cosine"):
        index.tune(family="simhash")
    with pytest.raises(lshdb.InvalidValueError, match="queries is empty"):
        index.tune([])
    with pytest.raises(lshdb.InvalidValueError, match="empty"):
        db.create_index("empty", "text").tune()


def test_a_tuning_is_not_applied_to_an_index_that_has_changed(index):
    tuning = index.tune(timed=False)
    index.reindex(threshold=0.5)
    with pytest.raises(lshdb.TransactionError, match="while it was being tuned"):
        index._connection.apply_mutation(
            "sets", lambda *arguments: apply_tuning(tuning, *arguments)
        )


def test_the_commands_tune_and_reindex(index, path):
    assert "With --apply" in run_cli("tune", path, "--untimed").stdout
    [result] = run_cli_json("tune", path, "--apply")
    assert result["changes"].items() <= index.spec.options().items()
    assert read_fitted_costs(index) == result["costs"]["minhash"]
    [result] = run_cli_json("reindex", path, "--threshold", 0.5, "--seed", 3)
    assert (result["items"], result["after"]) == (2000, index.spec.options())
    assert (index.spec.threshold, index.spec.seed) == (0.5, 3)
    assert "0.5     0.8" in run_cli("reindex", path, "--reset", "threshold").stdout
    assert "no option 'shingle'" in run_cli("reindex", path, "--shingle", "char:3", code=2).stderr


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("by_threshold", [True, False])
def test_every_kind_is_tuned_and_then_keeps_its_recall(db, name, by_threshold):
    case, rng = CASES[name], np.random.default_rng(0)
    options = {"threshold": case.threshold} if by_threshold else {}
    index = db.create_index("any", **case.options, **options)
    index.insert_many(range(300), [case.draw_value(rng) for _ in range(300)])
    tuning = index.tune(timed=False, apply=True, sample=None if by_threshold else 120)
    assert tuning.chosen.options().items() <= vars(index.spec).items()
    assert tuning.best.seconds <= 1.1 * tuning.settings[0].seconds
    assert index.audit().passed
    assert db.check() == []


def test_ivf_is_recommended_but_applied_only_when_named(db, path):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((200, 32))[rng.integers(200, size=20_000)]
    points += 0.5 * rng.standard_normal(points.shape)
    index = db.create_index("points", "cosine", dim=32)
    index.insert_many(range(len(points)), points)
    [result] = run_cli_json("tune", path, "--untimed", "--apply")
    assert (result["best"]["family"], result["best"]["guaranteed"]) == ("learned", False)
    assert index.spec.family == result["chosen"]["family"] == "simhash"
    run_cli("tune", path, "--untimed", "--apply", "--family", "learned")
    assert index.spec.family == "learned"
