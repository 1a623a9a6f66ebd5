"""Seeded histories of commits, and a plain model of the database after each."""

import random
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

import lshdb
from tools.fault_injection.index_cases import INDEX_CASES

_ID_COUNT, _GROUP_COUNT = 400, 7
_START_TIME = datetime(2030, 1, 1, tzinfo=UTC)
_ACTION_WEIGHTS = {
    "insert": 7,
    "upsert": 3,
    "delete": 3,
    "delete_where": 1,
    "update_meta": 3,
    "update_meta_where": 1,
    "transaction": 2,
    "begin": 1,
    "reindex": 1,
    "compact": 1,
}
_TRANSACTION_ACTIONS = ("upsert", "update_meta", "delete", "insert")


class ItemModel(NamedTuple):
    """`seed` determines the value and the metadata, except for the key that updates change."""

    seed: int
    revision: int = 0

    def make_meta(self) -> dict[str, Any]:
        created = _START_TIME + timedelta(hours=self.seed % 1000)
        return {
            "seed": self.seed,
            "revision": self.revision,
            "group": UUID(int=self.seed % _GROUP_COUNT),
            "created": created,
            "day": created.date(),
            "price": Decimal(self.seed % 1000) / 100,
            "tags": [f"tag{self.seed % 3}", f"tag{self.seed % 5}"],
        }


class IndexModel(NamedTuple):
    """One index: its spec's seed, and its items by id, in insertion order."""

    seed: int
    items: dict[int, ItemModel]


type Model = dict[str, IndexModel]


class Edit(NamedTuple):
    """`seed` is a new spec's seed, or selects a filter and is the new revision."""

    action: str
    name: str
    items: dict[int, ItemModel]
    seed: int = 0


class Step(NamedTuple):
    """One commit, and the model after it."""

    action: str
    edits: list[Edit]
    model: Model


def make_filter(seed: int) -> tuple[dict[str, Any], Callable[[ItemModel], bool]]:
    """Return a `where` on typed metadata, and the equivalent test of an item's model."""
    group, hours = seed % _GROUP_COUNT, seed % 997
    where = {"group": UUID(int=group), "created": {"$gte": _START_TIME + timedelta(hours=hours)}}
    return where, lambda item: item.seed % _GROUP_COUNT == group and item.seed % 1000 >= hours


def _draw_edit(rng: random.Random, action: str, model: Model) -> tuple[Edit, Model]:
    name, edit_seed = rng.choice(list(model)), rng.getrandbits(30)
    index_seed, items = model[name]
    ids: Sequence[int] = range(_ID_COUNT)
    if action.endswith("_where"):
        is_selected = make_filter(edit_seed)[1]
        ids = [id for id, item in items.items() if is_selected(item)]
    else:
        if action != "upsert":
            ids = [id for id in ids if (id in items) != (action == "insert")]
        ids = rng.sample(ids, min(len(ids), rng.choice((1, 1, 1, 3, 10, 30, 90))))
    if action == "reindex":
        index_seed, edited_items = edit_seed, {}
    elif action.startswith("update_meta"):
        edited_items = {id: items[id]._replace(revision=edit_seed) for id in ids}
    else:
        edited_items = {id: ItemModel(rng.getrandbits(30)) for id in ids}
        items = {id: item for id, item in items.items() if id not in edited_items}
    if not action.startswith("delete"):
        items = items | edited_items
    return Edit(action, name, edited_items, edit_seed), model | {
        name: IndexModel(index_seed, items)
    }


def draw_history(rng: random.Random, model: Model, length: int) -> list[Step]:
    edit_actions = {
        "compact": (),
        "transaction": _TRANSACTION_ACTIONS,
        "begin": _TRANSACTION_ACTIONS,
    }
    steps = []
    for action in rng.choices(list(_ACTION_WEIGHTS), list(_ACTION_WEIGHTS.values()), k=length):
        edits = []
        for edit_action in edit_actions.get(action, (action,)):
            edit, model = _draw_edit(rng, edit_action, model)
            edits.append(edit)
        steps.append(Step(action, edits, model))
    return steps


def make_empty_model(names: Sequence[str]) -> Model:
    return {name: IndexModel(0, {}) for name in names}


def create_database(path: Path, names: Sequence[str]) -> Model:
    with lshdb.open(path, create=True) as db, db.transaction():
        for name in names:
            db.create_index(name, **INDEX_CASES[name].options)
    return make_empty_model(names)


def _apply_edit(index: lshdb.Index, edit: Edit) -> None:
    ids, changes = list(edit.items), {"revision": edit.seed}
    match edit.action:
        case "reindex":
            index.reindex(seed=edit.seed)
        case "delete":
            index.delete_many(ids)
        case "delete_where":
            index.delete_where(make_filter(edit.seed)[0])
        case "update_meta":
            index.update_meta_many(ids, [changes] * len(ids))
        case "update_meta_where":
            index.update_meta_where(make_filter(edit.seed)[0], changes)
        case _:
            write_many = index.insert_many if edit.action == "insert" else index.upsert_many
            values = [INDEX_CASES[edit.name].make_value(item.seed) for item in edit.items.values()]
            write_many(ids, values, [item.make_meta() for item in edit.items.values()])


def apply_step(db: lshdb.Database, step: Step) -> None:
    if step.action == "compact":
        db.compact()
    elif step.action == "transaction":
        with db.transaction():
            for edit in step.edits:
                _apply_edit(db[edit.name], edit)
    elif step.action == "begin":
        with db.begin() as transaction:
            for edit in step.edits:
                _apply_edit(transaction[edit.name], edit)
    else:
        [edit] = step.edits
        _apply_edit(db[edit.name], edit)


def select_cases(names: Sequence[str], round_index: int) -> list[str]:
    """Return the index cases of a round: two, so that transactions span indexes."""
    return list(dict.fromkeys(names[(2 * round_index + offset) % len(names)] for offset in (0, 1)))
