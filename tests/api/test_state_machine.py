"""Random histories of writes, rollbacks and reopenings, compared with a dict and brute force."""

import random
import tempfile
from contextlib import ExitStack
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import lshdb
from tests.support.filter_oracle import evaluate_filter
from tests.support.kinds import CASES

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
# Each field has few values, so that a filter on it passes some items and rejects others.
FIELD_VALUES = {
    "group": [1, 2, 2.5, Decimal("2.50"), "2"],
    "when": [NOON, NOON.astimezone(timezone(timedelta(hours=2))), NOON + timedelta(1), date.min],
    "owner": [UUID(int=1), UUID(int=2)],
    "text": ["short", "a chunk of text that is long enough to be compressed " * 3],
    "tags": [[], ["a"], ["a", "b"]],
    "src": [{"page": 1}, {"page": 2}, None],
}

IDS = st.integers(0, 150) | st.integers(0, 20).map(str) | st.builds(UUID, int=st.integers(0, 9))
SEEDS = st.integers(0, 2**32)
# Runs of consecutive ids are long enough to make segments that merge over several commits.
ID_LISTS = st.lists(IDS, max_size=8) | st.builds(
    lambda start, count: list(range(start, start + count)), st.integers(0, 150), st.integers(0, 120)
)


def draw_meta(rng):
    fields = rng.sample(list(FIELD_VALUES), rng.randrange(5))
    return {field: rng.choice(FIELD_VALUES[field]) for field in fields}


def draw_filter(rng, depth=0):
    if depth < 2 and rng.random() < 0.3:
        children = [draw_filter(rng, depth + 1) for _ in range(2)]
        return rng.choice([{"$and": children}, {"$or": children}, {"$not": children[0]}])
    field = rng.choice(["group", "when", "owner", "text"])
    return rng.choice(
        [
            {field: {rng.choice(["$eq", "$ne", "$gt", "$lte"]): rng.choice(FIELD_VALUES[field])}},
            {field: {rng.choice(["$in", "$nin"]): rng.sample(FIELD_VALUES[field], 2)}},
            {field: {"$exists": rng.random() < 0.5}},
            {"tags": {"$contains": rng.choice("ab")}},
            {"src.page": rng.choice([1, 2])},
            {"$id": [*rng.sample(range(150), 30), "3", UUID(int=3)]},
        ]
    )


FILTERS = SEEDS.map(lambda seed: draw_filter(random.Random(seed)))


class RollbackError(Exception):
    pass


