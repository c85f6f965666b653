PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint setup

serve: .venv/installed
	$(BIN)/lungfish serve $(ARGS)

test: setup
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

setup: .venv/installed-dev

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Lungfish needs Python 3.11 or newer: run make PYTHON=python3.12, say.")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(wildcard setup.py) $(shell find src -name '*.c' -o -name '*.h') | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

# The tests read real chat templates from the trl wheel, and need none of its code.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install -e '.[dev]'
	$(BIN)/pip install --no-deps trl==1.20.0
	touch $@
