"""Checks the file of a saved image, so that a broken one gets a plain message. Extracts nothing."""

import gzip
import lzma
import os
import shutil
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zstandard

from pytest_gpuconform.environments import store
from pytest_gpuconform.environments.programs import Say
from pytest_gpuconform.errors import InputError

_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5": zstandard.open,
    b"\xfd7": lzma.open,
}
_USUAL_RATIO = 2


def uncompressed(archive: Path, spare: Path, say: Say) -> Path:
    """The archive itself, or `spare` with its contents: some releases of skopeo misread a compressed one."""
    with archive.open("rb") as file:
        opener = _OPENERS.get(file.read(2))
    if opener is None:
        return archive
    store.require_space(archive.stat().st_size * _USUAL_RATIO, "images", archive.name)
    say(f"{archive.name}: decompressing")
    try:
        with opener(archive) as packed, spare.open("wb") as plain:
            shutil.copyfileobj(packed, plain, 1 << 20)
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise InputError(f"{archive.name}: it is truncated or damaged") from error
    return spare


def transport_of(archive: Path, name: str) -> str:
    """What skopeo calls this kind of file."""
    try:
        with tarfile.open(archive, "r:") as tar:
            members = {os.path.normpath(member.name) for member in tar}
    except tarfile.TarError as error:
        raise InputError(f"{name}: {'it is truncated' if 'end of' in str(error) else 'not a tar file'}") from error
    if members.isdisjoint(("manifest.json", "index.json")):
        advice = ": unpack it, and name the folder" if "usr" in members else ", or a truncated one"
        raise InputError(f"{name}: has no manifest, so it is no archive of `docker save`{advice}")
    return "docker-archive" if "manifest.json" in members else "oci-archive"
