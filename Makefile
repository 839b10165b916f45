PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: run test test-slow test-clients lint soak bench

run: .venv/installed
	$(BIN)/threadgate dev

test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 4 --dist worksteal -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest -q -n 4 --dist worksteal -m slow

test-clients: .venv/installed
	$(BIN)/pytest -q tests/clients

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

RUNS ?= 10000
FAULTS ?= 100
SEED ?= 1
SCENARIOS ?= $(shell expr $(RUNS) / 20)
soak: .venv/installed
	$(BIN)/python -m tests.soak --runs $(RUNS) --faults $(FAULTS) --seed $(SEED)
	$(BIN)/python -m tests.oracle --scenarios $(SCENARIOS) --seed $(SEED)

# For example: make bench BENCH="--json turns --workers 2 scale --threads 100000"
bench: .venv/installed
	$(BIN)/python -m benchmarks $(BENCH)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

.venv/installed: pyproject.toml uv.lock | $(UV)
	$(UV) sync --quiet --locked --all-extras --compile-bytecode
	touch $@
