"""Resolving field names and dotted paths, and finding the value and id fields by their names."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from lshdb.common.spec import VECTOR_KINDS
from lshdb.formats.base import InputError, ReadOptions

#: A top-level field name, followed by the keys or list indexes below it.
type FieldPath = tuple[str, ...]

_VECTOR_NAMES = ("vector", "embedding", "embeddings", "emb", "vec", "features")

# The first name of each kind takes precedence, and is the one that `export` writes.
VALUE_NAMES = {
    "text": (
        *("text", "content", "contents", "body", "document", "passage", "sentence", "message"),
        *("description", "abstract", "comment", "review", "question"),
        *("pagecontent", "fulltext", "tweet"),
    ),
    "set": ("tokens", "set", "items", "shingles", "tags"),
    "weighted": ("weights", "counts"),
    **dict.fromkeys(VECTOR_KINDS, _VECTOR_NAMES),
    "hamming": ("code", "bits", "hash", "phash", "dhash", "simhash", "fingerprint"),
}
# These apply only if no field has one of the text names.
_CHAT_NAMES = ("messages", "conversations", "conversation")
_ID_NAMES = ("id", "docid", "documentid", "uid", "uuid", "key")
_ALL_VALUE_NAMES = {name for names in (*VALUE_NAMES.values(), _CHAT_NAMES) for name in names}
_MAX_LISTED_NAMES = 12


class RecordFields(NamedTuple):
    value_paths: tuple[FieldPath, ...]
    id_path: FieldPath | None

    @property
    def value_names(self) -> list[str]:
        return list(map(".".join, self.value_paths))

    @property
    def consumed_names(self) -> list[str]:
        """The top-level fields that are not metadata. The parent of a nested field still is."""
        return [path[0] for path in (*self.value_paths, self.id_path) if path and len(path) == 1]


def resolve_fields(
    names: Collection[str],
    options: ReadOptions,
    kind: str | None,
    first_record_names: Collection[str] = (),
) -> RecordFields:
    """Select the value and id fields among `names`. If `kind` is None, text is tried first.

    JSON writers may omit null fields, so `names` comes from many records. The first record
    decides between candidates.
    """
    hints = options.hints
    if options.id_field is not None:
        id_path = require_path(names, options.id_field, "--id-field") if options.id_field else None
    else:
        id_path = find_path(names, hints.id_field) if hints.id_field else None
        id_path = id_path or (_find_id_name(first_record_names) or _find_id_name(names) or "id",)
    if options.text_fields:
        paths = [require_path(names, name, options.text_field_flag) for name in options.text_fields]
    else:
        paths = find_paths(names, hints.text_fields)
        paths = paths or [(_find_value_name(names, options, kind, first_record_names),)]
    return RecordFields(tuple(paths), id_path)


def find_path(names: Collection[str], requested: str) -> FieldPath | None:
    """Match `requested` as an exact name, as a dotted path, or as a name in another spelling."""
    if requested in names:
        return (requested,)
    for name, *keys in (requested.split("."), [requested]):
        matches = [name] if name in names else _match_names(names, [normalize_name(name)])
        if len(matches) == 1:
            return (matches[0], *keys)
    return None


def find_paths(names: Collection[str], requested: Sequence[str]) -> list[FieldPath]:
    """Return the path of each requested field, or an empty list if any is missing."""
    paths = [path for name in requested if (path := find_path(names, name))]
    return paths if len(paths) == len(requested) else []


def require_path(names: Collection[str], requested: str, option: str) -> FieldPath:
    if path := find_path(names, requested):
        return path
    raise InputError(
        f"there is no field {requested!r}; give {option} one of these: {format_names(names)}"
    )


def get_nested_value(value: Any, keys: Sequence[str]) -> Any:
    """Follow `keys` into `value`; return None if one is missing.

    On a list, a number selects an element, and any other key applies to every element.
    """
    for depth, key in enumerate(keys):
        if isinstance(value, dict):
            value = value.get(key)
        elif not isinstance(value, list):
            return None
        elif key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            values = (get_nested_value(element, keys[depth:]) for element in value)
            return [element for element in values if element is not None] or None
    return value


def get_kind_from_name(name: str) -> str | None:
    """Return the first kind whose values usually have this field name."""
    name = normalize_name(name)
    return next((kind for kind, names in VALUE_NAMES.items() if name in names), None)


def get_header_names(options: ReadOptions) -> tuple[set[str], set[str]]:
    """Return the normalized names that identify a value column and an id column in a header."""
    hints = options.hints
    value_names = options.text_fields or (
        *_ALL_VALUE_NAMES,
        *hints.text_fields,
        *options.fallback_text_fields,
    )
    id_names = [options.id_field] if options.id_field else [*_ID_NAMES, hints.id_field or "id"]
    return set(map(normalize_name, value_names)), set(map(normalize_name, id_names))


def has_value_name(names: Collection[str], options: ReadOptions) -> bool:
    return not get_header_names(options)[0].isdisjoint(map(normalize_name, names))


def format_names(names: Collection[Any]) -> str:
    listed = ", ".join(repr(str(name)[:40]) for name in list(names)[:_MAX_LISTED_NAMES])
    return listed + (", ..." if len(names) > _MAX_LISTED_NAMES else "") or "none"


def normalize_name(name: str) -> str:
    """Reduce "Doc ID", "doc_id" and "docId" to one spelling."""
    return "".join(filter(str.isalnum, name.casefold())) or name


def _find_id_name(names: Collection[str]) -> str | None:
    return "id" if "id" in names else next(iter(_match_names(names, _ID_NAMES)), None)


def _find_value_name(
    names: Collection[str], options: ReadOptions, kind: str | None, preferred: Collection[str]
) -> str:
    name_groups = [VALUE_NAMES[kind]] if kind else list(VALUE_NAMES.values())
    if kind in (None, "text"):
        name_groups.insert(1, _CHAT_NAMES)
    name_groups += [(name,) for name in options.fallback_text_fields]
    for usual_names in name_groups:
        if usual_names[0] in names:
            return usual_names[0]
        matches = _match_names(names, usual_names[:1]) or _match_names(names, usual_names)
        matches = [name for name in matches if name in preferred] or matches
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(
                f"any of the fields {format_names(matches)} could be the one to compare; select "
                f"one with {options.text_field_flag}"
            )
    raise InputError(
        f"no field has a usual name such as {VALUE_NAMES[kind or 'text'][0]!r}; the fields are "
        f"{format_names(names)}. Select the one to compare with {options.text_field_flag}"
    )


def _match_names(names: Collection[str], normalized_names: Iterable[str]) -> list[str]:
    return [name for other in normalized_names for name in names if normalize_name(name) == other]
