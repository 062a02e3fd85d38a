PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test quick newest setup browser docs bench gpu-check

# Teach a Go1 to walk, in a new folder under runs/.
DEMO := runs/go1-$(shell date +%Y%m%d-%H%M%S)
demo: .venv/.demo
	$(BIN)/surefoot train ppo surefoot/Go1 --randomize --seed 0 --out $(DEMO)
	@echo "Watch it walk, and steer it: $(BIN)/surefoot play $(DEMO)"

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --jobs 3 mypy-linux mypy-win32 mypy-darwin
	$(BIN)/pytest --numprocesses 2 --dist worksteal

mypy-%: .venv/.dev
	$(BIN)/mypy --platform $* --cache-dir .mypy_cache/$*

# All but mypy and the tests marked slow.
quick: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

# The quick tests on today's releases, as `pip install` gives them without JAX, which holds MuJoCo back.
NEWEST := .venv-newest/bin
newest:
	$(PYTHON) -m venv .venv-newest
	$(NEWEST)/python -m pip install --quiet --upgrade --upgrade-strategy eager \
		--editable ".[robots,robotics,play,video,tensorboard,wandb,onnx,sb3,torchrl,minari,dev]"
	$(NEWEST)/pytest --numprocesses 2 --dist worksteal -m "not slow or versions" --without-jax

setup: .venv/.dev browser

# The manual as a site, in build/site. A broken link or anchor fails it.
docs: .venv/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# The viewer's test opens its page in Chromium.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive
browser:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || { \
		$(AS_ROOT) apt-get update -qq && \
		$(AS_ROOT) apt-get install -y -qq --no-install-recommends chromium; \
	} || { echo "The tests need Chromium. Install it, and put chromium on the PATH."; exit 1; }

# `make bench ONLY="ppo-cheetah ppo-cartpole"` runs some workloads; `make bench DEVICE=cuda` picks the device.
bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed --device $(or $(DEVICE),cpu) $(ONLY)

# Tries the GPU at hand, and writes gpu-check.md. With DEVICE=cpu it only shows that its steps run.
gpu-check: .venv/.dev
	$(BIN)/python benchmarks/gpu_check.py --device $(or $(DEVICE),cuda)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[robots,play]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[all,dev]"
	touch $@

.venv/.bench: .venv/.dev
	$(INSTALL) ".[bench]"
	touch $@
