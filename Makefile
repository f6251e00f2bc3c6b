PYTHON ?= python3
LOWEST_PYTHON ?= python3.12
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-compiled test-endurance test-engines test-lowest test-families lint gpu-check

# Trains five seeds without and with `entropy_control="auto"`, and prints the path of a report on them.
demo: .venv/ready
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not engines and not endurance and not compiled"

# Decoder layers under `torch.compile`, which needs a C++ compiler.
test-compiled: .venv/ready
	$(BIN)/pytest -q -n 2 --dist worksteal -m "compiled and not engines"

# Runs that are killed and resumed, one of 2,000 steps, and entropy control over five seeds.
test-endurance: .venv/ready
	$(BIN)/pytest -q -m endurance

# Two CPU ranks under DDP, FSDP2, ZeRO-2, ZeRO-3 and tensor parallelism. DeepSpeed needs a C++ compiler.
test-engines: .venv/engines
	$(BIN)/pytest -q -m engines

# The core tests on the oldest Python, torch and transformers that we support. That torch is a CUDA build, of several GB.
test-lowest: .venv/lowest/ready
	.venv/lowest/bin/pytest -q -n 2 -m "not engines and not compiled" tests/logprobs tests/update tests/rollouts tests/methods tests/checkpoint \
		tests/cli/test_train.py tests/test_contract.py tests/test_override_detection.py

# Every causal language model in transformers, at a tiny size: gradients against float64, and samples against upstream.
test-families: .venv/ready
	$(BIN)/python -m tests.sweep_families
	$(BIN)/python -m tests.rollouts.sweep_families

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs no network. Runs in .venv if it exists, or else in $(PYTHON). WHEELS names a directory of wheels for missing
# packages, and ARGS are passed to the check.
gpu-check: PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	$(if $(WHEELS),$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target build/site $(WHEELS)/*.whl)
	PYTHONPATH=build/site $(PYTHON) -m benchmarks.gpu $(ARGS)

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/lowest/ready: pyproject.toml constraints-lowest.txt
	$(LOWEST_PYTHON) -m venv .venv/lowest
	.venv/lowest/bin/pip install --quiet --constraint constraints-lowest.txt --editable ".[dev]"
	touch $@

.venv/engines: .venv/ready
	$(INSTALL) --editable ".[engines]"
	touch $@
