PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Without cached bytecode, every process that a test starts compiles NumPy, SciPy and Numba again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test coverage lint docs

install: $(VENV)/.dev

demo: $(VENV)/.kinfit
	$(BIN)/kinfit demo

# There is a pytest worker on each core, so further BLAS and OpenMP threads would only contend.
test coverage: export OMP_NUM_THREADS := 1
test coverage: export OPENBLAS_NUM_THREADS := 1

test: $(VENV)/.dev
	$(PYTEST) --durations 15

coverage: $(VENV)/.dev
	$(PYTEST) --cov --cov-report term:skip-covered

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.kinfit: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[all,dev]"
	touch $@ $(VENV)/.kinfit
