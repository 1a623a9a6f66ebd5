"""Validation of a `where=` argument, and its translation into conditions."""

import reprlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from lshdb.common import limits
from lshdb.errors import Error, InvalidTypeError, InvalidValueError, LimitError
from lshdb.search.comparison import make_equality_key, make_order_key
from lshdb.search.conditions import (
    ORDERINGS,
    AllOf,
    AnyOf,
    Condition,
    Contains,
    Equals,
    Exists,
    IdIn,
    InRange,
    Not,
)
from lshdb.storage.item_headers import check_id, encode_meta_value, normalize_meta_value

_FIELD_OPERATORS = "$eq, $ne, $in, $nin, $gt, $gte, $lt, $lte, $contains, $exists or $not"


def _is_operator_mapping(condition: Any) -> bool:
    """Return whether a field's condition is a dict of operators, rather than a value to equal."""
    is_mapping = type(condition) is dict or isinstance(condition, Mapping)
    return is_mapping and any(str(key)[:1] == "$" for key in condition)


def _join_conditions(conditions: list[Condition]) -> Condition:
    return conditions[0] if len(conditions) == 1 else AllOf(tuple(conditions))


class FilterParser:
    """Parses one filter, and counts its size against the limits as it reads."""

    __slots__ = ("_condition_count", "operand_count")

    def __init__(self) -> None:
        self._condition_count = self.operand_count = 0

    def parse_filter(self, where: Any, depth: int = 0) -> Condition:
        if type(where) is not dict and not isinstance(where, Mapping):
            raise InvalidTypeError(
                f"where= must be a dict of field to condition, not {reprlib.repr(where)}"
            )
        self._count_condition(depth)
        return _join_conditions([self._parse_entry(*entry, depth) for entry in where.items()])

    def _count_condition(self, depth: int) -> None:
        self._condition_count += 1
        if self._condition_count > limits.FILTER_CONDITIONS:
            raise LimitError(
                f"where= has more than the limit of {limits.FILTER_CONDITIONS:,} conditions; "
                "use $in for many values of one field"
            )
        if depth > limits.FILTER_DEPTH:
            raise LimitError(f"where= is nested deeper than the limit of {limits.FILTER_DEPTH}")

    def _parse_entry(self, key: Any, operand: Any, depth: int) -> Condition:
        if isinstance(key, str) and not key.startswith("$"):
            operators = operand if _is_operator_mapping(operand) else {"$eq": operand}
            return self._parse_operators(self._normalize(key), operators, depth)
        if key == "$not":
            return Not(self.parse_filter(operand, depth + 1))
        if key == "$id":
            return IdIn(frozenset(map(check_id, self._read_list(key, operand, "ids"))))
        if key not in ("$and", "$or"):
            raise InvalidValueError(
                "the keys of where= are metadata fields, $and, $or, $not and $id, and "
                f"{reprlib.repr(key)} is none of them"
            )
        filters = self._read_list(key, operand, "filters")
        if not filters:
            raise InvalidValueError(f"{key} needs at least one filter, but its list is empty")
        children = tuple([self.parse_filter(child, depth + 1) for child in filters])
        return AllOf(children) if key == "$and" else AnyOf(children)

    def _parse_operators(self, field: str, operators: Mapping[Any, Any], depth: int) -> Condition:
        conditions, bounds, order_keys = [], [], []
        for name, operand in operators.items():
            self._count_condition(depth)
            if name not in ORDERINGS:
                conditions.append(self._parse_operator(field, name, operand, depth))
                continue
            bound = self._normalize(operand)
            if (order_key := make_order_key(bound)) is None:
                raise InvalidTypeError(
                    f"{name} needs a number, a str, bytes, a date, a datetime or a UUID, not "
                    f"{reprlib.repr(operand)}"
                )
            bounds.append((name, bound))
            order_keys.append((name, order_key))
        if bounds:  # One lookup for both ends reads only the postings between them.
            conditions.append(InRange(field, tuple(order_keys), bounds))
        return _join_conditions(conditions)

    def _parse_operator(self, field: str, name: Any, operand: Any, depth: int) -> Condition:
        if name in ("$eq", "$ne", "$in", "$nin"):
            is_list = name in ("$in", "$nin")
            values = self._read_list(name, operand, "values") if is_list else [operand]
            operands = list(map(self._normalize, values))
            keys = frozenset(map(make_equality_key, operands))
            condition: Condition = Equals(field, keys, operands)
            if None in keys:
                condition = AnyOf((condition, Not(Exists(field))))
            return Not(condition) if name in ("$ne", "$nin") else condition
        if name == "$contains":
            element = self._normalize(operand)
            return Contains(field, make_equality_key(element), element)
        if name == "$exists":
            if type(should_exist := self._normalize(operand)) is not bool:
                raise InvalidTypeError(f"$exists needs True or False, not {reprlib.repr(operand)}")
            return Exists(field) if should_exist else Not(Exists(field))
        if name == "$not":
            operators = operand if _is_operator_mapping(operand) else {"$eq": operand}
            return Not(self._parse_operators(field, operators, depth + 1))
        raise InvalidValueError(
            f"where= has no operator {reprlib.repr(name)} for the field {reprlib.repr(field)}; "
            f"use {_FIELD_OPERATORS}"
        )

    def _read_list(self, name: str, operand: Any, noun: str) -> list[Any]:
        if (
            isinstance(operand, str | bytes)
            or (isinstance(operand, Mapping) and noun == "filters")
            or not isinstance(operand, Iterable)
            or getattr(operand, "shape", None) == ()
        ):
            raise InvalidTypeError(f"{name} needs a list of {noun}, not {reprlib.repr(operand)}")
        elements = list(islice(operand, limits.FILTER_OPERANDS - self.operand_count + 1))
        self.operand_count += len(elements)
        if self.operand_count > limits.FILTER_OPERANDS:
            raise LimitError(
                f"the lists of where= have more than the limit of {limits.FILTER_OPERANDS:,} values"
            )
        return elements

    @staticmethod
    def _normalize(operand: Any) -> Any:
        if type(operand) is str and operand.isascii():
            return operand
        try:
            if type(operand := normalize_meta_value(operand)) in (str, list, dict):
                encode_meta_value(operand)  # Rejects lone surrogates.
            return operand
        except Error as error:
            error.subject = "where="
            raise
