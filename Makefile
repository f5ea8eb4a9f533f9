PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# Most of what PyTorch and JAX bring is never imported, so bytecode waits for the first import.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --no-compile
# Each worker holds PyTorch and up to 5 GB of test data.
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
PINS := torch==2.13.0 'transformers==5.17.*'
# The only series that transformers 5.17 accepts. Tests put it on the path of a process.
OLD_KERNELS := kernels==0.16.1 kernels-data==0.16.1
# What a new installation gets. Its layers and its HTTP client differ from those of the pins.
NEWEST_TRANSFORMERS := 'transformers==5.27.*'
NEWEST_HUB := 'huggingface-hub==2.*'

.PHONY: demo test test-long test-newest test-builds lint format package

demo: .venv/.demo
	$(BIN)/python -m ridgeline speedup $(MODEL)

# The workers share the cores, where one's idle threads would spin in another's time.
test test-long test-newest: export OMP_WAIT_POLICY := passive

# The tests to run often. Those that ARGS picks with -k or -m run even if they are long.
test: .venv/.dev
	$(PYTEST) $(if $(filter -k%,$(ARGS)),,-m 'not long and not slow') $(ARGS)

# The rest of what CI runs.
test-long: .venv/.dev
	$(PYTEST) -m 'long and not slow' $(ARGS)

test-newest: .venv/.newest
	PYTHONPATH=$(CURDIR)/.venv/newest $(PYTEST) -m 'not hub and not slow' \
		$(addprefix tests/integrations/transformers/test_,attention.py families.py generation.py \
		lora.py padding.py) \
		tests/integrations/transformers/test_experts.py::test_each_of_transformers_own_functions_is_replaced \
		$(addprefix tests/generation/test_generate.py::test_,tokens_logits_and_the_cache_are_stocks \
		a_model_with_a_vision_tower a_conversation_goes_on_from_the_users_cache experts_take_three_more) \
		tests/recipes/test_masks.py tests/hub/test_sources.py $(ARGS)

# Builds for ROCm and XPU, of Rust and of community packages. It installs no compiler: a test that
# lacks one is skipped, and says how to get it. Each build uses every core, so they take turns.
test-builds: .venv/.dev
	$(BIN)/python -m pytest -m builds -rs tests/builder $(ARGS)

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
	$(INSTALL) $(PINS) -e .
	touch $@

.venv/.dev: .venv/.demo requirements-dev.txt
	$(INSTALL) $(PINS) -r requirements-dev.txt
	$(INSTALL) --no-deps --upgrade --target .venv/old-kernels $(OLD_KERNELS)
	touch $@

.venv/.newest: .venv/.dev
	$(INSTALL) --no-deps --upgrade --target .venv/newest $(NEWEST_TRANSFORMERS)
	$(INSTALL) --no-warn-conflicts --upgrade --target .venv/newest $(NEWEST_HUB)
	touch $@
