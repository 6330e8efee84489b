name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # The script installs Debian's packages, and Ubuntu has Chromium only as a snap.
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2  # for Windows' Python
      - run: .ci/run

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install -e ".[test]"
        env: {HYBRID_REQUIRE_NATIVE: 1}
      # Tests that need Debian's programs skip here, where with CI=true they would fail.
      - run: CI=false pytest -n auto
        shell: bash

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install "cibuildwheel>=4,<5"
      # The kernels are a plain shared library, so one wheel for each platform serves every Python.
      - run: cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp312-manylinux_* cp312-macosx_* cp312-win_amd64
          CIBW_ENVIRONMENT: HYBRID_REQUIRE_NATIVE=1
          CIBW_TEST_COMMAND: hybrid run demo Hello --backend cpu
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: pip install build && python -m build --sdist
      - name: Install it, and run it outside the checkout
        run: HYBRID_REQUIRE_NATIVE=1 pip install dist/*.tar.gz && cd / && hybrid run demo Hello --backend cpu
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
