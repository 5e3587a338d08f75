PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
ONE_THREAD := OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1
PYTEST := pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-lowest lint bench-setup

demo: .venv/.base
	$(BIN)/slaterank demo

test: lint
	$(ONE_THREAD) $(BIN)/$(PYTEST)

# In an environment of its own, with each lower bound in pyproject.toml made exact.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' | grep -v setuptools > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/lowest.txt -e ".[dev]"
	$(ONE_THREAD) .venv-lowest/bin/$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-setup: .venv/.base
	$(INSTALL) -e ".[bench]"

.venv/.base: pyproject.toml constraints.txt $(wildcard src/slaterank/*/*/*.[ch])
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) -e ".[dev]"
	touch $@
