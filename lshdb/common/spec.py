"""The spec of an index: its kind, default search parameters and hash parameters."""

import dataclasses
import math
import operator
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from lshdb.common import limits
from lshdb.errors import InvalidTypeError, InvalidValueError, LimitError, SpecError

#: The newest tokeniser, which new text indexes get. A stored index keeps its own.
TOKENISER_VERSION = 2


class _KindRules(NamedTuple):
    min_score: float
    max_score: float
    is_distance: bool
    defaults: dict[str, Any]
    required: tuple[str, ...] = ()


_JACCARD_DEFAULTS = {"threshold": 0.8, "recall": 0.99, "family": "minhash", "containment": False}
_VECTOR_DEFAULTS = {"recall": 0.9, "family": "simhash", "dtype": "float32"}
_VECTOR_DTYPES = ("float32", "float16")
_KIND_RULES = {
    "text": _KindRules(
        0, 1, False, _JACCARD_DEFAULTS | {"shingle": "word:3", "tokeniser": TOKENISER_VERSION}
    ),
    "set": _KindRules(0, 1, False, _JACCARD_DEFAULTS),
    "weighted": _KindRules(0, 1, False, {"threshold": 0.8, "recall": 0.99, "family": "cws"}),
    "cosine": _KindRules(-1, 1, False, _VECTOR_DEFAULTS, ("dim",)),
    "euclidean": _KindRules(0, math.inf, True, _VECTOR_DEFAULTS | {"family": "pstable"}, ("dim",)),
    "dot": _KindRules(-math.inf, math.inf, False, _VECTOR_DEFAULTS, ("dim",)),
    "hamming": _KindRules(0, math.inf, True, {"recall": 0.99, "family": "bitsampling"}, ("bits",)),
}
KINDS = tuple(_KIND_RULES)
VECTOR_KINDS = ("cosine", "euclidean", "dot")
_COMMON_OPTIONS = ("threshold", "recall", "k", "rows", "tables", "seed", "family")
_OPTION_LIMITS = {
    "dim": limits.DIM,
    "bits": limits.BITS,
    "rows": limits.HASHES,
    "tables": limits.TABLES,
}


@dataclass(frozen=True, repr=False)
class Spec:
    """The settings of an index. Those that do not apply to its kind are None."""

    kind: str
    family: str
    recall: float
    threshold: float | None = None
    k: int = 10
    rows: int | None = None
    tables: int | None = None
    seed: int = 0
    shingle: str | None = None
    tokeniser: int | None = None
    containment: bool | None = None
    dim: int | None = None
    bits: int | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is None and self.kind in VECTOR_KINDS:  # Format 1 stores no dtype.
            object.__setattr__(self, "dtype", "float32")

    @property
    def is_distance(self) -> bool:
        """Whether lower scores are closer."""
        return _KIND_RULES[self.kind].is_distance

    @property
    def best_score(self) -> float:
        """The score of two equal values. For "dot" that varies, and this is infinity."""
        rules = _KIND_RULES[self.kind]
        return rules.min_score if rules.is_distance else rules.max_score

    @property
    def worst_score(self) -> float:
        rules = _KIND_RULES[self.kind]
        return rules.max_score if rules.is_distance else rules.min_score

    def options(self) -> dict[str, Any]:
        """Return the keywords with which `create_index(name, **options)` makes an equal index."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __repr__(self) -> str:
        return f"Spec({format_options(self.options())})"


def format_options(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def check_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise InvalidValueError(f"{name} must be at least {minimum}, not {value}")
    if value > maximum:
        raise LimitError(f"{name} is {value}, and the limit is {maximum}")
    return operator.index(value)


def check_number(name: str, value: Any, minimum: float, maximum: float) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}")
    if not minimum <= float(value) <= maximum:
        raise InvalidValueError(f"{name} must be between {minimum} and {maximum}, not {value}")
    return float(value)


def check_threshold(kind: str, threshold: Any, name: str = "threshold") -> float:
    return check_number(name, threshold, _KIND_RULES[kind].min_score, _KIND_RULES[kind].max_score)


def check_recall(recall: Any) -> float:
    if check_number("recall", recall, 0, 1) == 0:
        raise InvalidValueError(
            "recall must be above 0; it is the probability of finding each match"
        )
    return float(recall)


def check_tokeniser(version: Any) -> int:
    if version not in range(1, TOKENISER_VERSION + 1):
        raise SpecError(f"this release has tokenisers 1 to {TOKENISER_VERSION}, not {version!r}")
    return check_integer("tokeniser", version, 1)


def parse_shingle(shingle: Any) -> tuple[str, int]:
    parsed = re.fullmatch(r"(word|char):([0-9]{1,9})", shingle) if type(shingle) is str else None
    if not parsed:
        raise SpecError(f"shingle must look like 'word:3' or 'char:5', not {shingle!r}")
    return parsed[1], check_integer("the shingle size", int(parsed[2]), 1, limits.SHINGLE)


def _check_option(kind: str, name: str, value: Any) -> Any:
    match name:
        case "threshold":
            return check_threshold(kind, value)
        case "recall":
            return check_recall(value)
        case "shingle":
            return "{}:{}".format(*parse_shingle(value))
        case "tokeniser":
            return check_tokeniser(value)
        case "dtype":
            dtype_name = getattr(value, "__name__", str(value))  # numpy's types and dtypes too.
            if dtype_name not in _VECTOR_DTYPES:
                raise SpecError(f"dtype must be 'float32' or 'float16', not {value!r}")
            return dtype_name
        case "family" | "containment":
            expected = str if name == "family" else bool
            if type(value) is not expected:
                raise InvalidTypeError(f"{name} must be a {expected.__name__}, not {value!r}")
            return value
        case "seed":
            return check_integer(name, value, 0, 2**64 - 1)
    return check_integer(name, value, 1, _OPTION_LIMITS.get(name, 2**31))


def check_options(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Validate the options that are not None, and return them as built-in types."""
    if kind not in KINDS:
        raise SpecError(f"there is no kind {kind!r}; the kinds are {', '.join(KINDS)}")
    valid_names = dict.fromkeys(
        (*_COMMON_OPTIONS, *_KIND_RULES[kind].defaults, *_KIND_RULES[kind].required)
    )
    present_options = {name: value for name, value in options.items() if value is not None}
    if unknown_names := [name for name in present_options if name not in valid_names]:
        raise InvalidTypeError(
            f"a {kind!r} index has no option {unknown_names[0]!r}; "
            f"its options are {', '.join(valid_names)}"
        )
    return {name: _check_option(kind, name, value) for name, value in present_options.items()}


def make_spec(kind: str, options: dict[str, Any], optional: tuple[str, ...] = ()) -> Spec:
    """Return a spec with the kind's defaults. `complete_spec` chooses rows and tables."""
    options = check_options(kind, options)
    for name in _KIND_RULES[kind].required:
        if name not in options and name not in optional:
            raise SpecError(f"a {kind!r} index needs {name}=, the length of its values")
    return Spec(kind, **_KIND_RULES[kind].defaults | options)


def replace_banding(spec: Spec, rows: int | None, tables: int | None) -> Spec:
    """Return `spec` with these `rows` and `tables`; raise LimitError if they are too many."""
    if (rows or 1) * (tables or 1) > limits.HASHES or (tables or 1) > limits.TABLES:
        raise LimitError(
            f"rows={rows} with tables={tables} is past the limits of {limits.TABLES} tables and "
            f"{limits.HASHES} for rows × tables; use fewer, or leave both out to have them derived"
        )
    return dataclasses.replace(spec, rows=rows, tables=tables)
