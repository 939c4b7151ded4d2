PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
OLDEST := .venv-oldest
PROJECT := --editable ".[postgres,redis,prometheus,otel]"
ARGS ?=

.PHONY: demo test test-long test-oldest lint bench servers clean

demo: .venv/demo-installed
	$(BIN)/python -m examples.demo

test: lint servers
	$(BIN)/pytest -q -n auto $(ARGS)

test-long: .venv/dev-installed servers
	LONG_TESTS=1 $(BIN)/pytest -q -n auto $(ARGS)

test-oldest: $(OLDEST)/installed servers
	$(OLDEST)/bin/pytest -q -n auto $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/dev-installed servers
	$(BIN)/python -m benchmarks $(ARGS)

servers:
	@sh .ci/install-servers

.venv/pip-installed:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

.venv/demo-installed: .venv/pip-installed pyproject.toml
	$(BIN)/python -m pip install --quiet --editable . --group demo
	touch $@

.venv/dev-installed: .venv/pip-installed pyproject.toml
	$(BIN)/python -m pip install --quiet $(PROJECT) --group dev
	touch $@

# Each dependency at its lower bound. The test tools may then raise any but the LangGraph packages.
$(OLDEST)/installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct $(PROJECT)
	$(OLDEST)/bin/uv pip freeze --quiet --python $(OLDEST) | grep ^langgraph > $(OLDEST)/held.txt
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --constraints $(OLDEST)/held.txt $(PROJECT) --group dev
	touch $@

clean:
	rm -rf .venv $(OLDEST) .coverage dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
