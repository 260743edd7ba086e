"""Paths of the host and paths of an image."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_gpuconform.errors import InputError

_MOST_LINKS = 40  # As in Linux.


class Mount(NamedTuple):
    source: Path  # On the host.
    target: Path  # In the image.
    access: Literal["read", "write", "device"] = "read"


def resolve_in(root: Path, path: Path | str) -> Path:
    """`realpath` as a process in the image would see it."""
    resolved, remaining, links = Path("/"), str(path).split("/"), 0
    while remaining:
        name = remaining.pop(0)
        step = resolved.parent if name == ".." else resolved / name
        if step == resolved or not os.path.islink(f"{root}{step}"):
            resolved = step
            continue
        if (links := links + 1) > _MOST_LINKS:
            raise InputError(f"the image's links at {path} form a loop")
        destination = os.readlink(f"{root}{step}")
        remaining[:0] = destination.split("/")
        resolved = Path("/") if destination.startswith("/") else resolved
    return resolved


def on_host(root: Path, path: Path | str) -> Path:
    """Where a file of the image lies. Its links never lead to the host's files."""
    return root / resolve_in(root, path).relative_to("/")
