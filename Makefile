# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
COUNT ?= 5000

.PHONY: run test fuzz lint bench packages

run: .venv/installed
	@$(BIN)/opweld run $(if $(MODEL),"$(MODEL)") --check

test: .venv/installed-test
	$(BIN)/pytest -q -n auto

fuzz: .venv/installed-test
	$(BIN)/python -m tests.generated --count $(COUNT)
	$(BIN)/python -m tests.frontends.torch.generator --count 300

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.race $(MODELS)

packages: .venv/installed-bench
	$(BIN)/python -m benchmarks.packages $(JOBS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
