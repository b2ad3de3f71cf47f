"""Builds the simulated device, so that test runs side by side need not each do it."""

import sys

from simulator import build

try:
    build.library()
except build.Unavailable as error:
    sys.exit(f"The device tests cannot run: {error}")
