PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick-test lock

demo: .venv/installed
	$(BIN)/endosynth demo --out runs/demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST)

quick-test: .venv/installed-dev
	$(PYTEST) -m "not slow and not gpu"

# Moves every library to its latest release.
lock: .venv/installed-dev
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --upgrade \
		--no-annotate --no-header --quiet --output-file requirements.lock

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP_INSTALL) --editable ".[8bit,onnx,tensorboard]" --group dev
	touch $@
