"""Downloads `NAME==VERSION` with pip, so that the user's index, proxy and certificate settings apply."""

import functools
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.files import cache_dir
from pytest_gpuconform.util.packages import package_folder
from pytest_gpuconform.util.text import one_line

PIN = re.compile(r"([A-Za-z0-9][\w.-]{0,99})\s*==\s*v?([0-9][\w.+!]{0,99})", re.ASCII)
_GLIBC_MINORS = range(50, 4, -1)
_PROGRESS_LINE = re.compile(r"\s*(?:Downloading|Using cached) ")


def fetch_wheel(name: str, version: str, machine: str, progress: Callable[[str], None]) -> Path:
    """The wheel for a Linux host of this architecture, from the cache if it was fetched before."""
    pin = f"{re.sub(r'[_.]', '-', name)}=={version}".lower()
    folder = cache_dir("wheels", machine)
    if cached := next((folder / pin).glob("*.whl"), None):
        return cached
    progress(f"fetching {pin} for {machine} into {folder}")
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
            wheel = download(pin, machine, Path(partial), progress)
            (folder / pin).mkdir(exist_ok=True)
            return wheel.replace(folder / pin / wheel.name)
    except OSError as error:
        raise InputError(f"cannot fetch {pin} into {folder}: {error.strerror}") from error


def download(pin: str, machine: str, folder: Path, progress: Callable[[str], None]) -> Path:
    """Into an empty folder, past the cache."""
    error = _run([*_pip(), "download", "--no-deps", *_wheels_for(machine), "--dest", str(folder), pin], progress)
    wheel = next(folder.glob("*.whl"), None)
    if error or wheel is None:
        raise InputError(f"cannot fetch {pin} for {machine}: {error or 'pip saved no wheel'}")
    return wheel


@functools.cache
def published_versions(name: str, machine: str) -> list[str]:
    """The final releases that have a wheel for this architecture, newest first."""
    command = [*_pip(), "index", "versions", *_wheels_for(machine), name]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if listed := re.search(r"^Available versions: (.*)", done.stdout, re.MULTILINE):
        return listed[1].split(", ")
    raise InputError(f"cannot list the releases of {name} for {machine}: {_cause(done.stderr.splitlines())}")


def _wheels_for(machine: str) -> list[str]:
    # pip does not widen a manylinux tag that it is given, and releases differ in theirs.
    systems = [*(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS), "manylinux2014", "manylinux1", "linux"]
    platforms = [f"--platform={system}_{machine}" for system in systems]
    return ["--disable-pip-version-check", "--no-input", "--only-binary=:all:", "--ignore-requires-python", *platforms]


def _pip() -> list[str]:
    """Environments made by uv have no pip. Any copy reads the user's settings; run by this Python, its own too."""
    if installed := package_folder("pip"):
        return [sys.executable, str(installed)]
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    if wheel := next(Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled).glob("pip-*.whl"), None):
        return [sys.executable, str(wheel / "pip")]
    if program := shutil.which("pip3") or shutil.which("pip"):
        return [program]
    return [sys.executable, "-m", "uv", "tool", "run", "--quiet", "--python", sys.executable, "pip"]


def _run(command: list[str], progress: Callable[[str], None]) -> str | None:
    """Returns the cause if pip fails. A terminal gets pip's own progress bar; stdout is kept for the report."""
    output = sys.stderr if sys.stderr.isatty() else subprocess.PIPE
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=log, errors="replace") as pip:
            for line in filter(_PROGRESS_LINE.match, pip.stdout or ()):
                progress(one_line(line))
        log.seek(0)
        return _cause(log.read().splitlines()) if pip.returncode else None


def _cause(log: list[str]) -> str:
    """pip ends with "No matching distribution" even when it could not reach the index."""
    unreachable = [line.partition("connection broken by")[2] for line in log if "connection broken by" in line]
    if unreachable:
        return one_line(f"the index cannot be reached: {unreachable[-1]}")
    errors = [line.removeprefix("ERROR: ") for line in log if line.startswith("ERROR: ")]
    return one_line((errors or log or ["pip failed"])[-1])
