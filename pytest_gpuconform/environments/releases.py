"""What `gpuconform track` is given: versions, ranges of them, wheel files and interpreters."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import msgspec
import uv
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from pytest_gpuconform.environments.interpreters import inspect
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.results.merge import unused
from pytest_gpuconform.util.text import one_line

_MOST_IN_A_RANGE = 200


class InstallError(Exception):
    """uv could not do it. The message is one line; `log` is all that uv said."""

    def __init__(self, log: str) -> None:
        super().__init__(one_line(log[max(log.rfind("error:"), 0) :].removeprefix("error:"), 400))
        self.log = log


@dataclass(frozen=True)
class Release:
    label: str  # Names its folder and its columns.
    version: str | None  # Of vLLM; None for an interpreter without it.
    wheel: Path | None = None
    python: Path | None = None


class _File(msgspec.Struct):
    uploaded: datetime | None = msgspec.field(default=None, name="upload-time")


class _Package(msgspec.Struct):
    version: str
    wheels: list[_File] = []


class _Lock(msgspec.Struct):
    packages: list[_Package]


def parse_releases(arguments: Sequence[str]) -> list[Release]:
    """In the order given; plain versions alone are sorted."""
    releases = list(dict.fromkeys(release for argument in arguments for release in _parse(argument.strip())))
    if not any(release.wheel or release.python for release in releases):
        releases.sort(key=lambda release: Version(release.label))
    taken: set[str] = set()
    return [replace(release, label=unused(release.label, taken)) for release in releases]


def run_uv(*arguments: object, given: str = "") -> str:
    command = [uv.find_uv_bin(), "--color=never", "--no-progress", *map(str, arguments)]
    done = subprocess.run(command, input=given, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InstallError(done.stderr)
    return done.stdout


def newest_matching(specifiers: str) -> tuple[Version, datetime | None] | None:
    """The newest vLLM with a wheel for this machine that the index has in a range, and when it was published."""
    options = "--no-deps", "--only-binary=vllm", "--format=pylock.toml", "--quiet", "--python", sys.executable
    try:
        lock = msgspec.toml.decode(run_uv("pip", "compile", "-", *options, given=f"vllm{specifiers}"), type=_Lock)
    except (InstallError, msgspec.DecodeError):
        return None
    package = lock.packages[0]
    return Version(package.version), max((file.uploaded for file in package.wheels if file.uploaded), default=None)


def _parse(argument: str) -> Iterator[Release]:
    path = Path(os.path.abspath(os.path.expanduser(argument)))  # Not resolved: a venv's python is a link out of it.
    first, dots, last = argument.partition("..")
    if version := _version(argument):
        yield Release(str(version), str(version))
    elif dots and (oldest := _version(first)) and (newest := _version(last)):
        yield from (Release(str(each), str(each)) for each in _versions_between(*sorted([oldest, newest])))
    elif argument.endswith(".whl"):
        yield _wheel(path)
    elif (python := path / "bin" / "python" if os.path.isdir(path) else path) and os.path.isfile(python):
        installed = inspect(python).versions.get("vllm")
        yield Release(str(_version(installed or "") or "torch-only"), installed, python=python)
    else:
        raise InputError(f"{argument}: not a vLLM version, a range such as 0.16.0..0.21.0, a wheel or an interpreter")


def _version(text: str) -> Version | None:
    try:
        return Version(text.lower().removeprefix("vllm=="))
    except InvalidVersion:
        return None


def _wheel(path: Path) -> Release:
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such wheel file")
    try:
        name, version, _, _ = parse_wheel_filename(path.name)
    except (InvalidWheelFilename, InvalidVersion) as error:
        raise InputError(f"{path}: {error}") from error
    if name != "vllm":
        raise InputError(f"{path}: a wheel of {name}, not of vllm")
    return Release(str(version), str(version), wheel=path)


def _versions_between(oldest: Version, newest: Version) -> list[Version]:
    """uv lists no versions, but it honours the user's indexes, so ask it for each next older one."""
    versions: list[Version] = []
    while found := newest_matching(f">={oldest},<{versions[-1]}" if versions else f">={oldest},<={newest}"):
        versions.append(Version(found[0].public))
        if len(versions) > _MOST_IN_A_RANGE:
            raise InputError(f"{oldest}..{newest}: more than the limit of {_MOST_IN_A_RANGE} releases")
    if not versions:
        raise InputError(f"{oldest}..{newest}: the package index gave no vLLM wheel for this machine in that range")
    return versions[::-1]
