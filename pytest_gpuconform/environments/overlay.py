"""This package and what it depends on, in folders that are laid over a stack without changing it."""

import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import pytest_gpuconform
from pytest_gpuconform.environments.interpreters import Contents
from pytest_gpuconform.environments.programs import Say
from pytest_gpuconform.environments.releases import NEWEST_GLIBC_MINOR, run_uv
from pytest_gpuconform.environments.store import cached, digest

PACKAGE = Path(pytest_gpuconform.__file__).resolve().parent
_DISTRIBUTION = "pytest-gpuconform"
_OLDEST_GLIBC_MINOR, _EVERY_MINOR_FROM = 17, 31  # uv knows 17, 28, and each from 31 on.


def this_package() -> Path:
    """A link to the running code, which is on no index and may have come from a checkout, a wheel or git."""
    distribution = metadata.distribution(_DISTRIBUTION)
    records = {name: distribution.read_text(name) or "" for name in ("METADATA", "entry_points.txt")}

    def build(folder: Path) -> None:
        info = folder / f"{PACKAGE.name}-{distribution.version}.dist-info"
        info.mkdir(parents=True)
        for name, text in records.items():
            (info / name).write_text(text, encoding="utf-8")
        (folder / PACKAGE.name).symlink_to(PACKAGE)

    return cached(f"package-{digest(PACKAGE, records)}", build)


def dependencies(contents: Contents, say: Say) -> tuple[Path, Path]:
    """Only what the stack lacks: newer copies of what it has too old, and then what it does not have at all."""
    installed = contents.versions

    def satisfied(need: Requirement) -> bool:
        version = installed.get(canonicalize_name(need.name))
        return version is not None and need.specifier.contains(version, prereleases=True)

    wanted = [f"{need.name}{need.specifier}" for need in _requirements(contents) if not satisfied(need)]
    python = ["--python", sys.executable, "--python-version={}.{}".format(*contents.python), "--only-binary=:all:"]
    python.append(f"--python-platform={contents.machine}-{_wheel_tag(contents.glibc)}")

    def build(folder: Path) -> None:
        for part in ("newer", "absent"):
            (folder / part).mkdir(parents=True)
        if not wanted:
            return
        pins = folder / "pins.txt"
        have = [f"{name}=={version}" for name, version in installed.items()]
        pins.write_text("\n".join(have))  # uv keeps the pins of its output file wherever it can.
        run_uv("pip", "compile", "-", *python, "--no-header", "--no-annotate", "-o", pins, given="\n".join(wanted))
        lacking = [pin for pin in pins.read_text().split() if pin not in have]
        newer = [pin for pin in lacking if pin.partition("==")[0] in installed]
        if newer:
            say(f"the suite needs {', '.join(newer)}, and uses them in place of the stack's own")
        for part, chosen in (("newer", newer), ("absent", [pin for pin in lacking if pin not in newer])):
            if chosen:
                run_uv("pip", "install", *python, "--target", folder / part, "--no-deps", *chosen)

    folder = cached(f"dependencies-{digest(python, installed, wanted)}", build)
    return folder / "newer", folder / "absent"


def _wheel_tag(glibc: str) -> str:
    if not (version := re.fullmatch(r"2\.(\d{1,3})", glibc)):
        return "unknown-linux-musl"
    minor = min(int(version[1]), NEWEST_GLIBC_MINOR)
    return f"manylinux_2_{minor if minor >= _EVERY_MINOR_FROM else 28 if minor >= 28 else _OLDEST_GLIBC_MINOR}"


def _requirements(contents: Contents) -> Iterator[Requirement]:
    version = ".".join(map(str, contents.python))
    setting = {"python_version": version.rpartition(".")[0], "python_full_version": version, "extra": ""}
    for need in map(Requirement, metadata.requires(_DISTRIBUTION) or []):
        if need.name != "uv" and (need.marker is None or need.marker.evaluate(setting)):  # uv only makes stacks.
            yield need
