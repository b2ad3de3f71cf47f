import importlib.util

import pytest

if importlib.util.find_spec("mxnet") is None:
    collect_ignore_glob = ["*"]  # `make test-gluon` runs these, in environments of their own


@pytest.fixture(autouse=True)
def _seeded():
    import mxnet as mx
    import numpy as np

    mx.random.seed(11)
    np.random.seed(11)
    yield
    mx.nd.waitall()  # no error may be left pending
