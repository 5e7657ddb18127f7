PYTHON ?= python3
CORES ?= all
# Another build of torch than the usual one, such as cpu.
TORCH ?=
BIN := .venv/bin
TORCH_PIN := $(shell grep ^torch== envs/requirements.txt)
TORCH_BUILD := $(if $(TORCH),$(TORCH_PIN)+$(TORCH) --extra-index-url https://download.pytorch.org/whl/$(TORCH))
require_python = @$(1) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "cpift needs Python 3.15 or newer: $(2)")'

.PHONY: setup demo gpu-check test test-fallbacks lint
# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

setup: .venv/.installed
ifneq ($(TORCH),)
	$(BIN)/pip install --quiet $(TORCH_BUILD)
endif

demo: .venv/.installed
	$(BIN)/cpift run --cores $(CORES)

gpu-check: .venv/.installed-dev
	$(BIN)/pip install --quiet liger-kernel
	$(BIN)/python benchmarks/cuda_check.py
	$(BIN)/python benchmarks/cuda_speed.py 1B

# Three workers keep two cores busy while one waits for Slurm or for the disk.
test: .venv/.installed-dev
	$(BIN)/pytest -n 3 --dist loadgroup $(PYTEST_FLAGS)

# The backend tests again, as on a processor that cannot run the CPU kernels.
test-fallbacks: .venv/.installed-dev
	$(BIN)/pytest -n 2 -p without_kernels $(patsubst %,tests/unit/test_%.py,models training cpu) $(PYTEST_FLAGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/snakemake --lint

.venv/.installed: envs/requirements.txt pyproject.toml
	$(call require_python,$(PYTHON),make PYTHON=...)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(call require_python,$(BIN)/python,remove .venv)
	$(BIN)/pip install --quiet --requirement envs/requirements.txt --editable . $(TORCH_BUILD)
	touch $@

.venv/.installed-dev: .venv/.installed envs/requirements-dev.txt
	$(BIN)/pip install --quiet --requirement envs/requirements-dev.txt
	touch $@
