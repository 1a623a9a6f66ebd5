"""The argument types of every kernel, which make it possible to compile one before its first call.

`signatures.json` lists them. `python -m tools.record_kernel_signatures` regenerates it from the
calls that the tests make.
"""

import json
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from numba.core import types

SIGNATURES_PATH = Path(__file__).with_name("signatures.json")
BYTES_TYPE = types.Bytes(types.uint8, 1, "C", readonly=True)


class Specialization(NamedTuple):
    """A kernel, named "package.module.function" within `lshdb.kernels`, and its encoded types."""

    name: str
    signature: str

    @property
    def module_name(self) -> str:
        return f"lshdb.kernels.{self.name.rpartition('.')[0]}"

    def load(self) -> None:
        """Make the kernel callable with these types, compiling it if it is not in the cache."""
        dispatcher = getattr(import_module(self.module_name), self.name.rpartition(".")[2])
        dispatcher.compile(decode_signature(self.signature))


def read_specializations() -> list[Specialization]:
    return [
        Specialization(name, json.dumps(signature))
        for name, signatures in json.loads(SIGNATURES_PATH.read_bytes()).items()
        for signature in signatures
    ]


def _encode_type(numba_type: Any) -> Any:
    match numba_type:
        case types.Array(dtype=types.Record()):
            shape = f"{numba_type.ndim}{numba_type.layout}"
            return {"array": shape, "of": _encode_type(numba_type.dtype)}
        case types.Record():
            fields = {
                name: [_encode_type(field.type), field.offset]
                for name, field in numba_type.fields.items()
            }
            return {"fields": fields, "size": numba_type.size, "aligned": numba_type.aligned}
        case types.NestedArray():
            return {"nested": list(numba_type.shape), "of": _encode_type(numba_type.dtype)}
        case types.Array():  # Read-only and unaligned arrays share the code of ordinary ones.
            return f"{numba_type.dtype}[{numba_type.ndim}{numba_type.layout}]"
        case types.BaseNamedTuple(instance_class=record):
            return {
                f"{record.__module__}:{record.__qualname__}": list(map(_encode_type, numba_type))
            }
        case types.BaseTuple():
            return list(map(_encode_type, numba_type))
        case types.Bytes():
            return "bytes"
        case types.Omitted():
            return {"default": numba_type.value}
    return str(numba_type)


def _decode_type(encoded: Any) -> Any:
    match encoded:
        case "bytes":
            return BYTES_TYPE
        case {"default": value}:
            return types.Omitted(value)
        case {"array": shape, "of": dtype}:
            return types.Array(_decode_type(dtype), int(shape[:-1]), shape[-1])
        case {"nested": shape, "of": dtype}:
            return types.NestedArray(_decode_type(dtype), tuple(shape))
        case {"fields": fields, "size": size, "aligned": is_aligned}:
            members = [
                (name, {"type": _decode_type(field_type), "offset": offset})
                for name, (field_type, offset) in fields.items()
            ]
            return types.Record(members, size, is_aligned)
        case dict():
            [(class_name, fields)] = encoded.items()
            return types.BaseTuple.from_types(
                list(map(_decode_type, fields)), resolve_name(class_name)
            )
        case list():
            return types.BaseTuple.from_types(list(map(_decode_type, encoded)))
    dtype, _, shape = encoded.partition("[")
    scalar_type = getattr(types, dtype)
    return types.Array(scalar_type, int(shape[:-2]), shape[-2]) if shape else scalar_type


def encode_signature(signature: tuple[Any, ...]) -> str:
    return json.dumps(list(map(_encode_type, signature)))


def decode_signature(encoded: str) -> tuple[Any, ...]:
    return tuple(map(_decode_type, json.loads(encoded)))


def normalize_type(numba_type: Any) -> Any:
    """Return the type with every array in it writable and aligned, as `_encode_type` assumes."""
    if isinstance(numba_type, types.Array):
        return types.Array(numba_type.dtype, numba_type.ndim, numba_type.layout)
    if isinstance(numba_type, types.BaseTuple):
        record = getattr(numba_type, "instance_class", None)
        return types.BaseTuple.from_types(list(map(normalize_type, numba_type)), record)
    return numba_type
