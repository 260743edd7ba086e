"""Asks another interpreter what it holds, without importing any of it."""

import subprocess
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name

from pytest_gpuconform.errors import InputError

_SECONDS = 120
_OLDEST_PYTHON = (3, 10)
_QUESTION = """
import sys
sys.path[:] = filter(None, sys.path)
import json
from importlib import metadata
found = {each.metadata["Name"]: each for each in reversed(list(metadata.distributions())) if each.metadata["Name"]}
print(json.dumps({
    "python": sys.version_info[:3],
    "versions": {name: each.version or "0" for name, each in found.items()},
    "editable": [name for name, each in found.items() if '"editable"' in (each.read_text("direct_url.json") or "")],
}))
"""


class Contents(msgspec.Struct):
    python: tuple[int, int, int]
    versions: dict[str, str]  # By normalised package name.
    editable: list[str]


def inspect(python: Path, env: dict[str, str] | None = None) -> Contents:
    try:
        command = [str(python), "-B", "-c", _QUESTION]
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
        contents = msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=Contents)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        raise InputError(f"{python}: not a working Python interpreter") from error
    if contents.python < _OLDEST_PYTHON:
        raise InputError(f"{python}: Python {contents.python[0]}.{contents.python[1]} is older than 3.10")
    contents.versions = {canonicalize_name(name): version for name, version in sorted(contents.versions.items())}
    return contents
