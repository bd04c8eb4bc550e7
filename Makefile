PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2

.PHONY: demo test test-gpu bench lint check

demo: $(VENV)/.installed  ## fine-tune the default model on the bundled sample, with scores before and after
	$(BIN)/python recipes/sft.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q sftlib tests  # once, and not in each of the tests' processes
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no CUDA GPU")'
	$(BIN)/pytest -q -m gpu
	$(BIN)/python benchmarks/packings.py

bench: $(VENV)/.installed-dev  ## beside TRL and transformers' Trainer; see docs/performance.md
	$(BIN)/python benchmarks/speed $(BENCH)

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
