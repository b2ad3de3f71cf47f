"""Writes a dataclass as a versioned JSON object, and reads it back with its types checked."""

import json
import math
from dataclasses import MISSING, Field, fields
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, is_typeddict

FORMAT_VERSION = 1
LARGEST_INTEGER = 2**63  # a larger one is damage, and overflows where it is plotted or printed

Record = TypeVar("Record")


class Damaged(ValueError):
    pass


def encode(record: object, indent: int | None = None) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **vars(record)}, allow_nan=False, indent=indent).encode() + b"\n"


def parse(text: bytes, record: type[Record], source: str) -> Record:
    """Keys that a later release has added are passed over. Another version is a ValueError."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{source} is not JSON: {error}") from error
    if not isinstance(values, dict) or not isinstance(values.get("version"), int):
        raise Damaged(f"{source} has no format version")
    if values["version"] != FORMAT_VERSION:
        raise ValueError(f"{source} has format version {values['version']!r}; upgrade gradwatch to read it")
    found = {}
    for field in fields(record):  # type: ignore[arg-type]
        found[field.name] = values.get(field.name, _default(field))
        if not _fits(found[field.name], field.type):
            raise Damaged(f"{source} has no valid {field.name!r}")
    return record(**found)


def _default(field: Field[Any]) -> object:
    if field.default_factory is not MISSING:
        return field.default_factory()
    return None if field.default is MISSING else field.default


def _fits(value: object, kind: Any) -> bool:
    if isinstance(value, int) and abs(value) > LARGEST_INTEGER:
        return False
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(item, arguments[1]) for item in value.values())
    if is_typeddict(kind):
        keys = kind.__annotations__.items()
        return isinstance(value, dict) and all(key in value and _fits(value[key], each) for key, each in keys)
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, arguments if origin is UnionType else kind)
