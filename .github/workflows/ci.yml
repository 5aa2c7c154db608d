name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Fetch oneDNN's benchdnn inputs, which the tests look for beside the checkout
        run: |
          git clone --quiet --depth=1 --branch=rls-v3.13 https://github.com/uxlfoundation/oneDNN "$RUNNER_TEMP/onednn"
          mkdir -p ../shared
          mv "$RUNNER_TEMP/onednn/tests/benchdnn/inputs" ../shared/benchdnn-inputs
      - run: .ci/run
