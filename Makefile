# Each target does its own set-up, in .venv.

PYTHON ?= python3
VENV ?= .venv
# For pytest, as in: make test ARGS="-k attention"
ARGS ?=
JOBS ?= auto
# For the sweep, as in: make test-gpu SEED=7
SEED ?= 0

BIN := $(VENV)/bin
# Few of the installed modules are ever imported. Those get their bytecode then, and keep it.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE

# The NVIDIA driver's release, or nothing without a GPU. CUDA 13 needs release 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA_EXTRA := $(shell [ "$(DRIVER)" -lt 580 ] 2>/dev/null && echo cuda12 || echo cuda)

.PHONY: run test test-slow test-gpu lint clean

run: $(VENV)/.run
	$(BIN)/python examples/train_bert.py
	BS=1 SEQ_LEN=32 $(BIN)/python benchmarks/bert_layers.py

# The tests find mpiexec on the path. Each of the parallel workers keeps PyTorch to one thread, and
# takes neighbouring tests, which share their fixtures and kernels.
PYTEST = PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 \
	$(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8 --dist worksteal

test: $(VENV)/.test
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

test-gpu: $(VENV)/.test
	PYTHONPATH=.:test $(BIN)/python -m sweep --seed $(SEED) $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build *.egg-info .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "minigrad needs Python 3.11 or later; name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/.run: $(VENV)/.created setup.py
	$(INSTALL) -e ".$(if $(DRIVER),[$(CUDA_EXTRA)])"
	touch $@

# GPU kernels are compiled and emulated even without a GPU, so the tests always need the CUDA
# packages. PyTorch, the reference for values, goes first: a build of it for CUDA pins some of them.
$(VENV)/.test: $(VENV)/.created setup.py Makefile
	$(INSTALL) torch==2.13.0
	$(INSTALL) -e ".[test,distributed,$(CUDA_EXTRA)]" mpich
	touch $@
