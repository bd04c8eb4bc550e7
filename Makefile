PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2

.PHONY: demo test lint check

demo: $(VENV)/.installed  ## fine-tune the default model on the bundled sample, with scores before and after
	$(BIN)/python recipes/sft.py

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

$(VENV)/.installed: pyproject.toml ci/constraints.txt
	ci/install.sh $(PYTHON) $(VENV) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml ci/constraints.txt
	ci/install.sh $(PYTHON) $(VENV) '.[dev]'
	touch $@ $(VENV)/.installed
