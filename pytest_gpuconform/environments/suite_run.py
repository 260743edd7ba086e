"""Runs the suite in an interpreter of the caller's choice, and keeps what it printed."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import BinaryIO

from pytest_gpuconform.environments.choice import StackChoice
from pytest_gpuconform.environments.mounts import Mount
from pytest_gpuconform.environments.releases import parse_releases
from pytest_gpuconform.environments.venvs import prepare
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.reports import require_writable
from pytest_gpuconform.results import result_file
from pytest_gpuconform.results.record import Results
from pytest_gpuconform.runner.process_group import ProcessGroup
from pytest_gpuconform.util.text import one_line

LOG_NAME = "run.log"
_TAIL_BYTES = 4096


def run_in(
    choice: StackChoice,
    arguments: Sequence[str],
    *,
    say: Callable[[str], None],
    output: BinaryIO | None = None,
    variables: Mapping[str, str] = MappingProxyType({}),
    mounts: Sequence[Mount] = (),
) -> int:
    """Runs `pytest --gpuconform ARGUMENTS` in the chosen stack and the user's folder. Returns pytest's exit status."""
    python, env = Path(sys.executable), dict(os.environ)
    if not choice.is_here:
        (release,) = parse_releases([choice.vllm or ""])
        environment = prepare(release, newest_dependencies=False, say=say)
        python, env = environment.python, environment.variables
    start = "import sys; sys.path[:] = filter(None, sys.path); import pytest; sys.exit(pytest.console_main())"
    command = [str(python), "-c", start, "--gpuconform", *arguments]
    return subprocess.run(command, env=env | dict(variables), stdout=output, stderr=output).returncode


def run_suite(
    python: Path | str,
    arguments: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    echo: Callable[[bytes], object] = len,
) -> Results:
    """Runs in `folder`, where no checkout of vLLM can shadow the installed one, and writes its reports there."""
    command = [str(python), "-m", "pytest", "--gpuconform", "--gpuconform-out=.", "--color=no", *arguments]
    inherited = {name: value for name, value in env.items() if not name.startswith("PYTEST_")}
    require_writable(folder)
    earlier = _written_at(folder)
    with (folder / LOG_NAME).open("wb", buffering=0) as log:
        _run(command, folder, inherited, lambda chunk: (log.write(chunk), echo(chunk)))
    if _written_at(folder) in (None, earlier):
        raise InputError(_last_words(folder / LOG_NAME))
    return result_file.load(folder)


def _run(command: list[str], folder: Path, env: Mapping[str, str], take: Callable[[bytes], object]) -> None:
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0) as output:
        with open(write_end, "wb") as sink:
            group = ProcessGroup(command, env=env, cwd=folder, output=sink, pass_fds=())
        try:
            while chunk := output.read(65536):
                take(chunk)
        except KeyboardInterrupt:  # Let it write its partial result; a second Ctrl-C does not wait.
            group.leader.send_signal(signal.SIGINT)
            take(output.read())
            raise
        finally:
            group.kill()


def _written_at(folder: Path) -> int | None:
    file = folder / result_file.NAME
    return file.stat().st_mtime_ns if file.exists() else None


def _last_words(log: Path) -> str:
    lines = log.read_bytes()[-_TAIL_BYTES:].decode(errors="replace").strip().splitlines()
    return one_line(lines[-1].removeprefix("ERROR: "), 500) if lines else "the suite ended without a result"
