"""Options that spare a second environment from repeating every case of every test."""

import zlib
from collections import defaultdict

import pytest

# These are about one release's or one device's own behaviour, so they always run whole.
WHOLE = {
    "test_private.py",
    "test_newest_torch.py",
    "test_public_reports.py",
    "test_wrong_kernels.py",
    "test_gluon_private.py",
    "test_gluon_upstream_bugs.py",
    "test_device_simulator.py",
    "test_device_precision.py",
}


def pytest_addoption(parser):
    parser.addoption("--thin", type=int, default=1, metavar="N", help="run every test, on one in N of its cases")
    parser.addoption("--half", type=int, choices=[1, 2], help="run the first or the second half of each file's cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    # In their own order, every second case would have the same value of the last parameter.
    shuffled = sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode()))
    optional = [item for item in shuffled if item.path.name not in WHOLE]
    dropped = set()
    for cases in _grouped(optional, lambda item: item.nodeid.partition("[")[0]):
        dropped.update(set(cases) - set(cases[:: config.option.thin]))
    if config.option.half:
        for cases in _grouped(optional, lambda item: item.path):
            dropped.update(cases[config.option.half % 2 :: 2])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()
