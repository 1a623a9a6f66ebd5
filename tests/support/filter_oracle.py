"""A plain Python evaluator of `where=` filters, which shares no code with lshdb."""

import operator
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from math import isfinite
from uuid import UUID

MISSING = object()
ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def classify_value(value):
    """Return the class of comparable values that `value` is in, and its comparable form."""
    if isinstance(value, bool) or value is None:
        return "constant", value
    if isinstance(value, int | float | Decimal):
        if not isfinite(value):
            return "number", float(value)
        is_fractional_float = isinstance(value, float) and value % 1
        return "number", Fraction(str(value) if is_fractional_float else value)
    if isinstance(value, datetime):
        return "naive" if value.tzinfo is None else "aware", value
    return next(t for t in (str, bytes, date, UUID, list, dict) if isinstance(value, t)), value


def are_equal(first, second):
    (first_class, first), (second_class, second) = classify_value(first), classify_value(second)
    if first_class != second_class:
        return False
    if first_class is list:
        return len(first) == len(second) and all(map(are_equal, first, second, strict=False))
    if first_class is dict:
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    return first == second


def look_up_field(meta, field):
    if field in meta:
        return meta[field]
    for key in field.split("."):
        if not isinstance(meta, dict) or key not in meta:
            return MISSING
        meta = meta[key]
    return meta


def evaluate_operator(value, name, operand):
    if name == "$exists":
        return (value is not MISSING) == operand
    if name == "$not":
        return not evaluate_condition(value, operand)
    value = None if value is MISSING else value
    if name in ORDERINGS:
        (value_class, value), (operand_class, operand) = map(classify_value, (value, operand))
        return value_class == operand_class and ORDERINGS[name](value, operand)
    if name == "$contains":
        return isinstance(value, list) and any(are_equal(element, operand) for element in value)
    operands = operand if name in ("$in", "$nin") else [operand]
    return any(are_equal(value, member) for member in operands) == (name in ("$eq", "$in"))


def evaluate_condition(value, condition):
    if not (isinstance(condition, dict) and any(key.startswith("$") for key in condition)):
        condition = {"$eq": condition}
    return all(evaluate_operator(value, *entry) for entry in condition.items())


def evaluate_filter(where, id, meta):
    """Return whether the item with this id and metadata passes `where`."""

    def evaluate_entry(key, operand):
        if key in ("$and", "$or"):
            combine = all if key == "$and" else any
            return combine(evaluate_filter(child, id, meta) for child in operand)
        if key == "$not":
            return not evaluate_filter(operand, id, meta)
        if key == "$id":
            return id in operand
        return evaluate_condition(look_up_field(meta or {}, key), operand)

    return all(evaluate_entry(*entry) for entry in where.items())
