"""Reads a versioned JSON object back into the dataclass that it was written from."""

import json
from dataclasses import fields
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

Record = TypeVar("Record")


class Damaged(ValueError):
    pass


def parse(text: bytes, record: type[Record], version: int, source: str) -> Record:
    """Keys that a later release has added are passed over. Another version is a ValueError."""
    try:
        values = json.loads(text)
    except ValueError as error:
        raise Damaged(f"{source} is not JSON: {error}") from error
    if not isinstance(values, dict) or "version" not in values:
        raise Damaged(f"{source} has no format version")
    if values["version"] != version:
        raise ValueError(f"{source} has format version {values['version']}; upgrade gradwatch to read it")
    # Lists that were added within this version are absent from older files.
    values = {each.name: [] for each in fields(record) if each.default_factory is list} | values  # type: ignore[arg-type]
    for name, kind in record.__annotations__.items():
        if not _fits(values.get(name), kind):
            raise Damaged(f"{source} has no valid {name!r}")
    return record(**{name: values.get(name) for name in record.__annotations__})


def _fits(value: object, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return value in arguments
    if origin is dict:
        return isinstance(value, dict)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    return isinstance(value, arguments if origin is UnionType else (int, float) if kind is float else kind)
