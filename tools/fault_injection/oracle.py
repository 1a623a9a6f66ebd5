"""Comparing a database with a model."""

import math
from collections.abc import Sequence

import numpy as np

import lshdb
from tools.fault_injection.index_cases import INDEX_CASES
from tools.fault_injection.workload import IndexModel, ItemModel, Model, make_filter

_QUERY_COUNT, _K = 3, 5


class MismatchError(Exception):
    """The database returned a wrong result."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise MismatchError(message)


def read_model(db: lshdb.Database) -> Model:
    """Return the contents. Raises MismatchError if an item differs from what its seed gives."""
    model = {}
    for name in db:
        index, items = db[name], {}
        for id, value, meta in index.items():
            require(meta, f"{name}: item {id} has no metadata")
            item = ItemModel((meta or {})["seed"], (meta or {})["revision"])
            expected = INDEX_CASES[name].make_value(item.seed)
            is_array = isinstance(expected, np.ndarray)
            is_equal = np.array_equal(value, expected) if is_array else value == expected
            require(is_equal, f"{name}: item {id} has a wrong value")
            require(meta == item.make_meta(), f"{name}: item {id} has wrong metadata")
            items[int(id)] = item
        require(len(index) == len(items), f"{name}: len disagrees with the items")
        model[name] = IndexModel(index.spec.seed, items)
    return model


def are_models_equal(a: Model, b: Model) -> bool:
    return a == b and all(list(a[name].items) == list(b[name].items) for name in a)


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, abs_tol=1e-6)


def _verify_query(index: lshdb.Index, items: dict[int, ItemModel], query_id: int) -> None:
    """An exact search must equal brute force; a default one must score exactly and find a copy."""
    name, case = index.name, INDEX_CASES[index.name]
    require(query_id in index, f"{name}: item {query_id} is not found by its id")
    query = case.make_value(items[query_id].seed)
    scores = {
        id: case.compute_score(query, case.make_value(item.seed)) for id, item in items.items()
    }
    best_scores = sorted(scores.values(), reverse=not case.is_distance)[:_K]
    threshold = None if index.spec.threshold is None else 0
    exact_hits, default_hits = index.query(query, _K, threshold, recall=1), index.query(query)
    require(len(exact_hits) == len(best_scores), f"{name}: an exact query has too few hits")
    for hit, score in zip(exact_hits, best_scores, strict=True):
        require(_is_close(hit.score, score), f"{name}: an exact query misses a better item")
    for hit in (*exact_hits, *default_hits):
        require(_is_close(hit.score, scores.get(int(hit.id), math.nan)), f"{name}: a wrong score")
    is_copy_found = default_hits and _is_close(default_hits[0].score, best_scores[0])
    require(is_copy_found, f"{name}: a copy was not found")


def _verify_filters(index: lshdb.Index, items: dict[int, ItemModel], item: ItemModel) -> None:
    """Filters on stored and on updated metadata must select what the model does."""
    for where, is_selected in (
        make_filter(item.seed),
        ({"revision": item.revision}, lambda other: other.revision == item.revision),
    ):
        expected_ids = [id for id, other in items.items() if is_selected(other)]
        actual_ids = [stored.id for stored in index.items(where)]
        require(actual_ids == expected_ids, f"{index.name}: the filter {where} is wrong")


def verify_queries(db: lshdb.Database, model: Model) -> None:
    for name, (_, items) in model.items():
        for id in list(items)[:: 1 + len(items) // _QUERY_COUNT]:
            _verify_query(db[name], items, id)
            _verify_filters(db[name], items, items[id])


def verify_database(db: lshdb.Database, allowed: Sequence[Model]) -> Model:
    """Require a valid database that equals one of the `allowed` models, and return that model."""
    model = read_model(db)
    is_allowed = any(are_models_equal(model, other) for other in allowed)
    require(is_allowed, "a commit is lost, or is partial")
    require(not (faults := db.check()), f"check found {faults[:3]}")
    verify_queries(db, model)
    return model
