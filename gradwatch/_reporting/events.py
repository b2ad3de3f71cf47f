"""Writes and reads TensorBoard's event files."""

import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import time
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.custom_scalar import metadata as custom_scalars
from tensorboard.summary.writer.record_writer import RecordWriter

from gradwatch._reporting.folders import Folder
from gradwatch._reporting.text import printable

FILE_NAME = "events.out.tfevents.{}"
PREFIX = "gradwatch/"
LARGEST_FLOAT32 = 3e38


class Picture(NamedTuple):
    png: bytes
    width: int
    height: int


def tagged(values: Mapping[str, float]) -> dict[str, float]:
    return {PREFIX + printable(tag): float(min(value, LARGEST_FLOAT32)) for tag, value in values.items()}


def scatter_tag(parameter: str) -> str:
    # TensorBoard's data server cannot serve an image whose tag has a backslash or a quote.
    return "scatter/" + re.sub(r'[\\"]', "_", printable(parameter))


class EventFile:
    def __init__(self, append: Callable[[bytes], bool]) -> None:
        """`append` returns whether it took all the bytes."""
        self._append = append
        self._is_whole = True
        self._write(file_version="brain.Event:2")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._summary(step, [Summary.Value(tag=tag, simple_value=value) for tag, value in tagged(values).items()])

    def html(self, step: int, tag: str, html: str) -> None:
        self._string(step, PREFIX + tag, "text", html.encode())

    def layout(self, layout: bytes) -> None:
        self._string(0, custom_scalars.CONFIG_SUMMARY_TAG, custom_scalars.PLUGIN_NAME, layout)

    def picture(self, step: int, tag: str, picture: Picture) -> None:
        image = Summary.Image(encoded_image_string=picture.png, width=picture.width, height=picture.height)
        self._summary(step, [Summary.Value(tag=PREFIX + tag, image=image)])

    def _string(self, step: int, tag: str, plugin: str, content: bytes) -> None:
        tensor = TensorProto(dtype="DT_STRING", string_val=[content])
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin))
        self._summary(step, [Summary.Value(tag=tag, tensor=tensor, metadata=metadata)])

    def _summary(self, step: int, values: list[Summary.Value]) -> None:
        self._write(step=step, summary=Summary(value=values))

    def _write(self, **content: Any) -> None:
        if self._is_whole:  # nothing after a torn record can be read
            record = io.BytesIO()
            RecordWriter(record).write(Event(wall_time=time(), **content).SerializeToString())
            self._is_whole = self._append(record.getvalue())


@dataclass
class Logged:
    """What a run's event files hold, by tag without the prefix. A later attempt's point replaces an earlier one's."""

    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    pictures: dict[str, bytes] = field(default_factory=dict)
    """The latest of each."""


def read(folder: Folder) -> Logged:
    logged = Logged()
    for name in folder.find(FILE_NAME.format("*")):
        for event in _events(folder.read(name) or b""):
            for value in event.summary.value:
                tag = value.tag.removeprefix(PREFIX)
                if value.HasField("simple_value"):
                    logged.curves.setdefault(tag, {})[event.step] = value.simple_value
                elif value.HasField("image"):
                    logged.pictures[tag] = value.image.encoded_image_string
    return logged


def _events(content: bytes) -> Iterator[Event]:
    """Up to the first torn record. Each has 8 bytes of length, a checksum of 4, the event, and another checksum."""
    position = 0
    with suppress(DecodeError):
        while (end := position + 12 + int.from_bytes(content[position : position + 8], "little")) < len(content):
            yield Event.FromString(content[position + 12 : end])
            position = end + 4
