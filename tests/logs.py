"""Reads back what a run wrote, the way TensorBoard does."""

import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def _events(directory):
    folders = sorted({file.parent for file in directory.rglob("*tfevents*")})
    return [EventAccumulator(str(folder), {"scalars": 0, "tensors": 0, "images": 0}).Reload() for folder in folders]


def scalars(directory):
    """{tag: {step: value}}"""
    found = {}
    for events in _events(directory):
        for tag in events.Tags()["scalars"]:
            found.setdefault(tag, {}).update({event.step: event.value for event in events.Scalars(tag)})
    return found


def texts(directory, tag="gradwatch/alerts"):
    readers = [events for events in _events(directory) if tag in events.Tags()["tensors"]]
    return {e.step: e.tensor_proto.string_val[0].decode() for events in readers for e in events.Tensors(tag)}


def alert_lines(directory):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    lines = [line for log in directory.rglob("alerts.jsonl") for line in log.read_text().splitlines()]
    return [json.loads(line, parse_constant=refuse) for line in lines]
