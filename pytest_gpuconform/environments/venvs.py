"""A cached environment for each release, and this package laid over it without changing it."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import pytest_gpuconform
from pytest_gpuconform.environments.interpreters import Contents, inspect
from pytest_gpuconform.environments.releases import InstallError, Release, newest_matching, run_uv
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.files import cache_dir

_CACHE = "releases"
_DISTRIBUTION = "pytest-gpuconform"
_GRACE = timedelta(days=14)  # Fixes to a release's dependencies come soon after it.
_FINISHED = ".finished"


@dataclass(frozen=True)
class Environment:
    python: Path
    variables: dict[str, str]
    identity: str | None  # Changes with what is installed. None if the stack is editable, and can change unseen.


def prepare(release: Release, *, newest_dependencies: bool, say: Callable[[str], None]) -> Environment:
    variables = dict(os.environ)
    if release.python is None:
        variables.pop("PYTHONPATH", None)  # It is meant for the user's own environment.
    python = release.python or install(release, newest_dependencies=newest_dependencies, say=say)
    contents = inspect(python, variables)
    overlay = [_this_package(), *_missing_dependencies(python, contents)]
    for name, first in (("PYTHONPATH", overlay), ("PATH", [python.parent])):
        variables[name] = os.pathsep.join(filter(None, [*map(str, first), variables.get(name)]))
    editable = not {"vllm", "torch", "triton"}.isdisjoint(contents.editable)
    return Environment(python, variables, None if editable else digest(python, contents))


def install(release: Release, *, newest_dependencies: bool, say: Callable[[str], None]) -> Path:
    """The interpreter of the environment that holds this version or wheel."""
    stat = release.wheel.stat() if release.wheel else None
    source = (release.wheel, stat.st_size, stat.st_mtime_ns) if stat else None

    def build(folder: Path) -> None:
        say(f"{release.label}: installing into {folder}")
        run_uv("venv", "--no-project", "--python", sys.executable, folder)
        # Without a wheel, uv would start a build of vLLM that takes hours.
        command = ["pip", "install", "--python", folder / "bin" / "python", "--only-binary=vllm"]
        command.append(release.wheel or f"vllm=={release.version}")
        found = None if newest_dependencies else newest_matching(f"=={release.version}")
        if found and found[1]:
            try:
                run_uv(*command, f"--exclude-newer={(found[1] + _GRACE).isoformat()}")
                return
            except InstallError:
                say(f"{release.label}: the dependencies of its own time do not install; trying the newest")
        run_uv(*command)

    key = digest(sys.base_prefix, sys.version, source, newest_dependencies)
    return _cached(f"vllm-{release.version}-{key}", build) / "bin" / "python"


def clear_cache() -> Path:
    folder = cache_dir(_CACHE)
    try:
        shutil.rmtree(folder)
    except OSError as error:
        raise InputError(f"cannot clear {folder}: {error.strerror}") from error
    return folder


def _this_package() -> Path:
    """A link to the running code, which is on no index and may have come from a checkout, a wheel or git."""
    package = Path(pytest_gpuconform.__file__).resolve().parent
    distribution = metadata.distribution(_DISTRIBUTION)
    records = {name: distribution.read_text(name) or "" for name in ("METADATA", "entry_points.txt")}

    def build(folder: Path) -> None:
        info = folder / f"{package.name}-{distribution.version}.dist-info"
        info.mkdir(parents=True)
        for name, text in records.items():
            (info / name).write_text(text, encoding="utf-8")
        (folder / package.name).symlink_to(package)

    return _cached(f"package-{digest(package, records)}", build)


def _missing_dependencies(python: Path, contents: Contents) -> list[Path]:
    """A folder with only what the interpreter lacks, so that nothing which serves the stack is shadowed."""
    required = list(_requirements(contents))
    installed = contents.versions

    def satisfied(need: Requirement) -> bool:
        version = installed.get(canonicalize_name(need.name))
        return version is not None and need.specifier.contains(version, prereleases=True)

    if all(map(satisfied, required)):
        return []

    def build(folder: Path) -> None:
        folder.mkdir()
        pins = folder / "pins.txt"
        have = [f"{name}=={version}" for name, version in installed.items()]
        pins.write_text("\n".join(have))  # uv keeps the pins of its output file wherever it can.
        wanted = "\n".join(f"{need.name}{need.specifier}" for need in required if not satisfied(need))
        run_uv("pip", "compile", "-", "--python", python, "--no-header", "--no-annotate", "-o", pins, given=wanted)
        lacking = [pin for pin in pins.read_text().split() if pin not in have]
        run_uv("pip", "install", "--python", python, "--target", folder, "--no-deps", *lacking)

    return [_cached(f"dependencies-{digest(python, contents, *map(str, required))}", build)]


def _requirements(contents: Contents) -> Iterator[Requirement]:
    version = ".".join(map(str, contents.python))
    setting = {"python_version": version.rpartition(".")[0], "python_full_version": version, "extra": ""}
    for need in map(Requirement, metadata.requires(_DISTRIBUTION) or []):
        if need.name != "uv" and (need.marker is None or need.marker.evaluate(setting)):  # Only `track` uses uv.
            yield need


def _cached(name: str, build: Callable[[Path], None]) -> Path:
    """A folder that is built once. One whose build was cut off is built again."""
    folder = cache_dir(_CACHE) / name
    with FileLock(folder.with_name(f"{name}.lock")):
        if not (folder / _FINISHED).exists():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                build(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / _FINISHED).touch()
    return folder


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()[:12]
