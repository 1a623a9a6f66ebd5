"""Every public call of the library, as a function that times it once on a loaded index."""

import collections
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lshdb
from tools.benchmarks.harness import reset_path, time_best_of, time_call, time_per_call
from tools.benchmarks.matrix.scenarios import QUERY_COUNT, Data, Scenario

# A quick call is repeated for about this many seconds.
SAMPLING_SECONDS = 0.05
# A series of writes or a batch has at most this many items, so that a small index stays small.
BATCH_SIZE = 100


class IndexFixture:
    """An open index of a scenario's data."""

    def __init__(self, scenario: Scenario, data: Data, directory: Path) -> None:
        self.scenario, self.data, self.directory = scenario, data, directory
        self.path = directory / "database"
        directory.mkdir(parents=True, exist_ok=True)
        self.threshold_options: dict[str, Any] = (
            {}
            if scenario.duplicate_threshold is None
            else {"threshold": scenario.duplicate_threshold}
        )
        self.open_database()

    def open_database(self) -> None:
        self.database: Any = lshdb.open(self.path, create=True)
        self.index = self.create_index("items")

    def create_index(self, name: str) -> Any:
        kind, options = self.scenario.kind, self.scenario.options
        return self.database.create_index(name, kind, exist_ok=True, **options)

    def prepare_new_items(self, count: int = BATCH_SIZE) -> tuple[Any, Any, Any]:
        """Return the ids, values and metadata of items that are not in the index."""
        data = self.data
        self.index.delete_many(data.new_ids)
        return (
            data.new_ids[:count],
            data.new_values[:count],
            data.new_metas and data.new_metas[:count],
        )


@dataclass(frozen=True)
class Call:
    """A timed call, whose expected work is the item count to the power `growth_exponent`."""

    measure_seconds: Callable[[IndexFixture], float]
    growth_exponent: float = 0
    # A search for the nearest has no threshold to keep it local, and is allowed a square root.
    is_search: bool = False
    applies_to: Callable[[Scenario], bool] = lambda scenario: True
    # Multiplies --timeout.
    timeout_factor: float = 1
    # Creates the call's input, outside its timeout.
    prepare: Callable[[IndexFixture], object] = lambda fixture: None

    def get_growth_exponent(self, scenario: Scenario) -> float:
        return (
            0.5
            if self.is_search and scenario.duplicate_threshold is not None
            else self.growth_exponent
        )


def has_metadata(scenario: Scenario) -> bool:
    return scenario.metadata


def has_texts(scenario: Scenario) -> bool:
    return scenario.kind == "text"


def time_sample(call: Callable[[Any], object], inputs: Iterable[Any]) -> tuple[float, list[Any]]:
    """Call with one input after another for SAMPLING_SECONDS; return the mean and those used."""
    used_inputs = []
    start = time.perf_counter()
    for value in inputs:
        call(value)
        used_inputs.append(value)
        if time.perf_counter() - start > SAMPLING_SECONDS:
            break
    return (time.perf_counter() - start) / len(used_inputs), used_inputs


def time_warm_reads(
    call: Callable[[Any], object], inputs: Iterable[Any] = range(QUERY_COUNT)
) -> float:
    """Return the mean time in a second pass, when the blocks have been mapped and checked."""
    first_seconds, used_inputs = time_sample(call, inputs)
    return first_seconds if first_seconds > 1 else time_per_call(1, call, used_inputs)[0]


def time_action(
    action: Callable[[], object], prepare: Callable[[], object] = lambda: None
) -> float:
    return time_best_of(3, action, SAMPLING_SECONDS, prepare)[0]


def exhaust_iterator(results: Iterable[Any]) -> None:
    collections.deque(results, maxlen=0)


def time_load(fixture: IndexFixture) -> float:
    def empty_index() -> None:
        fixture.database.drop_index("items")
        fixture.index = fixture.create_index("items")

    data = fixture.data
    return time_action(
        lambda: fixture.index.insert_many(data.ids, data.values, data.metas), empty_index
    )


