PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: demo test test-long lint bench servers clean

demo: .venv/demo-installed
	$(BIN)/python -m examples.demo

test: lint servers
	$(BIN)/pytest -q -n auto $(ARGS)

test-long: .venv/dev-installed servers
	LONG_TESTS=1 $(BIN)/pytest -q -n auto $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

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
	$(BIN)/python -m pip install --quiet --editable ".[postgres,redis,prometheus]" --group dev
	touch $@

clean:
	rm -rf .venv dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
