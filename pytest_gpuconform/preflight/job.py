"""Runs the command's checks in a stack, and reads the answers from their record."""

import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_gpuconform.environments.choice import StackChoice
from pytest_gpuconform.environments.suite_run import run_in
from pytest_gpuconform.results import result_file
from pytest_gpuconform.results.record import Results
from pytest_gpuconform.stack.serve.command import read_command
from pytest_gpuconform.verdict.answer import Answer, answers

_QUIET = ("-qq", "--no-header", "--no-summary", "-oconsole_output_style=classic")
_LEFT_A_RECORD = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)


def preflight(
    given: Sequence[str], options: Sequence[str], stack: StackChoice, out: Path, say: Callable[[str], None]
) -> tuple[Results, list[Answer]] | int:
    """`options` are pytest's. Where there is no record, its exit status: it has said why."""
    command, secrets = read_command(given)
    arguments = [
        *_QUIET,
        *options,
        "--gpuconform-preflight",
        f"--gpuconform-out={out}",
        f"--gpuconform-serve={command}",
    ]
    earlier = _written_at(out)
    status = run_in(stack, arguments, say=say, output=sys.stderr.buffer, variables=secrets)
    if status not in _LEFT_A_RECORD or _written_at(out) == earlier:
        return status or 1
    results = result_file.load(out)
    found = answers(results)
    return results, found


def _as_several(words: list[str]) -> list[str]:
    """A single word would be split again."""
    return words if len(words) != 1 else [shlex.quote(words[0])]


def _written_at(folder: Path) -> int | None:
    file = folder / result_file.NAME
    return file.stat().st_mtime_ns if file.exists() else None
