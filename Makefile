PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
INSTALLED := .venv/.installed
# Three workers keep two cores busy. A file's tests share their fixtures, so they stay in one worker.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test pytest quick lint models-test deploy-test conformance e2e frameworks install-test gpu-test gpu-report benchmark install lock

# A real Terraform plan of the example environment, then a real fine-tune on this machine.
# `check` downloads the models' configs, from which the offline plan makes its forecast.
demo: install
	$(BIN)/tunestack check
	$(BIN)/tunestack plan --env dev --offline
	rm -rf runs/demo
	$(BIN)/tunestack run demo

# The tests start hundreds of Pythons, and each would compile our modules where none may write bytecode.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q stacks trainer tunestack tests/fixtures
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: $(INSTALLED)
	$(PYTEST) --durations 10 $(PYTEST_OPTIONS)

# The tests that start no Terraform, API server or training, and few processes.
quick: $(INSTALLED)
	$(PYTEST) --numprocesses 2 -m 'not slow and not models and not conformance and not frameworks and not install and not gpu and not e2e'

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Each model family, task and GPU kernel, against the libraries' own results.
models-test: $(INSTALLED)
	$(PYTEST) --numprocesses 2 -m models

# Deploys to a real API server that are interrupted, guarded and repeated.
deploy-test: $(INSTALLED)
	$(PYTEST) --numprocesses 2 -m 'deploys and not conformance'

# Against the operators' upstream CRDs: from the folder TUNESTACK_MIRROR, or else downloaded.
conformance: $(INSTALLED)
	$(PYTEST) -m conformance

# On real nodes: as root in a throwaway cluster, or in the one that E2E_KUBECONFIG names.
e2e: $(INSTALLED)
	$(BIN)/python -m tests.e2e

# JAX, MLX, torchtune and vLLM's parser, each in a Python environment of its own; and llama.cpp and Ollama.
frameworks: $(INSTALLED)
	$(BIN)/pytest -m frameworks

# From a wheel and from a git URL, into fresh environments.
install-test: $(INSTALLED)
	$(BIN)/pytest -m install

gpu-test: $(INSTALLED)
	$(BIN)/pytest -m gpu

# The GPU's kernels, speed, memory, tests and GRPO, in stages. STAGES names some of them.
gpu-report: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu $(STAGES)

# Against stock TRL, on a GPU if there is one.
benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed

install: $(INSTALLED)
	@$(BIN)/python -m stacks.toolchain.programs

$(INSTALLED): Pipfile.lock pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/lock.py install
	touch $@

# After a change to the Pipfile, or to the dependencies in pyproject.toml.
lock:
	$(BIN)/pip install --quiet pipenv
	VIRTUAL_ENV=$(CURDIR)/.venv $(BIN)/pipenv lock
	$(BIN)/python scripts/lock.py tidy
	$(BIN)/python scripts/image_requirements.py
	$(BIN)/python scripts/workflow_requirements.py
