import importlib.util
from pathlib import Path

import pytest

from gradwatch._reporting.run_log import RunLog

HAS_MXNET = importlib.util.find_spec("mxnet") is not None
if not HAS_MXNET:
    collect_ignore_glob = ["*"]  # `make test-gluon` runs these, in environments of their own


def pytest_configure(config):
    """A run of the whole tree leaves these tests out. One that names them must not pass without them."""
    named = (Path(argument.partition("::")[0]).resolve() for argument in config.args)
    if not HAS_MXNET and any(path.is_relative_to(Path(__file__).resolve().parent) for path in named):
        raise pytest.UsageError("the Gluon tests need MXNet, which is not installed here. Run `make test-gluon`.")


@pytest.fixture(autouse=True)
def _without_pictures(monkeypatch):
    """They would take a quarter of the time. The test of the manual's code draws them, in its own process."""
    monkeypatch.setattr(RunLog, "_draw", lambda *arguments: None)


@pytest.fixture(autouse=True)
def _seeded():
    import mxnet as mx
    import numpy as np

    mx.random.seed(11)
    np.random.seed(11)
    yield
    mx.nd.waitall()  # no error may be left pending
