PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test check bench

demo: $(VENV)/.ready
	$(BIN)/adpjax solve gridworld
	$(BIN)/python examples/icu_sepsis.py

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

check: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two variables, where set, would hold back the peers' BLAS.
bench: $(VENV)/.peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

# Only the data of icu-sepsis are read, so its dependencies are left out.
$(VENV)/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[dev]"
	$(BIN)/python -m pip install -q --no-deps icu-sepsis==2.0.1
	touch $@

# mdpax would otherwise bring gigabytes of CUDA to every Linux machine.
$(VENV)/.peers: $(VENV)/.ready
	$(BIN)/python -m pip install -q -e ".[bench]"
	$(BIN)/python -m pip install -q --no-deps mdpax
	touch $@
