"""`resume`, `repeated_data` and `train_mode` for Gluon, from the first call of the net in each step."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import mxnet as mx

from gradwatch._core import resume
from gradwatch._core.batches import HASHED_TENSORS, HASHED_VALUES, BatchHistory, hash_of
from gradwatch._core.modes import UPDATES_IN_EVAL, lost_train_mode
from gradwatch._core.monitor import Monitor
from gradwatch._core.patch import patch
from gradwatch._core.records import Notice
from gradwatch._core.replaying import is_replaying
from gradwatch._core.resume import Fingerprints, ModelComparison
from gradwatch._core.stages import RULED_OUT
from gradwatch._gluon import arrays
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.loaders import open_epochs
from gradwatch._gluon.capture.private import Array, Block, Trainer

_NOT_IN_GLUON = (
    "same_data",
    "future_leak",
    "label_shift",
    "terms",
    "nonfinite_loss",
    "reduction",
    "applied",
    "schedule",
)
MOST_DIMENSIONS = 5  # that MXNet's slice takes


class Recipe:
    def __init__(self, net: Block, trainer: Trainer, monitor: Monitor) -> None:
        self._net = net
        self._trainer = trainer
        self._monitor = monitor
        self._blocks = private.block_names(net)
        self._history = BatchHistory(open_epochs)
        self._step = 0
        self._samples: list[Array] = []
        self._unread: tuple[int, list[Array]] | None = None
        self._unsaid: list[Notice] = []
        self._was_training: bool | None = None
        """In any call of this step. None before the first."""
        self._last_in_training: int | None = None
        self._updates_in_eval = 0
        self._first_rates: list[float] = []
        self._saved: Mapping[str, Any] | None = None
        self._model: ModelComparison | None = None
        self._thread = threading.get_ident()
        self._patches = ExitStack()
        self.close = self._patches.close
        weakref.finalize(self, self.close)
        monitor.note_examined(dict.fromkeys(_NOT_IN_GLUON, "not in Gluon"))

    def state_dict(self) -> dict[str, Any]:
        self._read_batch()
        optimizer = private.optimizer_of(self._trainer)
        label = type(optimizer).__name__
        rates = {"updates": optimizer.num_update, "rate": _rate_of(optimizer), "first_rates": list(self._first_rates)}
        return {
            "fingerprints": {**self._of_model(), "optimizers": {label: self._of_optimizer()}},
            "rates": {label: rates},
            "batches": self._history.state_dict(),
        }

    def _of_model(self) -> dict[str, Fingerprints]:
        found: dict[str, Fingerprints] = {"weights": {}, "buffers": {}}
        for parameter, name in private.structural_names(self._net).items():
            kind = "buffers" if private.is_statistic(parameter) else "weights"
            for array in private.weight_arrays(parameter)[:1]:
                found[kind] |= _fingerprints_of({name: array})
        return found

    def _of_optimizer(self) -> dict[str, Fingerprints]:
        names = private.structural_names(self._net)
        return {
            names[parameter]: _fingerprints_of({f"state {index}": each for index, each in enumerate(_arrays_in(state))})
            for parameter, state in private.optimizer_states(self._trainer).items()
            if parameter in names
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._history.load_state_dict(state.get("batches"))
        if "fingerprints" not in state:
            self._monitor.note_examined({"resume": resume.NO_FINGERPRINTS})
            return
        self._model = ModelComparison(state["fingerprints"], self._of_model)
        self._saved = state

    def begin_step(self, step: int) -> None:
        """It listens until a call in train mode, which is usually the first."""
        self.close()
        self._step = step
        if self._was_training:
            return
        self._thread = threading.get_ident()
        self._patches.callback(patch(mx.gluon.Block, "__call__", partial(_on_call, weakref.ref(self))))

    def before_call(self, block: Block, inputs: Any) -> None:
        if id(block) not in self._blocks or threading.get_ident() != self._thread or is_replaying():
            return
        if not mx.autograd.is_recording():
            return
        with self._monitor.guard("looking at a forward pass"):
            if self._was_training is None:
                if self._history.wants(self._step):
                    self._samples = list(map(_sample_of, _arrays_in(inputs)[:HASHED_TENSORS]))
                if self._model:
                    self._model.before_forward()
            self._was_training = bool(mx.autograd.is_training())
            if self._was_training:
                self.close()

    def before_update(self, step: int) -> list[Notice]:
        self.close()
        self._read_batch()  # the last step's, since this one's would make the host wait
        self._unread = (step, self._samples) if self._samples else None
        self._samples = []
        notices = self._unsaid
        self._unsaid = []
        notices += self._judge_mode(step)
        optimizer = private.optimizer_of(self._trainer)
        if len(self._first_rates) < resume.FIRST_RATES:
            self._first_rates.append(_rate_of(optimizer))
        if self._saved and self._model:
            saved = self._saved
            model = self._model
            self._saved = self._model = None
            notices += model.conclude()
            self._monitor.note_examined({"resume": model.examined})
            notices += self._judge_optimizer(saved, optimizer)
        self._was_training = None
        return notices

    def _read_batch(self) -> None:
        if self._unread:
            step, samples = self._unread
            self._unread = None
            if notice := self._history.note(step, hash_of([arrays.flat(each).tolist() for each in samples])):
                self._unsaid.append(notice)
        if self._history.examined:
            self._monitor.note_examined(self._history.examined)

    def _judge_mode(self, step: int) -> Iterator[Notice]:
        if self._was_training:
            self._last_in_training = step
            self._updates_in_eval = 0
            self._monitor.note_examined({"train_mode": RULED_OUT})
        elif self._was_training is not None and self._last_in_training is not None:
            self._updates_in_eval += 1
            if self._updates_in_eval == UPDATES_IN_EVAL:
                blocks = filter(private.depends_on_mode, private.blocks_in(self._net))
                if names := [self._blocks.get(id(each)) or "the net" for each in blocks]:
                    remedy = "Look for record(train_mode=False), predict_mode() or set_training(False)."
                    yield lost_train_mode(names, self._last_in_training, remedy)

    def _judge_optimizer(self, state: Mapping[str, Any], optimizer: Any) -> Iterator[Notice]:
        label = type(optimizer).__name__
        if label not in state["rates"]:
            return
        saved = state["rates"][label]
        self._first_rates = list(saved["first_rates"])
        yield from resume.lost_state(label, state["fingerprints"]["optimizers"][label], self._of_optimizer())
        if optimizer.lr_scheduler is None:
            yield from resume.restarted_rate(label, saved, 0, _rate_of(optimizer))
        elif optimizer.num_update == 0 < saved["updates"]:
            yield resume.restarted_scheduler(type(optimizer.lr_scheduler).__name__, 0, saved["updates"])


def _on_call(weak: "weakref.ref[Recipe]", call: Callable[..., Any], block: Block, /, *inputs: Any) -> Any:
    if recipe := weak():
        recipe.before_call(block, inputs)
    return call(block, *inputs)


def _rate_of(optimizer: Any) -> float:
    """Zero under a scheduler, since asking that for the rate may move it on."""
    return float(optimizer.lr) if optimizer.lr_scheduler is None else 0.0


def _arrays_in(value: Any) -> list[Array]:
    if isinstance(value, list | tuple):
        return [array for item in value for array in _arrays_in(item)]
    is_dense = isinstance(value, mx.nd.NDArray) and value.stype == "default"
    return [value] if is_dense and 0 < len(value.shape) <= MOST_DIMENSIONS and arrays.count(value) else []


def _sample_of(array: Array) -> Array:
    side = HASHED_VALUES ** (1 / len(array.shape))
    steps = tuple(max(int(size / side), 1) for size in array.shape)
    with mx.autograd.pause():
        return arrays.apply("slice", arrays.legacy(array), begin=(0,) * len(steps), end=array.shape, step=steps)


def _fingerprints_of(named: Mapping[str, Array]) -> Fingerprints:
    return {
        name: resume.fingerprint_of(array.shape, array.asnumpy().ravel()[resume.places_in(array.shape)].tolist())
        for name, array in named.items()
        if _arrays_in(array)
    }
