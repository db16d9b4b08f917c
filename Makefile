PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/pytest -q

.PHONY: demo test test-slow test-frameworks test-postgres test-cluster test-browser test-llama lint bench clean

# Each set of extras is installed once, and again when pyproject.toml changes.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv

$(VENV)/.has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.$(if $(filter core,$*),,[$*])'
	@touch $@

demo: $(VENV)/.has-core
	@PATH="$(BIN):$$PATH" bash scenarios/triage/demo.sh

test: $(VENV)/.has-test
	$(PYTEST) -n auto

test-slow: $(VENV)/.has-dev
	$(PYTEST) -m slow --timeout 1200

test-frameworks: $(VENV)/.has-test
	$(PYTEST) -n auto -m frameworks

test-postgres: $(VENV)/.has-dev
	$(PYTEST) -m postgres
	$(PYTEST) -n auto -p tests.support.on_postgres tests/runtime tests/pins tests/replay tests/experiments tests/monitoring tests/search tests/python_workflow
	$(PYTEST) -n auto -p tests.support.on_postgres -m both_front_ends

test-cluster test-browser: test-%: $(VENV)/.has-dev
	$(PYTEST) -m $*

test-llama: $(VENV)/.has-test
	.ci/llama $(PYTEST) -m llama

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-dev
	$(BIN)/python -m benches $(ONLY)

clean:
	rm -rf $(VENV) .cache .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache build dist
