"""Traces as files: gzipped JSON, in which a sketch is its float32 numbers in base64."""

import base64
import gzip
import json
import zlib
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from gradwatch._core.trace import Trace
from gradwatch._numerics.sketch import MOST_BUCKETS, Sketch
from gradwatch._reporting.folders import Folder
from gradwatch._reporting.stored import Damaged

VERSION = 1
FILE_NAME = "trace-{}.json.gz"
_HEAD = np.dtype("<f8")
_SUMS = np.dtype("<f4")


def encode(trace: Trace) -> bytes:
    return gzip.compress(json.dumps({"version": VERSION, **vars(trace)}, default=_plain).encode(), 1)


def _plain(record: object) -> object:
    if not isinstance(record, Sketch):
        return vars(record)
    with np.errstate(all="ignore"):
        numbers = np.array([record.count, record.squares], _HEAD).tobytes() + record.sums.astype(_SUMS).tobytes()
    return base64.b64encode(numbers).decode()


def names_in(folder: Folder) -> list[str]:
    return [name for name in folder.find(FILE_NAME.format("*")) if "/" not in name]


def read(folder: Folder) -> list[Trace]:
    """By first step, without those of an earlier run that was started in the same folder."""
    traces = [_decode(folder.read(name) or b"", f"{folder / name}") for name in names_in(folder)]
    traces.sort(key=lambda trace: trace.first_step)
    return [each for each in traces if each.time >= traces[0].time]


def _decode(content: bytes, source: str) -> Trace:
    try:
        values = json.loads(gzip.decompress(content))
        if values["version"] == VERSION:
            trace: Trace = _built(values, Trace)
            if not trace.updates:
                raise ValueError("it has no update")
            return trace
    except (OSError, EOFError, zlib.error, ValueError, TypeError, KeyError, RecursionError) as error:
        raise Damaged(f"{source} is damaged: {type(error).__name__}: {error}") from error
    raise ValueError(f"{source} has format version {values['version']!r}; upgrade gradwatch to read it")


def _built(value: Any, kind: Any) -> Any:
    """The object of this annotated type that a JSON value stands for."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Sketch or (Sketch in arguments and origin is UnionType and value is not None):
        return _sketch(base64.b64decode(value, validate=True))
    if not isinstance(value, _json_type(kind)):
        raise TypeError(f"a {type(value).__name__} stands in the wrong place")
    if is_dataclass(kind):
        return kind(**{each.name: _built(value[each.name], each.type) for each in fields(kind)})  # type: ignore[operator]
    if origin is list:
        return [_built(each, arguments[0]) for each in value]
    if origin is dict:
        return {key: _built(each, arguments[1]) for key, each in value.items()}
    return value


def _json_type(kind: Any) -> Any:
    if is_dataclass(kind):
        return dict
    if kind is float:
        return int | float
    return get_origin(kind) if get_origin(kind) in (list, dict) else kind


def _sketch(content: bytes) -> Sketch:
    count, squares = np.frombuffer(content, _HEAD, 2).tolist()
    sums = np.frombuffer(content, _SUMS, offset=2 * _HEAD.itemsize).astype(np.float64)
    if not count >= 0 or squares < 0 or (len(sums) and MOST_BUCKETS % len(sums)):
        raise ValueError("a sketch has impossible numbers")
    return Sketch(count, squares, sums)
