"""The words for `train_mode`."""

from collections.abc import Sequence

from gradwatch._core.records import Notice, list_names

UPDATES_IN_EVAL = 3  # in a row; a loop may take turns with the modes on purpose


def lost_train_mode(modules: Sequence[str], last_step: int, remedy: str) -> Notice:
    text = (
        f"{list_names(modules)} trained in train mode until step {last_step}, and the {UPDATES_IN_EVAL} updates since "
        f"were taken in eval mode, without dropout or batch statistics. {remedy}"
    )
    return Notice(text, "train_mode", key="train_mode")
