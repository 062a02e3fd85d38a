name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test

  # The core alone, as a user of that system gets it, with the README's commands.
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[robots]" pytest hypothesis
      - run: surefoot doctor
      - run: surefoot train ppo CartPole-v1 --workers 2 --steps 4096 --out runs/cartpole
      - run: surefoot resume runs/cartpole --steps 8192
      - run: surefoot train ppo surefoot/Go1 --randomize --steps 20000 --out runs/go1
      - run: surefoot eval runs/go1
      - run: python examples/own_simulator.py
