PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test quick setup bench

# Train HalfCheetah-v5 with PPO into a new folder under runs/.
demo: .venv/.core
	$(BIN)/surefoot train ppo HalfCheetah-v5 --seed 0 --steps 1M

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# All but mypy and the tests marked slow.
quick: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

setup: .venv/.dev

# `make bench ONLY="p1 p2"` runs some workloads; `make bench DEVICE=cuda` picks the device.
bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed --device $(DEVICE) $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[all,dev]"
	touch $@

.venv/.bench: .venv/.dev
	$(INSTALL) ".[bench]"
	touch $@
