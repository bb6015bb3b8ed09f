name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for torch and NVIDIA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: sudo env "PATH=$PATH" .ci/run

  other-pythons:
    runs-on: ubuntu-22.04
    timeout-minutes: 40
    strategy:
      matrix:
        python: ["3.8", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for torch and NVIDIA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: python tests/run.py -q -m "not wine"

  windows:
    runs-on: windows-2022
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install . pytest pytest-timeout hypothesis
      # The tests that run under Wine elsewhere use the real loader here. The runner comes with mingw-w64.
      - run: python -m pytest -q -m wine --no-skips tests/loader
