"""The optional programs that other architectures and images need."""

import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_gpuconform.errors import InputError

Say = Callable[[str], None]
CROSS_COMPILER = "aarch64-linux-gnu-gcc"
# The names that a program goes by, and where to get it.
_PROGRAMS = {
    "bwrap": (["bwrap"], "the package bubblewrap"),
    "gcc": (["gcc", "cc"], "the package gcc"),
    "micromamba": (["micromamba", "mamba", "conda"], "micromamba, mamba or conda"),
    "qemu-aarch64": (["qemu-aarch64-static", "qemu-aarch64"], "the package qemu-user-static or qemu-user"),
    "qemu-execve-aarch64": (["qemu-execve-aarch64"], "conda-forge's package qemu-execve-aarch64, and put it on PATH"),
    "skopeo": (["skopeo"], "the package skopeo"),
    "umoci": (["umoci"], "the package umoci"),
    CROSS_COMPILER: ([CROSS_COMPILER], "the package gcc-aarch64-linux-gnu"),
}


def require(program: str, job: str) -> Path:
    names, package = _PROGRAMS[program]
    if found := next(filter(None, map(shutil.which, names)), None):
        return Path(found).absolute()
    raise InputError(f"{job} needs {program}, which is not on PATH: install {package}")


def run(
    command: Sequence[object],
    *,
    say: Say | None = None,
    progress: str = "",
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str | None:
    """All that it printed if it fails. Meanwhile `say` gets the lines that start with the pattern `progress`."""
    lines = []
    words = [*map(str, command)]
    with subprocess.Popen(
        words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line.decode(errors="replace"))
                if say and re.match(progress, lines[-1].strip()):
                    say(lines[-1].strip())
        except BaseException:
            process.kill()
            raise
    return ("".join(lines).strip() or f"exit status {process.returncode}") if process.returncode else None
