name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # torch's CPU builds, where the default ones bring gigabytes of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  check:
    name: ${{ matrix.command }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, command: .ci/run }
          - { runner: ubuntu-24.04, command: make test-slow test-ecosystem }
          - { runner: ubuntu-24.04, command: make sanitize check-macos }
          - { runner: ubuntu-24.04, command: make test-faults check-files }
          - { runner: ubuntu-24.04, command: make test TORCH=2.11.0 }
          - { runner: ubuntu-24.04, command: make test TORCH=2.16.0 }
          - { runner: ubuntu-24.04, command: make test-vision test-install }
          - { runner: ubuntu-24.04-arm, command: make test }
          - { runner: macos-15, command: make test }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: ${{ matrix.command }}
