"""datetime, date, UUID and Decimal values in metadata, and UUID ids."""

import itertools
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lshdb
from lshdb.storage.item_headers import decode_msgpack, encode_meta_value
from lshdb.storage.typed_values import encode_sort_key

MAX_OFFSET = timedelta(hours=24, microseconds=-1)
TIME_ZONES = st.timedeltas(-MAX_OFFSET, MAX_OFFSET).map(timezone) | st.just(UTC)
STRATEGIES = {
    "aware": st.datetimes(timezones=TIME_ZONES).map(lambda value: value.replace(fold=0)),
    "naive": st.datetimes().map(lambda value: value.replace(fold=0)),
    "date": st.dates(),
    "uuid": st.uuids(),
    "decimal": st.decimals(allow_nan=False).filter(lambda value: len(str(value)) < 100)
    | st.decimals(-2, 2, places=2).map(Decimal.normalize)
    | st.sampled_from(["0", "-0.00", "1", "1.00", "-1", "-1.01", "1e-999", "-1e999"]).map(Decimal),
}


@pytest.mark.parametrize("name", STRATEGIES)
@settings(max_examples=40)
@given(data=st.data())
def test_values_round_trip_and_sort_keys_preserve_order(name, data):
    values = data.draw(st.lists(STRATEGIES[name], min_size=4, max_size=8))
    decoded = decode_msgpack(encode_meta_value(values))
    assert [(type(value), str(value)) for value in decoded] == [(type(v), str(v)) for v in values]
    for left, right in itertools.product(values, repeat=2):
        left_key, right_key = encode_sort_key(left), encode_sort_key(right)
        assert (left_key < right_key, left_key == right_key) == (left < right, left == right)


def test_aware_datetimes_round_trip_at_both_ends_of_the_range():
    values = [
        limit.replace(tzinfo=timezone(offset))
        for limit in (datetime.min, datetime.max)
        for offset in (-MAX_OFFSET, timedelta(), MAX_OFFSET)
    ]
    assert list(map(str, decode_msgpack(encode_meta_value(values)))) == list(map(str, values))


@pytest.mark.parametrize("item_count", [3, 300])
def test_uuid_ids_and_typed_metadata_survive_every_read_path(item_count, path):
    ids = [UUID(int=row) for row in range(item_count)]
    metas = [
        {"day": date(2024, 1, 1) + timedelta(row), "lines": [{"price": Decimal(row) / 4, "by": id}]}
        for row, id in enumerate(ids)
    ]
    with lshdb.open(path, create=True) as db:
        index = db.create_index("items", "set")
        index.insert_many(ids, [[row] for row in range(item_count)], metas)
        index.insert(str(ids[0]), ["a str is another id"])
        with pytest.raises(lshdb.ExistsError) as raised:
            index.insert(ids[1], ["repeated"])
        assert raised.value.id == ids[1]
    with lshdb.open(path) as db:
        index = db["items"]
        assert list(index) == [*ids, str(ids[0])]
        assert [item.meta for item in index.items()] == [*metas, None]
        assert index[ids[2]] == (ids[2], {2}, metas[2])
        assert [tuple(hit) for hit in index.query([2])] == [(ids[2], 1, metas[2])]
        assert index.query_many([[2]], arrays=True).ids.tolist() == [ids[2]]
        assert index.delete_many([ids[0], UUID(int=10**9)]) == 1
        assert (ids[0] in index, ids[1] in index) == (False, True)
        assert db.check() == []


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Timestamp("2024-03-01 12:00:00.123456789"), datetime(2024, 3, 1, 12, 0, 0, 123456)),
        (pd.Timestamp("2024-03-01 13:00+01:00"), datetime(2024, 3, 1, 12, tzinfo=UTC)),
        (np.datetime64("2024-03-01T12:00:00.123456789"), datetime(2024, 3, 1, 12, 0, 0, 123456)),
        (np.datetime64("2024-03-01"), date(2024, 3, 1)),
        (np.array(["2024-03-01", "NaT"], "datetime64[ns]"), [datetime(2024, 3, 1), None]),
        (np.array(["a", pd.NA], object), ["a", None]),
        (pd.NaT, None),
        (pd.NA, None),
        (np.datetime64("NaT", "s"), None),
        (np.timedelta64("NaT", "s"), None),
        (np.ma.masked, None),
    ],
    ids=repr,
)
def test_pandas_and_numpy_values_are_converted(value, expected, db):
    index = db.create_index("items", "set")
    index.insert("single", [1], {"field": value})
    index.insert_many(["batch"], [[2]], [{"field": value}])
    for item in index.items():
        assert (item.meta["field"], type(item.meta["field"])) == (expected, type(expected))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Decimal("NaN"), "NaN"),
        (Decimal("1" * 101), "101 digits"),
        (np.datetime64("20000-01-01"), "years 1 to 9999"),
        (np.timedelta64(1, "ns"), "cannot hold a timedelta64"),
        (timedelta(1), "cannot hold a timedelta"),
    ],
)
def test_unsupported_values_name_their_item(value, message, db):
    index = db.create_index("items", "set")
    with pytest.raises(lshdb.Error, match=message) as raised:
        index.insert_many(["good", "bad"], [[1], [2]], [{"field": 1}, {"field": value}])
    assert (raised.value.id, raised.value.row, len(index)) == ("bad", 1, 0)
