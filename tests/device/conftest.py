"""These tests run only when GRADWATCH_TEST_DEVICE is "real", or names a pose of the simulated device.

`make test-device` and `make test-gpu` set it. Nothing here may import torch before the simulated device is installed.
"""

import os

import pytest

POSE = os.environ.get("GRADWATCH_TEST_DEVICE")

if POSE:
    import simulator

    try:
        import rig
    except simulator.Unavailable as error:
        raise pytest.UsageError(str(error)) from None
else:
    collect_ignore_glob = ["*"]


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*types): only for these device types")
    config.addinivalue_line("markers", "simulated: it sets or reads the simulated device's state")
    config.addinivalue_line("markers", "real: the simulated device lacks what it tests")


def pytest_report_header():
    return f"device: {rig.describe()}" if POSE else "device: none; run these with `make test-device`"


def pytest_collection_modifyitems(config, items):
    """A test that is not for this device is deselected, so that a skip always means something."""
    if POSE:
        config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
        items[:] = filter(_applies, items)


def _applies(item):
    for_other_kind = item.get_closest_marker("real" if rig.SIMULATOR else "simulated")
    return not for_other_kind and all(rig.DEVICE.type in mark.args for mark in item.iter_markers("on"))


@pytest.fixture(autouse=True)
def _seeded_and_idle():
    with rig.fresh_device():
        yield
