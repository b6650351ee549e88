PYTHON ?= python3
VENV ?= .venv
# `make test EXTRAS=dev,reference` also compares with PyTorch and transformers.
EXTRAS ?= dev
BIN := $(VENV)/bin

# Idle BLAS threads spin, and would take the other worker's core. The tests start many processes, which want bytecode.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: run test test-slow docs lint benchmark accelerator

run: $(VENV)/.installed
	$(BIN)/python -m experiments.synthetic $(ARGS)

test: $(VENV)/.installed-$(EXTRAS)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-$(EXTRAS)
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-docs
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning --doctree-dir build/doctrees docs site

benchmark: $(VENV)/.installed-dev,reference
	$(BIN)/python -m benchmarks $(ARGS)

# With `DEVICE=cuda`, `cuda13` or `tpu`, it first installs JAX for that device. Nothing else needs a network.
accelerator: $(VENV)/.installed$(DEVICE:%=-%)
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $(VENV)/.installed $@
