# The tools of .venv, which scripts/setup makes, so that a commit meets the same versions as CI.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, entry: .venv/bin/ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false }
      - { id: imports, name: imports, entry: .venv/bin/lint-imports, language: system, types: [python], pass_filenames: false }
