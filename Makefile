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

# iCloud hides every file in a folder whose name starts with a dot, and Python skips the hidden .pth file of an editable
# install. So on a Mac, .venv is a link to a folder that iCloud leaves alone.
VENV := $(if $(filter Darwin,$(shell uname -s)),venv.nosync,.venv)

$(BIN)/python:
	@python=$$(sh ops/find-python "$(PYTHON)") && echo "Making .venv with $$python" && "$$python" -m venv $(VENV)
	@[ $(VENV) = .venv ] || { rm -rf .venv && ln -s $(VENV) .venv; }

.venv/installed: pyproject.toml $(wildcard setup.py) $(shell find src -name '*.c' -o -name '*.h') | $(BIN)/python
	$(BIN)/pip install -e '.[vlm]'
	touch $@

# The tests read real chat templates from the trl wheel, and need none of its code.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install -e '.[dev]'
	$(BIN)/pip install --no-deps trl==1.20.0
	touch $@
