PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PINS := torch==2.13.0 'transformers==5.17.*'
# The only series that transformers 5.17 accepts. Tests put it on the path of a process.
OLD_KERNELS := kernels==0.16.1 kernels-data==0.16.1

.PHONY: demo test lint format package

demo: .venv/.demo
	$(BIN)/python -m ridgeline speedup $(MODEL)

# Each worker holds PyTorch and up to 5 GB of test data.
test: .venv/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

package: .venv/.dev
	$(BIN)/ridgeline build kernel-package $(ARGS)
	$(BIN)/ridgeline check kernel-package

.venv/.demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PINS) -e .
	touch $@

.venv/.dev: .venv/.demo requirements-dev.txt
	$(BIN)/python -m pip install $(PINS) -r requirements-dev.txt
	$(BIN)/python -m pip install --no-deps --upgrade --target .venv/old-kernels $(OLD_KERNELS)
	touch $@
