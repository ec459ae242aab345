name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # one check installs from a git URL of this clone
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.12
            3.14
      - run: .ci/run
