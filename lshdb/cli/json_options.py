"""Options whose value is JSON, which has no type for dates, times and UUIDs."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import click

_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_SINGLE_OPERAND = ("$eq", "$gt", "$gte", "$lt", "$lte", "$contains")


def parse_uuid(text: str) -> UUID | None:
    return UUID(text) if _UUID.fullmatch(text) else None


def _list_interpretations(operand: Any) -> list[Any]:
    """Return `operand` and each typed value that it spells. A time with no offset is also UTC."""
    values = [operand]
    if isinstance(operand, str) and _DATE.match(operand):
        with suppress(ValueError):
            values.append(timestamp := datetime.fromisoformat(operand))
            values += [timestamp.replace(tzinfo=UTC)] * (timestamp.tzinfo is None)
            values += [timestamp.date()] * bool(_DATE.fullmatch(operand))
    elif isinstance(operand, str) and (uuid := parse_uuid(operand)):
        values.append(uuid)
    return values


def _expand_list(operands: Any) -> Any:
    if not isinstance(operands, list):
        return operands
    return [value for operand in operands for value in _list_interpretations(operand)]


def _expand_condition(field: str, condition: Any) -> list[Any]:
    """Return filters that all hold if `condition` holds under any interpretation of its strings."""
    if not (isinstance(condition, dict) and any(name.startswith("$") for name in condition)):
        condition = {"$eq": condition}
    filters, operators = [], {}
    for name, operand in condition.items():
        values = _list_interpretations(operand)
        if name == "$not":
            filters.append({"$not": _join_filters(_expand_condition(field, operand))})
        elif name == "$ne" and len(values) > 1:
            filters.append({field: {"$nin": values}})
        elif name in _SINGLE_OPERAND and len(values) > 1:
            filters.append({"$or": [{field: {name: value}} for value in values]})
        else:
            operators[name] = _expand_list(operand) if name in ("$in", "$nin") else operand
    return [*filters, {field: operators}] if operators else filters


def _join_filters(filters: list[Any]) -> Any:
    return {"$and": filters} if len(filters) > 1 else filters[0] if filters else {}


def expand_typed_strings(where: Any) -> Any:
    """Return a filter in which an ISO 8601 or UUID string also matches the typed value.

    A malformed part is left as it is, for the library to report.
    """
    if not isinstance(where, dict):
        return where
    filters = []
    for key, operand in where.items():
        if not key.startswith("$"):
            filters += _expand_condition(key, operand)
        elif key in ("$and", "$or") and isinstance(operand, list):
            filters.append({key: list(map(expand_typed_strings, operand))})
        else:
            expand = _expand_list if key == "$id" else expand_typed_strings
            filters.append({key: expand(operand)})
    return _join_filters(filters)


def parse_json_option(_context: click.Context, option: click.Parameter, text: str | None) -> Any:
    try:
        value = None if text is None else json.loads(text)
        return expand_typed_strings(value) if option.name == "where" else value
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(
            f"""this is not JSON ({error}); write it like '{{"lang": "en"}}'"""
        ) from error
