# The hooks run the tools that `make install` puts in .venv, so they have the same versions as `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: unsupported
        types: [python]
        pass_filenames: false
      - id: lint-imports
        name: import contracts
        entry: .venv/bin/lint-imports
        language: unsupported
        types: [python]
        pass_filenames: false
