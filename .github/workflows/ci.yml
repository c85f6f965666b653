name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash # Naming it turns on pipefail.

env:
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  suite:
    name: Lint and tests on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15] # The second is arm64, with Metal on a virtual GPU.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - if: runner.os == 'Linux'
        run: .ci/run
        env:
          PYTHON: python
      - if: runner.os == 'macOS'
        # Its 7 GiB hold two servers at a time.
        run: make --keep-going lint test PYTHON=python ARGS='--maxprocesses 2'

  selftest:
    name: Wheel and selftest on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      LUNGFISH_MODEL: mlx-community/Qwen3.5-0.8B-4bit
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
          cache: pip
      - name: Install from a wheel
        run: |
          python -m pip wheel --no-deps --wheel-dir "$RUNNER_TEMP/dist" .
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "$RUNNER_TEMP"/dist/lungfish-*.whl
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - run: lungfish doctor
      - run: lungfish pull
      - name: lungfish selftest
        run: |
          status=0
          lungfish selftest | tee "$RUNNER_TEMP/report" || status=$?
          sed 's/^/    /' "$RUNNER_TEMP/report" >> "$GITHUB_STEP_SUMMARY"
          exit "$status"
