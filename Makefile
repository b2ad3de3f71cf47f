PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NEWEST := .venv-newest

# The tests start hundreds of processes, and each would compile gradwatch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-torch test-newest test-stacks test-engines lint

demo: $(VENV)/demo-ready
	$(BIN)/python examples/digits.py

# The main suite in brief: each test on a quarter of its cases, without those that start several processes.
test: $(VENV)/test-ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile --disable-warnings --thin=4 \
		--ignore=tests/torch_backend/distributed --ignore=tests/run/test_run_children.py

test-torch: $(VENV)/test-ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile --disable-warnings

# The torch that a plain `pip install` gets. Tests of bugs that it has fixed skip themselves.
test-newest: $(NEWEST)/test-ready
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest -q -n 2 --dist loadfile --disable-warnings $(if $(ALL),,--thin=4) \
		tests/torch_backend tests/integrations tests/compare/test_traces.py

# Third-party trainers and kernels: a large install, and slow.
test-stacks: $(VENV)/stacks-ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --disable-warnings tests/stacks

# DeepSpeed, FSDP, DTensor, pipelines and megatron-core, on two and four CPU ranks.
test-engines: $(VENV)/engines-ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --disable-warnings tests/engines

lint: $(VENV)/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first and pinned: the tests and the demo rely on bugs that this release has.
$(VENV)/demo-ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q torch==2.13.0
	$(BIN)/python -m pip install -q -e ".[lightning]" scikit-learn
	touch $@

$(VENV)/test-ready: $(VENV)/demo-ready tests/requirements.txt
	$(BIN)/python -m pip install -q -e ".[notify,transformers]" -r tests/requirements.txt
	touch $@

$(NEWEST)/torch-ready: pyproject.toml
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install -q --upgrade torch torchvision
	touch $@

$(NEWEST)/test-ready: $(NEWEST)/torch-ready tests/requirements.txt
	$(NEWEST)/bin/python -m pip install -q -e ".[lightning,notify,transformers]" -r tests/requirements.txt
	touch $@

# Liger's own requirements would replace torch with a CUDA build.
$(VENV)/stacks-ready: $(VENV)/test-ready tests/stacks/requirements.txt
	$(BIN)/python -m pip install -q -r tests/stacks/requirements.txt
	$(BIN)/python -m pip install -q --no-deps liger-kernel
	touch $@

# Their own requirements would replace torch too, and DeepSpeed needs none of its kernels on a CPU.
$(VENV)/engines-ready: $(VENV)/stacks-ready
	$(BIN)/python -m pip install -q wheel hjson py-cpuinfo msgpack einops pydantic
	DS_BUILD_OPS=0 $(BIN)/python -m pip install -q --no-deps --no-build-isolation deepspeed==0.20.4
	$(BIN)/python -m pip install -q --no-deps megatron-core==0.16.1 torchao==0.18.0
	touch $@

include device.mk gluon.mk
