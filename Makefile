MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BUF ?= buf

BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
MYPY := ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy
FOLDERS := affinity contract controller host limits models proto text worker
CPP := $(shell find worker tests benchmarks -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt worker/kernels/CMakeLists.txt proto/generate_stubs.py \
	$(filter worker/%,$(CPP)) $(shell find proto -name '*.proto')

.PHONY: run test test-builds test-system lint format install dev wheel clean

run: install
	@exec $(BIN)/paddock serve $(MODEL) $(ARGS)

# The tests start hundreds of processes, which should not each compile the source.
test: dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3 --dist loadfile $(ARGS)

# The kernels for other CPUs and under sanitizers, and an install. build/check keeps the first two.
test-builds: dev
	$(BIN)/pytest -n 2 --dist loadfile tests/builds/test_*.py $(ARGS)

# Emulated NUMA machines, Ray, Kubernetes and more. It installs them, so it needs Debian and root.
test-system: dev .venv/.system-tools
	tests/system/install-tools
	PATH="$(CURDIR)/build/tools/bin:$$PATH" $(BIN)/pytest -n 3 --dist loadfile tests/system/test_*.py $(ARGS)

# Type checkers do not follow the table in pyproject.toml that puts our folders under `paddock.`, so
# build/typed has links in the installed layout. A user's program finds it as an installed package,
# with a cache of its own that starts as a copy, for the libraries' sake.
lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	rm -rf build/typed && mkdir -p build/typed
	cp -rs "$(CURDIR)/paddock" build/typed/
	for folder in $(FOLDERS); do cp -rs "$(CURDIR)/$$folder" build/typed/paddock/; done
	cd .venv/lib/*/site-packages && cp --parents paddock/*/*.pyi "$(CURDIR)/build/typed/"
	cd build/typed && $(MYPY) -p paddock && $(MYPY) ../../benchmarks
	test -d build/mypy-user || cp -r build/mypy build/mypy-user
	cd tests/typing && PYTHONPATH="$(CURDIR)/build/typed" $(MYPY) --cache-dir ../../build/mypy-user user_program.py
	@if command -v $(BUF) >/dev/null; then echo $(BUF) lint; $(BUF) lint; \
	else echo "buf is not installed, so the .proto files were not checked: see docs/development.md"; fi

format: dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP)

wheel: .venv/.build-tools
	$(BIN)/python -m pip wheel --no-deps --no-build-isolation --wheel-dir dist .

clean:
	rm -rf .venv build dist

install: .venv/.paddock
dev: install .venv/.dev-tools

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The build tools live in .venv, so that a rebuild compiles only what changed.
.venv/.build-tools: pyproject.toml | $(BIN)/python
	@$(PIP) $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("$<", "rb"))["build-system"]["requires"])')
	@command -v cmake >/dev/null || $(PIP) cmake
	@touch $@

.venv/.paddock: .venv/.build-tools $(BUILD_INPUTS)
	@echo "Building Paddock in .venv; the first time takes a few minutes."
	@$(PIP) --no-build-isolation --editable .
	@touch $@

.venv/.dev-tools: requirements-dev.txt | .venv/.paddock
	@$(PIP) --requirement $<
	@touch $@

.venv/.system-tools: tests/system/requirements.txt | .venv/.dev-tools
	@$(PIP) --requirement $<
	@touch $@