def make_reopen_call(query: bool) -> Call:
    def measure_seconds(fixture: IndexFixture) -> float:
        def open_database() -> None:
            fixture.database = lshdb.open(fixture.path)
            fixture.index = fixture.database["items"]
            if query:
                fixture.index.query(fixture.data.queries[0])

        return time_action(open_database, lambda: fixture.database.close())

    return Call(measure_seconds, is_search=query)


def make_id_call(call: Callable[[Any, Any], object]) -> Call:
    return Call(
        lambda fixture: time_warm_reads(
            lambda id_: call(fixture.index, id_), fixture.data.stored_ids
        )
    )


def make_query_call(growth_exponent: float = 0, **options: Any) -> Call:
    return Call(
        lambda fixture: time_warm_reads(
            lambda value: fixture.index.query(value, **options), fixture.data.queries
        ),
        growth_exponent,
        is_search=not growth_exponent,
        applies_to=lambda scenario: scenario.metadata or "where" not in options,
    )


def make_filter_call(call: Callable[[Any, dict[str, Any]], object]) -> Call:
    """Time `call` with filters that each select a thousandth of the items."""
    filters = [{"user": user} for user in range(BATCH_SIZE)]
    return Call(
        lambda fixture: time_sample(lambda where: call(fixture.index, where), filters)[0],
        growth_exponent=1,
        applies_to=has_metadata,
    )


def time_query_many(fixture: IndexFixture) -> float:
    return time_action(lambda: fixture.index.query_many(fixture.data.queries)) / QUERY_COUNT


def time_match_many(fixture: IndexFixture) -> float:
    queries, options = fixture.data.queries, fixture.threshold_options
    return time_action(lambda: fixture.index.match_many(queries, **options)) / QUERY_COUNT


def time_begin_and_commit(fixture: IndexFixture) -> float:
    def insert_item(item: tuple[Any, Any, Any]) -> None:
        with fixture.database.begin() as transaction:
            transaction["items"].insert(*item)

    return time_sample(insert_item, iterate_new_items(fixture))[0]


def time_update_meta(fixture: IndexFixture) -> float:
    ids = dict.fromkeys(fixture.data.stored_ids)
    return time_sample(lambda id_: fixture.index.update_meta(id_, {"seen": 1}), ids)[0]


def time_update_meta_batch(fixture: IndexFixture) -> float:
    ids = select_stored_items(fixture)[0]
    return time_call(lambda: fixture.index.update_meta_many(ids, [{"seen": 3}] * len(ids)))[0]


def time_snapshot(fixture: IndexFixture) -> float:
    def open_snapshot(_: int) -> None:
        with fixture.database.snapshot():
            pass

    return time_warm_reads(open_snapshot)


def make_join_call(method: str) -> Call:
    return Call(
        lambda fixture: time_action(
            lambda: exhaust_iterator(getattr(fixture.index, method)(**fixture.threshold_options))
        ),
        growth_exponent=1,
    )


def iterate_new_items(
    fixture: IndexFixture, count: int = BATCH_SIZE
) -> Iterable[tuple[Any, Any, Any]]:
    ids, values, metas = fixture.prepare_new_items(count)
    return zip(ids, values, metas or [None] * count, strict=True)


def time_insert(fixture: IndexFixture) -> float:
    return time_sample(lambda item: fixture.index.insert(*item), iterate_new_items(fixture))[0]


def time_insert_in_transaction(fixture: IndexFixture) -> float:
    items = list(iterate_new_items(fixture, QUERY_COUNT))

    def insert_all() -> None:
        with fixture.database.transaction():
            for item in items:
                fixture.index.insert(*item)

    return time_call(insert_all)[0] / len(items)


def time_insert_if_new(fixture: IndexFixture) -> float:
    items = iterate_new_items(fixture)
    return time_sample(
        lambda item: fixture.index.insert_if_new(*item, **fixture.threshold_options), items
    )[0]