class IndexMachine(RuleBasedStateMachine):
    """`model` maps each id to its value and metadata, in insertion order."""

    def __init__(self, case):
        super().__init__()
        self.case = case
        self.directory = tempfile.TemporaryDirectory()
        self.db = lshdb.open(Path(self.directory.name, "db"), create=True)
        self.index = self.db.create_index("items", threshold=case.threshold, **case.options)
        self.model = {}
        self.transactions = []  # Each open transaction, with the model at its start.

    def teardown(self):
        try:
            while self.transactions:
                self.commit()
            assert self.db.check() == []
        finally:
            self.db.close()
            self.directory.cleanup()

    def draw_items(self, seed, count):
        value_rng, meta_rng = np.random.default_rng(seed), random.Random(seed)
        values = [self.case.draw_value(value_rng) for _ in range(count)]
        return values, [draw_meta(meta_rng) or None for _ in range(count)]

    def upsert_in_model(self, ids, values, metas):
        for id, value, meta in zip(ids, values, metas, strict=True):
            self.model.pop(id, None)
            self.model[id] = value, meta

    def update_in_model(self, id, changes):
        value, meta = self.model[id]
        self.model[id] = value, (meta or {}) | changes or meta

    def select_ids(self, where):
        return [
            id for id, (_, meta) in self.model.items() if evaluate_filter(where or {}, id, meta)
        ]

    @rule(id=IDS, seed=SEEDS)
    def upsert(self, id, seed):
        values, metas = self.draw_items(seed, 1)
        self.index.upsert(id, *values, *metas)
        self.upsert_in_model([id], values, metas)

    @rule(ids=ID_LISTS, seed=SEEDS)
    def upsert_many(self, ids, seed):
        values, metas = self.draw_items(seed, len(ids))
        self.index.upsert_many(ids, iter(values), metas)
        self.upsert_in_model(ids, values, metas)

    @rule(ids=ID_LISTS, seed=SEEDS, only_new=st.booleans())
    def insert_many(self, ids, seed, only_new):
        ids = [id for id in ids if not (only_new and id in self.model)]
        values, metas = self.draw_items(seed, len(ids))
        if len({*ids, *self.model}) < len(ids) + len(self.model):
            with pytest.raises(lshdb.ExistsError):
                self.index.insert_many(ids, values, metas)
        else:
            self.index.insert_many(ids, values, metas)
            self.upsert_in_model(ids, values, metas)

    @rule(id=IDS)
    def delete(self, id):
        assert self.index.delete(id) == (self.model.pop(id, None) is not None)

    @rule(ids=ID_LISTS, stride=st.integers(1, 9))
    def delete_many(self, ids, stride):
        stored_ids = self.model.keys() & ids[::stride]
        assert self.index.delete_many(ids[::stride]) == len(stored_ids)
        for id in stored_ids:
            del self.model[id]

    @rule(filters=st.tuples(FILTERS, FILTERS))
    def delete_where(self, filters):
        where = {"$and": list(filters)}
        ids = self.select_ids(where)
        assert self.index.delete_where(where) == len(ids)
        for id in ids:
            del self.model[id]

    @rule(ids=ID_LISTS, seed=SEEDS, only_stored=st.booleans())
    def update_meta_many(self, ids, seed, only_stored):
        rng = random.Random(seed)
        ids = [id for id in ids if id in self.model or not only_stored]
        changes = [draw_meta(rng) for _ in ids]
        if self.model.keys() >= set(ids):
            self.index.update_meta_many(ids, changes)
            for id, each in zip(ids, changes, strict=True):
                self.update_in_model(id, each)
        else:
            with pytest.raises(lshdb.NotFoundError):
                self.index.update_meta_many(ids, changes)

    @rule(where=FILTERS, seed=SEEDS)
    def update_meta_where(self, where, seed):
        ids, changes = self.select_ids(where), draw_meta(random.Random(seed))
        assert self.index.update_meta_where(where, changes) == len(ids)
        for id in ids:
            self.update_in_model(id, changes)

    @rule(seed=SEEDS)
    def reindex(self, seed):
        self.index.reindex(seed=seed)

    @precondition(lambda self: len(self.transactions) < 2)
    @rule()
    def begin(self):
        stack = ExitStack()
        stack.enter_context(self.db.transaction())
        self.transactions.append((stack, dict(self.model)))

    @precondition(lambda self: self.transactions)
    @rule()
    def commit(self):
        self.transactions.pop()[0].close()

    @precondition(lambda self: self.transactions)
    @rule()
    def roll_back(self):
        stack, self.model = self.transactions.pop()
        with pytest.raises(RollbackError), stack:
            raise RollbackError

    @precondition(lambda self: not self.transactions)
    @rule(action=st.sampled_from([None, "compact", "backup"]))
    def reopen(self, action):
        path = self.db.path
        if action == "compact":
            self.db.compact()
        elif action == "backup":
            self.db.backup(path := path.with_name(f"{path.name}+"))
        self.db.close()
        self.db = lshdb.open(path)
        self.index = self.db["items"]

    @rule(seed=SEEDS, k=st.none() | st.integers(1, 20), where=st.none() | FILTERS)
    def query(self, seed, k, where):
        [query], _ = self.draw_items(seed, 1)
        sign = self.case.sign
        scores = {id: self.case.score(query, self.model[id][0]) for id in self.select_ids(where)}
        matching_ids = [id for id in scores if sign * scores[id] >= sign * self.case.threshold]
        expected = sorted(matching_ids, key=lambda id: -sign * scores[id])[:k]
        assert [hit.id for hit in self.index.query(query, k, recall=1, where=where)] == expected
        for hit in self.index.query(query, k, where=where):
            assert hit.id in matching_ids
            assert (hit.score, hit.meta) == (pytest.approx(scores[hit.id]), self.model[hit.id][1])

    # The inner product of a vector with itself may be below the threshold.
    @precondition(lambda self: self.case.options["kind"] != "dot")
    @rule()
    def query_stored_values(self):
        results = self.index.query_many([value for value, _ in self.model.values()])
        # Equal values share every bucket, whatever the hash functions are.
        for id, hits in zip(self.model, results, strict=True):
            assert id in [hit.id for hit in hits]

    @invariant()
    def compare_with_model(self):
        items = list(self.index.items())
        assert len(self.index) == len(items)
        assert [(id, meta) for id, _, meta in items] == [(i, m) for i, (_, m) in self.model.items()]
        assert all(np.all(value == self.model[id][0]) for id, value, _ in items)
        where = draw_filter(random.Random(len(items)))
        expected_ids = self.select_ids(where)
        assert [item.id for item in self.index.items(where)] == expected_ids
        assert self.index.count(where) == len(expected_ids)


@pytest.mark.parametrize("name", CASES)
def test_any_history_matches_the_model(small, name):
    budget = settings(max_examples=25 if name == "set" else 8, stateful_step_count=40)
    run_state_machine_as_test(lambda: IndexMachine(CASES[name]), settings=budget)
