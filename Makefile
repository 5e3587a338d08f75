PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
ONE_THREAD := OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1
PYTEST := pytest -q -rfEs -n 2 --dist loadfile --no-loadscope-reorder

VENV ?= .venv-serve

.PHONY: demo install-serve test pytest test-slow test-quick test-sanitized test-lowest lint bench

demo: .venv/.base
	$(BIN)/slaterank demo

# A small install, without PyTorch, that serves exported models. Dependency groups need pip 25.1.
install-serve:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "pip>=25.1"
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --group serve
	$(VENV)/bin/pip install --quiet --no-deps .

# mypy keeps one core busy for most of a minute, so the tests run beside it.
test: .venv/.dev .tools
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: .venv/.dev .tools
	$(ONE_THREAD) $(BIN)/$(PYTEST) -m "not slow"

# The wheel's demo, real server processes, clusters and their like.
test-slow: .venv/.dev .tools
	$(ONE_THREAD) $(BIN)/$(PYTEST) -m slow

# The formulas, the encoder, the search and the routes, in under a minute.
test-quick: .venv/.dev
	$(ONE_THREAD) $(BIN)/$(PYTEST) tests/nn tests/features/test_encoder.py tests/decoding/test_search.py \
		tests/logs/test_pages.py tests/serving/test_routes.py tests/test_config.py tests/test_surface.py

# Both C modules against their references, built apart with AddressSanitizer and UBSan. It needs GCC on x86 Linux.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g
test-sanitized: .venv/.dev
	rm -rf build
	CFLAGS="$(SANITIZE)" LDFLAGS="$(SANITIZE)" $(BIN)/pip install --quiet --no-deps --no-build-isolation --target build/sanitized .
	$(ONE_THREAD) PYTHONPATH=build/sanitized ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q --capture=sys tests/decoding tests/features/test_kernels.py
	rm -rf build

# In an environment of its own, with each lower bound in pyproject.toml made exact.
test-lowest: .tools
	$(PYTHON) -m venv .venv-lowest
	grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' | grep -v setuptools > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/lowest.txt -e ".[dev]"
	$(ONE_THREAD) .venv-lowest/bin/$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every figure in the docs. DATA holds ranklens/, msrd/ and toys/. ONLY names some cases, such as ONLY=speed.
bench: .venv/.bench .tools
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python -m benchmarks $(ONLY)

# The tests use Redis and Prometheus if they are on the PATH or here. Otherwise they skip what needs them, and say so.
.tools:
	-command -v redis-server || micromamba create --yes --quiet --prefix ./.tools --channel conda-forge redis-server
	mkdir -p .tools/bin
	-command -v prometheus || (cd .tools && apt-get download prometheus && dpkg -x prometheus_*.deb debian \
		&& mv debian/usr/bin/prometheus debian/usr/bin/promtool bin && rm -r debian prometheus_*.deb)

.venv/.base: pyproject.toml constraints.txt $(wildcard src/slaterank/*/*/*.[ch])
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) -e ".[dev]"
	touch $@

.venv/.bench: .venv/.base
	$(INSTALL) -e ".[bench]"
	touch $@
