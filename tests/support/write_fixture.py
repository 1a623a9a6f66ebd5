"""Write the fixture of a new format version into the directory given on the command line.

Size thresholds are reduced, so that a small file has every structure of a large one: segments with
auxiliary columns, compressed headers, deleted rows, patches, a write buffer and an unfinished
merge. The expected hits come from brute force.
"""

import json
import shutil
import sys
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np

import lshdb
from lshdb.maintenance.rewrite import rewrite_database
from lshdb.storage.directory import DatabaseDirectory
from tests.support.kinds import CASES
from tests.support.storage import find_data_file
from tools.small_segments import small_segments

INDEXES = {
    **CASES,
    "contained": CASES["set"]._replace(options={"kind": "set", "containment": True}),
}
PROPERTIES = {"fields": ["title", "body"]}
_BULK_COUNT, _SINGLE_COUNT, _QUERY_COUNT = 100, 3, 6


def to_json(value):
    """Return a value, or its stored form, in JSON types."""
    if isinstance(value, set):
        return sorted(value, key=str)
    if isinstance(value, dict):
        return [[token, value[token]] for token in sorted(value, key=str)]
    return value if isinstance(value, str) else np.asarray(memoryview(value)).tolist()


def tag_types(value):
    """Return an id or metadata in JSON types, with other scalars as "type:value"."""
    return json.loads(json.dumps(value, default=lambda each: f"{type(each).__name__}:{each}"))


def _make_id(row):
    return UUID(int=row) if row % 10 == 4 else row if row % 2 else f"ид{row}"


def _make_meta(row):
    if row % 3 == 0:
        return None
    if row % 3 == 1:
        return {"n": row, "text": f"the text of chunk {row}, which is long enough to compress"}
    naive = datetime(2024, 2, 29, 23, 59, 59, row)
    aware = naive.replace(tzinfo=timezone(timedelta(minutes=30 * (row % 5) - 60)))
    typed_values = [naive, aware, naive.date(), UUID(int=row << 64), Decimal(row - 50) / 8]
    return {"n": row, "src": {"value": typed_values[row % 5]}}


def _fill_index(db, index, case):
    """Insert, update and delete items, and return those that remain."""
    rng = np.random.default_rng(1)
    rows = range(_BULK_COUNT + _SINGLE_COUNT)
    items = {_make_id(row): (case.draw_value(rng), _make_meta(row)) for row in rows}
    ids = list(items)
    index.set_properties(PROPERTIES)
    for batch_ids in ids[:80], ids[80:_BULK_COUNT]:
        index.insert_many(batch_ids, *zip(*map(items.get, batch_ids), strict=True))
    with db.transaction():  # Further commits would finish the merge that the deletions begin.
        for id in ids[_BULK_COUNT:]:
            index.insert(id, *items[id])
        for updated_ids in ids[1:80:4], ids[2:3], ids[-1:]:
            changes = {"n": 1000 + len(updated_ids)}
            index.update_meta_many(updated_ids, [changes] * len(updated_ids))
            items |= {id: (items[id][0], (items[id][1] or {}) | changes) for id in updated_ids}
        index.delete_many(ids[3:80:5])
    return {id: item for id, item in items.items() if id not in ids[3:80:5]}


def _search_brute_force(case, items, query_id):
    scores = [(id, case.score(items[query_id][0], value)) for id, (value, _) in items.items()]
    return [(id, score) for id, score in scores if case.sign * (score - case.threshold) >= 0]


def write_fixture(directory):
    directory.mkdir()
    expected = {}
    with small_segments(), lshdb.open(directory / "scratch", create=True) as db:
        for name, case in INDEXES.items():
            index = db.create_index(name, threshold=case.threshold, **case.options)
            items = _fill_index(db, index, case)
            query_ids = list(items)[:: len(items) // _QUERY_COUNT]
            expected[name] = {
                "items": [[id, to_json(value), meta] for id, (value, meta) in items.items()],
                "hits": [[id, _search_brute_force(case, items, id)] for id in query_ids],
            }
        # Unlike `backup`, a copy with no rebuilders retains deleted rows, patches and merges.
        target = DatabaseDirectory(directory / "database", 0)
        status = find_data_file(db.path).stat()
        target.create_lock_files(status)
        with target.hold_writer_lock():
            db._connection.read_committed(
                lambda snapshot: rewrite_database(target, status, snapshot.store, snapshot.head, {})
            )
    shutil.rmtree(directory / "scratch")
    for lock in (directory / "database").glob("*lock"):
        lock.unlink()
    text = json.dumps(tag_types(expected), separators=(",", ":"))
    (directory / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
