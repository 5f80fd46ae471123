# The hooks use the active environment's tools, so that they match `.ci/run`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(hopejax/.*|main)\.py$
        pass_filenames: false
