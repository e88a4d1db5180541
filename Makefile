# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
COUNT ?= 5000

# What runs under the emulators, which have no torch. Wine cannot load the command's parser either.
WINDOWS_TESTS ?= tests/support tests/jit tests/runtime tests/compiler tests/saved tests/kernels \
	tests/frontends/onnx/test_files.py tests/test_session.py tests/test_stand_in.py
ARM_TESTS ?= tests/jit/test_elf.py tests/jit/test_maths.py tests/kernels tests/test_determinism.py
ANSWERS ?= minilm resnet50

.PHONY: run test test-windows test-arm answers fuzz lint bench packages

run: .venv/installed
	@$(BIN)/opweld run $(if $(MODEL),"$(MODEL)") --check

test: .venv/installed-test
	$(BIN)/pytest -q -n auto

test-windows: answers
	.ci/emulated windows -m pytest -q $(WINDOWS_TESTS)
	.ci/emulated windows -m benchmarks.answers check $(ANSWERS)

test-arm: answers
	.ci/emulated arm -m pytest -q $(ARM_TESTS)
	.ci/emulated arm -m benchmarks.answers check $(ANSWERS)

answers: .venv/installed-test
	$(BIN)/python -m benchmarks.answers record $(ANSWERS)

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
