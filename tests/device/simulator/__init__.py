"""A simulated accelerator, for testing device code without one. docs/devices.md says what it can and cannot show."""

import ctypes
import sys
from dataclasses import dataclass

from simulator import build
from simulator.build import Unavailable

FLOAT64_WORKS, FLOAT64_RAISES, WIDENING_GIVES_ZEROS = range(3)


@dataclass(frozen=True)
class Pose:
    device_type: str
    count: int = 2
    float64: int = FLOAT64_WORKS


POSES = {
    "cuda": Pose("cuda"),
    "sim": Pose("sim"),  # a vendor that gradwatch has never heard of
    "mps-2.13": Pose("mps", 1, FLOAT64_RAISES),
    "mps-2.14": Pose("mps", 1, WIDENING_GIVES_ZEROS),
}


class State(ctypes.Structure):
    """Shared with device.cpp, which describes the fields."""

    _integers = "float64", "capacity", "allocated", "peak", "waits", "generator_writes", "is_capturing"
    _fields_ = (*((name, ctypes.c_int64) for name in _integers), ("now", ctypes.c_double))


class Simulator:
    def __init__(self, pose):
        self.pose, self._library = pose, ctypes.CDLL(str(build.library()))
        self.state = State.in_dll(self._library, "simulated_state")
        self.state.float64 = pose.float64
        self._library.simulated_install(pose.device_type.encode(), pose.count)

    def enqueue(self, seconds):
        """Gives the current stream this much more work, in virtual time."""
        self._library.simulated_enqueue(ctypes.c_double(seconds))

    def pass_time(self, seconds):
        """The host is busy for this long, and the device works on."""
        self._library.simulated_pass_time(ctypes.c_double(seconds))

    def exchange_device(self, index):
        return self._library.simulated_exchange_device(index)

    def current_device(self):
        return self.exchange_device(-1)


def install(name):
    """Makes torch report the device. There is no way back, so each pose needs a process of its own."""
    if name not in POSES:
        raise Unavailable(f"there is no pose {name!r}; there are {', '.join(POSES)}.")
    if "torch" in sys.modules:
        raise Unavailable("torch was imported before the simulated device. Run the device tests on their own.")
    simulator = Simulator(POSES[name])
    from simulator import frontend  # it imports torch

    frontend.install(simulator)
    return simulator
