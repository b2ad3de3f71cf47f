# The tests of device code. The Makefile includes this. docs/devices.md describes both targets.

POSES := cuda sim mps-2.13 mps-2.14
POSES_AT_ONCE ?= 2

# The two poses of MPS differ in one call, so they share the tests.
test-as-sim: SELECTION = $(if $(ALL),,--thin=4)
test-as-mps-2.13: SELECTION = $(if $(ALL),,--half=1)
test-as-mps-2.14: SELECTION = $(if $(ALL),,--half=2)

.PHONY: test-device test-gpu simulator $(POSES:%=test-as-%)

# Needs Linux, g++ and a CPU-only build of torch, and fails without them.
test-device: simulator
	@$(MAKE) --no-print-directory -f $(firstword $(MAKEFILE_LIST)) -o simulator -k -j$(POSES_AT_ONCE) -O $(POSES:%=test-as-%)

simulator: $(VENV)/test-ready
	@PYTHONPATH=tests/device $(BIN)/python -m simulator

$(POSES:%=test-as-%): test-as-%: simulator
	GRADWATCH_TEST_DEVICE=$* OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -p no:cacheprovider --disable-warnings $(SELECTION) tests/device

test-gpu: $(VENV)/test-ready
	$(BIN)/python benchmarks/gpu.py
