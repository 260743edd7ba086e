"""Asks another interpreter what it holds, without importing any of it."""

import contextlib
import re
import subprocess
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name

from pytest_gpuconform.errors import InputError

SECONDS = 120
_OLDEST_PYTHON = (3, 10)
_PIN = re.compile(r"[a-z0-9][a-z0-9-]{0,99}==[0-9][\w.+!]{0,99}", re.ASCII)
# Parsing each package's whole metadata would take seconds under qemu.
_QUESTION = """
import sys
sys.path[:] = filter(None, sys.path)
import json, os, platform, re
from importlib import metadata, util
versions, editable = {}, []
for each in reversed(list(metadata.distributions())):
    head = (each.read_text("METADATA") or each.read_text("PKG-INFO") or "")[:4096]
    fields = dict(reversed(re.findall(r"^(Name|Version): *(\\S+)", head, re.MULTILINE)))
    if "Name" in fields:
        versions[fields["Name"]] = fields.get("Version", "0")
        editable += [fields["Name"]] * ('"editable"' in (each.read_text("direct_url.json") or ""))
print(json.dumps({
    "python": sys.version_info[:3],
    "machine": platform.machine(),
    "glibc": platform.libc_ver()[1],
    "has_vllm": bool(getattr(util.find_spec("vllm"), "origin", None)),
    "versions": versions,
    "editable": editable,
}))
"""
ARGUMENTS = ("-B", "-c", _QUESTION)


class Contents(msgspec.Struct):
    python: tuple[int, int, int]
    machine: str
    glibc: str
    has_vllm: bool
    versions: dict[str, str]  # By normalised package name.
    editable: list[str]


def inspect(python: Path, env: dict[str, str] | None = None) -> Contents:
    printed = b""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = [str(python), *ARGUMENTS]
        printed = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS
        ).stdout
    return read_answer(printed, python)


def read_answer(printed: bytes, python: object) -> Contents:
    try:
        contents = msgspec.json.decode(printed.strip().rpartition(b"\n")[2], type=Contents)
    except msgspec.DecodeError as error:
        raise InputError(f"{python}: not a working Python interpreter") from error
    if contents.python < _OLDEST_PYTHON:
        raise InputError(f"{python}: Python {contents.python[0]}.{contents.python[1]} is older than 3.10")
    versions = {canonicalize_name(name): version for name, version in sorted(contents.versions.items())}
    # These go into a requirements file, and may come from an image.
    contents.versions = {name: version for name, version in versions.items() if _PIN.fullmatch(f"{name}=={version}")}
    return contents
