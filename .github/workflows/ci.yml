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

  mps:
    name: the mps engine on macos-15
    runs-on: macos-15
    timeout-minutes: 60
    # A hosted runner's GPU is virtual, and may lack what torch's MPS kernels need.
    continue-on-error: true
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make build
      - name: A product on stock mps, which tells the runner's faults from the engine's
        shell: bash
        run: |
          .venv/bin/python - <<'END' 2>&1 | tee build/stock-mps.log
          import torch
          x = torch.arange(64.0).view(8, 8)
          torch.testing.assert_close((x.to("mps") @ x.to("mps")).cpu(), x @ x)
          print("Stock mps works with torch", torch.__version__)
          END
      - if: ${{ !cancelled() }}
        run: make test-gpu ONLY=ordering,contract,native
        timeout-minutes: 40
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: mps-report
          path: |
            build/gpu-report.json
            build/gpu-report-logs
            build/stock-mps.log