def time_insert_batch(fixture: IndexFixture) -> float:
    items = fixture.prepare_new_items()
    return time_call(lambda: fixture.index.insert_many(*items))[0]


def time_insert_batch_if_new(fixture: IndexFixture) -> float:
    items, options = fixture.prepare_new_items(), fixture.threshold_options
    return time_call(lambda: fixture.index.insert_many_if_new(*items, **options))[0]


def time_upsert(fixture: IndexFixture) -> float:
    items = zip(fixture.data.stored_ids[:BATCH_SIZE], fixture.data.queries, strict=False)
    return time_sample(lambda item: fixture.index.upsert(*item), items)[0]


def select_stored_items(fixture: IndexFixture) -> tuple[Any, Any, Any]:
    """Return the ids, values and metadata of BATCH_SIZE items spread through the index."""
    data = fixture.data
    spread = slice(None, None, max(1, len(data.ids) // BATCH_SIZE))
    return data.ids[spread], data.values[spread], data.metas and data.metas[spread]


def time_upsert_batch(fixture: IndexFixture) -> float:
    items = select_stored_items(fixture)
    return time_call(lambda: fixture.index.upsert_many(*items))[0]


def make_delete_call(time_delete: Callable[[Any, list[Any]], float]) -> Call:
    def measure_seconds(fixture: IndexFixture) -> float:
        items = select_stored_items(fixture)
        elapsed = time_delete(fixture.index, items[0])
        fixture.index.upsert_many(*items)
        return elapsed

    return Call(measure_seconds)


def time_insert_then_query(fixture: IndexFixture) -> float:
    def run_step(item: tuple[Any, Any, Any]) -> None:
        fixture.index.insert(*item)
        fixture.index.query(item[1])

    return time_sample(run_step, iterate_new_items(fixture))[0]


def time_create_and_drop(fixture: IndexFixture) -> float:
    def run_step(_: int) -> None:
        fixture.create_index("other")
        fixture.database.drop_index("other")

    return time_sample(run_step, range(BATCH_SIZE))[0]


def time_churn(fixture: IndexFixture) -> float:
    """In each of five rounds, delete a tenth of the items from all over, and put a third back."""
    data = fixture.data

    def run_rounds() -> None:
        for tenth in range(5):
            fixture.index.delete_many(data.ids[tenth::10])
            reinserted = slice(tenth, None, 30)
            metas = data.metas and data.metas[reinserted]
            fixture.index.insert_many(data.ids[reinserted], data.values[reinserted], metas)

    return time_call(run_rounds)[0]


def time_backup(fixture: IndexFixture) -> float:
    target = reset_path(fixture.directory, "backup")
    return time_call(lambda: fixture.database.backup(target))[0]


def time_merge(fixture: IndexFixture) -> float:
    with lshdb.open(reset_path(fixture.directory, "merged"), create=True) as target:
        return time_call(lambda: target.merge(fixture.database))[0]


def make_maintenance_call(
    action: Callable[[IndexFixture], object], growth_exponent: float = 1
) -> Call:
    return Call(lambda fixture: time_call(lambda: action(fixture))[0], growth_exponent)


# The first call loads the index for all the others.
LOAD = "insert_many-all"
READS: Mapping[str, Call] = {
    LOAD: Call(time_load, growth_exponent=1, timeout_factor=30),
    "open": make_reopen_call(query=False),
    "open-and-query": make_reopen_call(query=True),
    "len": make_id_call(lambda index, _: len(index)),
    "in": make_id_call(lambda index, id_: id_ in index),
    "get": make_id_call(lambda index, id_: index.get(id_)),
    f"get_many-{BATCH_SIZE}": Call(
        lambda fixture: time_action(
            lambda: fixture.index.get_many(fixture.data.stored_ids[:BATCH_SIZE])
        )
    ),
    "count-where": make_filter_call(lambda index, where: index.count(where)),
    "items-where": make_filter_call(lambda index, where: exhaust_iterator(index.items(where))),
    f"items-page-{BATCH_SIZE}": make_id_call(
        lambda index, id_: exhaust_iterator(index.items(limit=BATCH_SIZE, after=id_))
    ),
    "query_by_id": Call(
        lambda fixture: time_warm_reads(fixture.index.query_by_id, fixture.data.stored_ids),
        is_search=True,
    ),
    "snapshot": Call(time_snapshot),
    "stats": Call(lambda fixture: time_warm_reads(lambda _: fixture.index.stats())),
    "query": make_query_call(),
    "query-exact": make_query_call(growth_exponent=1, recall=1),
    "query-where-half": make_query_call(where={"language": "en"}),
    "query-where-thousandth": make_query_call(where={"user": 7}),
    "query-where-range": make_query_call(where={"length": {"$gte": 500, "$lt": 700}}),
    "query-where-or": make_query_call(
        where={"$or": [{"user": {"$in": [7, 8]}}, {"length": {"$lt": 110}}], "language": "en"}
    ),
    "query-with_values": make_query_call(with_values=True),
    "query_many-each": Call(time_query_many, is_search=True),
    "match_many-each": Call(time_match_many, is_search=True),
    "explain": Call(
        lambda fixture: time_warm_reads(fixture.index.explain, fixture.data.queries), is_search=True
    ),
    "items": Call(
        lambda fixture: time_action(lambda: exhaust_iterator(fixture.index.items())),
        growth_exponent=1,
    ),
    "pairs": make_join_call("pairs"),
    "duplicates": make_join_call("duplicates"),
    "clusters": make_join_call("clusters"),
    "buckets": make_maintenance_call(lambda fixture: fixture.index.buckets()),
    # It builds on a sample, so a straight line would overestimate it.
    "tune": make_maintenance_call(lambda fixture: fixture.index.tune(), growth_exponent=0.9),
    "merge": Call(time_merge, growth_exponent=1),
    "load-again": make_maintenance_call(
        lambda fixture: fixture.index.load(
            fixture.data.ids, fixture.data.values, fixture.data.metas
        )
    ),
    "audit": make_maintenance_call(lambda fixture: fixture.index.audit()),
    "check": make_maintenance_call(lambda fixture: fixture.database.check()),
    "backup": Call(time_backup, growth_exponent=1),
}
WRITES: Mapping[str, Call] = {
    "insert": Call(time_insert),
    "insert-in-transaction": Call(time_insert_in_transaction),
    "begin-and-insert": Call(time_begin_and_commit),
    "insert_if_new": Call(time_insert_if_new, is_search=True),
    "upsert": Call(time_upsert),
    "delete": make_delete_call(lambda index, ids: time_sample(index.delete, ids)[0]),
    "insert-then-query": Call(time_insert_then_query, is_search=True),
    f"insert_many-{BATCH_SIZE}": Call(time_insert_batch),
    f"insert_many_if_new-{BATCH_SIZE}": Call(time_insert_batch_if_new, is_search=True),
    f"upsert_many-{BATCH_SIZE}": Call(time_upsert_batch),
    f"delete_many-{BATCH_SIZE}": make_delete_call(
        lambda index, ids: time_call(lambda: index.delete_many(ids))[0]
    ),
    "update_meta": Call(time_update_meta),
    f"update_meta_many-{BATCH_SIZE}": Call(time_update_meta_batch),
    "update_meta_where": make_filter_call(
        lambda index, where: index.update_meta_where(where, {"seen": 2})
    ),
    "create_index-and-drop": Call(time_create_and_drop),
    "churn": Call(time_churn, growth_exponent=1),
    "query-after-churn": make_query_call(),
    "delete_where": make_filter_call(lambda index, where: index.delete_where(where)),
    "compact": make_maintenance_call(lambda fixture: fixture.database.compact()),
    "repair": make_maintenance_call(lambda fixture: fixture.database.repair()),
    "reindex": make_maintenance_call(lambda fixture: fixture.index.reindex(seed=2)),
}
