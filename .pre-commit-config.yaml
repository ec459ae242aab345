# These are the linters of `.ci/run`, from the same environment: pip install -e ".[test,lint]"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^stateops/.*\.py$
        pass_filenames: false
      - id: lint-imports
        name: imports point down the layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^stateops/.*\.py$
        pass_filenames: false
