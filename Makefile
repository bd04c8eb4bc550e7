PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
MARKS ?= not long
PINS ?= ci/constraints.txt
WHEELS ?= wheels
TOOLS ?= .tools

# With gathered wheels the GPU targets use the host's own Python and torch, and install nothing from a network.
ifneq ($(wildcard $(WHEELS)/*.whl),)
GPU_PYTHON := ci/with_wheels.sh $(PYTHON) $(WHEELS)
else
GPU_PYTHON := $(BIN)/python
GPU_NEEDS := $(VENV)/.installed-dev
endif

.PHONY: demo test test-all test-oldest test-newest wheels test-gpu bench-gpu bench sharing limits serving kills mirror sweep slurm lint check

demo: $(VENV)/.installed  ## fine-tune the default model on the bundled sample, with scores before and after
	$(BIN)/python recipes/sft.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q sftlib tests  # once, and not in each of the tests' processes
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m '$(MARKS)'

test-all:  ## also the further models and layouts in tests/long.txt
	$(MAKE) test MARKS=

test-oldest:  ## the whole suite on the oldest versions admitted, in an environment of its own
	$(MAKE) test-all VENV=.venv-oldest PINS=ci/oldest.txt

test-newest:  ## the same on what a fresh install gets today
	rm -rf .venv-newest
	$(MAKE) test-all VENV=.venv-newest PINS=/dev/null

wheels:  ## for a GPU host with no network; MORE=bitsandbytes adds QLoRA
	ci/gather_wheels.sh $(PYTHON) $(WHEELS) $(MORE)

test-gpu: $(GPU_NEEDS)  ## SMALL=1 tries it on a CPU
	SFTLIB_TESTS_DEVICE=$(if $(SMALL),cpu,gpu) $(GPU_PYTHON) -m pytest -q -rs -n logical --maxprocesses 12 \
		--dist worksteal tests/functional/test_gpu.py $(TESTS)

bench-gpu: $(GPU_NEEDS)  ## see docs/distributed.md; SMALL=1 tries it on a CPU
	$(GPU_PYTHON) -m benchmarks.gpu $(if $(SMALL),--small) $(BENCH)

bench: $(VENV)/.installed-dev  ## beside TRL and transformers' Trainer; see docs/performance.md
	$(BIN)/python benchmarks/speed $(BENCH)

sharing: $(VENV)/.installed-dev  ## DATA='--papers FILE --squad FILE --gsm8k FILE'; see docs/performance.md
	$(BIN)/python ci/sharing.py $(DATA)

limits: $(VENV)/.installed-dev  ## bad input under a cap on memory and time; see docs/data.md
	$(BIN)/python ci/limits.py

serving: $(TOOLS)/serving/.installed  ## exports in transformers 4.57, llama.cpp and Ollama; see docs/serving.md
	$(BIN)/python ci/served_prompts.py --tools $(TOOLS)/serving
	$(BIN)/python ci/serving.py --tools $(TOOLS)/serving $(SERVING)

$(TOOLS)/serving/.installed: ci/install_serving.sh | $(VENV)/.installed-dev
	ci/install_serving.sh $(BIN)/python $(TOOLS)/serving

kills: $(VENV)/.installed-dev  ## 300 kills at random moments; see docs/performance.md
	$(BIN)/python ci/kill_and_resume.py

mirror: $(VENV)/.installed-dev  ## kills and an outage, against a real S3 server; needs micromamba
	test -x $(TOOLS)/s3/bin/weed || micromamba create --yes --quiet --prefix $(abspath $(TOOLS))/s3 --channel conda-forge seaweedfs
	# Apart from the pinned packages, some of which are newer than aiobotocore admits.
	test -d $(TOOLS)/s3fs || $(BIN)/pip install --quiet --target $(TOOLS)/s3fs 's3fs>=2025.1'
	PYTHONPATH=$(abspath $(TOOLS))/s3fs $(BIN)/python ci/mirror.py --weed $(TOOLS)/s3/bin/weed

sweep: $(VENV)/.installed-dev  ## pruned trials under `wandb agent`, against a mock; see docs/evaluation.md
	$(BIN)/python ci/sweep.py

slurm: $(VENV)/.installed-dev  ## recipes/slurm.sbatch under a real SLURM; see docs/distributed.md
	$(BIN)/python ci/slurm.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

$(VENV)/.installed: pyproject.toml ci/constraints.txt
	ci/install.sh $(PYTHON) $(VENV) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(PINS)
	ci/install.sh $(PYTHON) $(VENV) '.[dev]' $(PINS)
	touch $@ $(VENV)/.installed
