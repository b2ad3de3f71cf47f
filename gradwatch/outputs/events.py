"""Writes a TensorBoard event file."""

import html
import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

_LARGEST_FLOAT32 = 3e38


class EventFile:
    """Unbuffered and without a thread: a full disk raises here and now, and `kill -9` loses nothing."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._records = RecordWriter((directory / name).open("ab", buffering=0))
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        clamped = {tag: min(value, _LARGEST_FLOAT32) for tag, value in values.items()}
        self._write(step, [Summary.Value(tag=f"gradwatch/{tag}", simple_value=v) for tag, v in clamped.items()])

    def text(self, step: int, tag: str, text: str) -> None:
        """TensorBoard renders Markdown, except inside an HTML block."""
        tensor = TensorProto(dtype="DT_STRING", string_val=[f"<pre>{html.escape(text)}</pre>".encode(errors="replace")])
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        self._write(step, [Summary.Value(tag=f"gradwatch/{tag}", tensor=tensor, metadata=metadata)])

    def _write(self, step: int, values: list[Summary.Value]) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, summary=Summary(value=values)).SerializeToString())

    def close(self) -> None:
        self._records.close()
