"""Writes a TensorBoard event file."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.custom_scalar import metadata as custom_scalars
from tensorboard.summary.writer.record_writer import RecordWriter

PREFIX = "gradwatch/"
_LARGEST_FLOAT32 = 3e38


class Picture(NamedTuple):
    png: bytes
    width: int
    height: int


def tagged(values: Mapping[str, float]) -> dict[str, float]:
    return {PREFIX + tag: float(min(value, _LARGEST_FLOAT32)) for tag, value in values.items()}


class EventFile:
    """Unbuffered and without a thread: a full disk raises here and now, and `kill -9` loses nothing."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._records = RecordWriter((directory / name).open("ab", buffering=0))
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, [Summary.Value(tag=tag, simple_value=value) for tag, value in tagged(values).items()])

    def html(self, step: int, tag: str, html: str) -> None:
        self._write_string(step, PREFIX + tag, "text", html.encode())

    def layout(self, layout: bytes) -> None:
        self._write_string(0, custom_scalars.CONFIG_SUMMARY_TAG, custom_scalars.PLUGIN_NAME, layout)

    def picture(self, step: int, tag: str, picture: Picture) -> None:
        tag = re.sub(r'[\\"]', "_", tag)  # TensorBoard's data server cannot serve an image whose tag has either
        image = Summary.Image(encoded_image_string=picture.png, width=picture.width, height=picture.height)
        self._write(step, [Summary.Value(tag=PREFIX + tag, image=image)])

    def _write_string(self, step: int, tag: str, plugin: str, content: bytes) -> None:
        tensor = TensorProto(dtype="DT_STRING", string_val=[content])
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin))
        self._write(step, [Summary.Value(tag=tag, tensor=tensor, metadata=metadata)])

    def _write(self, step: int, values: list[Summary.Value]) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, summary=Summary(value=values)).SerializeToString())

    def close(self) -> None:
        self._records.close()
