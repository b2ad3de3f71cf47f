"""The options that `watch`, `check` and every callback share, validated before the first step."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from gradwatch._core.records import KINDS, SUSPICIONS, list_names

PATHS = ("float64", "cpu", "native", "eager", "unfused", "accumulation", "finite_difference", "reference", "update")
SCOPES = ("auto", "step", "operators")
ACTIONS = ("warn", "raise", "skip", "stop")

TWIN = (
    "reference= is a second loss for the same model: it must use the model that it is given. To compare two models, "
    "train each for a few steps under gradwatch, and give both log directories to `gradwatch compare`."
)

Response = str | Callable[[Any], object]
"""An action, or a function that takes the alert or the suspicion."""
LossFunction = Callable[[Any, Any], Any]


class OptionKeywords(TypedDict, total=False):
    """The keywords of every entry point, for editors and type checkers."""

    every_n_steps: int | None
    budget: float
    params: str | Sequence[str] | Callable[[str], bool] | None
    paths: str | Sequence[str]
    scope: Literal["auto", "step", "operators"]
    reference: LossFunction | None
    on_alert: Response | Mapping[str, Response]
    log_dir: str | os.PathLike[str] | None
    ignore: str | Sequence[str]
    repro_bundles: bool | Literal["data"]
    notify: str | Sequence[str] | None
    rerun_spikes: bool
    trace: bool


@dataclass(frozen=True)
class Options:
    """docs/options.md describes each field."""

    every_n_steps: int | None = None
    budget: float = 0.01
    params: str | Sequence[str] | Callable[[str], bool] | None = None
    paths: str | Sequence[str] = "auto"
    scope: str = "auto"
    reference: LossFunction | None = None
    on_alert: Response | Mapping[str, Response] = "warn"
    log_dir: str | os.PathLike[str] | None = None
    ignore: str | Sequence[str] = ()
    repro_bundles: bool | Literal["data"] = True
    notify: str | Sequence[str] | None = field(default=None, repr=False)  # URLs hold secrets
    rerun_spikes: bool = False
    trace: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        for name in given:
            _require_choice("option", name, [each.name for each in fields(cls)], TypeError)
        return cls(**given)

    def __post_init__(self) -> None:
        interval = self.every_n_steps
        if interval is not None and not (_is_number(interval, Integral) and interval >= 1):
            raise ValueError(f"every_n_steps must be None or a whole number from 1 up, not {interval!r}")
        if not (_is_number(self.budget, Real) and 0 < self.budget <= 1):
            raise ValueError(f"budget is a share of training time, above 0 and at most 1, not {self.budget!r}")
        if self.params is not None and not callable(self.params):
            _require_globs("params", self.params)
        _require_globs("ignore", self.ignore)
        if not (self.log_dir is None or isinstance(self.log_dir, str | os.PathLike)):
            raise TypeError(f"log_dir must be a path, not {self.log_dir!r}")
        if self.repro_bundles not in (True, False, None, "data"):
            raise TypeError(f"repro_bundles must be True, False or 'data', not {self.repro_bundles!r}")
        if self.rerun_spikes not in (True, False, None):
            raise TypeError(f"rerun_spikes must be True or False, not {self.rerun_spikes!r}")
        if not isinstance(self.trace, bool):
            raise TypeError(f"trace must be True or False, not {self.trace!r}")
        _require_choice("scope", self.scope, SCOPES)
        self._validate_paths()
        self._validate_responses()

    def _validate_paths(self) -> None:
        if self.paths not in ("auto", "all"):
            for name in _as_list(self.paths) or [self.paths]:
                _require_choice("path", name, PATHS, hint=", or paths='auto' or paths='all'")
        if not (self.reference is None or callable(self.reference)):
            raise TypeError(f"reference must be a function of (model, batch), not {self.reference!r}")
        if "reference" in self.named_paths and self.reference is None:
            raise ValueError("the path 'reference' needs reference=, a second loss function of (model, batch)")

    def _validate_responses(self) -> None:
        if isinstance(self.on_alert, Mapping):
            for name in self.on_alert:
                _require_choice("alert kind or suspicion", name, KINDS + SUSPICIONS)
        for kind in KINDS + SUSPICIONS:
            if not callable(response := self.response(kind)):
                _require_choice("on_alert action", response, ACTIONS, hint=", or a function taking the alert")

    @property
    def named_paths(self) -> list[str]:
        """The paths that were asked for by name; none under "auto" and "all"."""
        return [] if self.paths in ("auto", "all") else _as_list(self.paths)

    @property
    def strict(self) -> bool:
        """Whether a gradient that may have been altered on purpose is an alert too."""
        return self.paths != "auto"

    def wants(self, path: str) -> bool:
        """Whether this path was asked for on its own. Under "auto", each check decides."""
        if path == "reference":
            return self.reference is not None
        return self.paths == "all" or path in self.named_paths

    def response(self, kind_or_code: str) -> Response:
        """A suspicion gets an action only if a mapping names its code."""
        if isinstance(self.on_alert, Mapping):
            return self.on_alert.get(kind_or_code, "warn")
        return self.on_alert if kind_or_code in KINDS else "warn"

    def acts_on(self, kind_or_code: str) -> bool:
        return self.response(kind_or_code) in ("raise", "skip", "stop")

    def select(self, names: Iterable[str]) -> list[str]:
        """The names that `params` chooses. Raises if any of its patterns chooses none."""
        names = list(names)
        if self.params is None:
            return names
        chosen = [name for name in names if self.selects(name)]
        globs = [] if callable(self.params) else _as_list(self.params)
        unmatched = [glob for glob in globs if not any(_matches(name, glob) for name in chosen)]
        if unmatched or not chosen:
            pattern = unmatched[0] if unmatched else self.params
            raise ValueError(f"params={pattern!r} matches no parameter; the names are {list_names(names, 40)}")
        return chosen

    def selects(self, name: str) -> bool:
        if self.params is None:
            return True
        if callable(self.params):
            return bool(self.params(name))
        return any(_matches(name, glob) for glob in _as_list(self.params))

    def ignores(self, *names: str | None) -> bool:
        return any(_matches(name, glob) for name in names if name for glob in _as_list(self.ignore))


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)  # a name may itself contain brackets


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _require_globs(option: str, value: object) -> None:
    if not all(isinstance(glob, str) for glob in _as_list(value)):
        raise TypeError(f"{option} must be a glob or a list of globs, not {value!r}")


def _require_choice(
    what: str, value: object, choices: Sequence[str], error: type[Exception] = ValueError, hint: str = ""
) -> None:
    if value not in choices:
        raise error(f"unknown {what} {value!r}; choose from {', '.join(choices)}{hint}")
