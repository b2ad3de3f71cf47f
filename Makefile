PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-torch lint

demo: $(VENV)/demo-ready
	$(BIN)/python examples/digits.py

test: test-torch test-gluon

test-torch: $(VENV)/test-ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile --disable-warnings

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

include gluon.mk
