"""Reads a wheel. A library is inflated into a nameless temporary file, so a member's name never reaches the disk."""

import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from functools import partial
from pathlib import Path

from pytest_gpuconform.audit.cache import Slot
from pytest_gpuconform.audit.features import read_choices
from pytest_gpuconform.audit.inventory import (
    Inventory,
    Library,
    Unread,
    in_threads,
    package_of,
    sorted_out,
    stack_versions,
)
from pytest_gpuconform.audit.library import is_library_name, read_code
from pytest_gpuconform.audit.region import Malformed, require_within_limit
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.text import printable

_MAX_MEMBER_MIB = 4 << 10
_MAX_WHEEL_MIB = 32 << 10
_MAX_RATIO = 100  # Libraries deflate by less than 20 to 1.
_ANY_RATIO_BELOW = 64 << 20
_CHUNK = 1 << 20
_INSTALL_SCHEME = re.compile(r"^[^/]+\.data/(?:pure|plat)lib/")
_TORCH_PIN = re.compile(rb"^Requires-Dist: *torch *\(?(==[\w.+]+)", re.MULTILINE)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)


def read_wheel(path: Path) -> Inventory:
    slot = Slot(path, "wheel", Inventory)
    if inventory := slot.load():
        return inventory
    try:
        with zipfile.ZipFile(path) as archive:
            inventory = _read_archive(archive, path)
    except (*_ZIP_ERRORS, Malformed) as error:
        raise InputError(f"{path}: not a readable wheel: {_explained(error)}") from error
    if not inventory.unread:  # The cause may pass, as a full disk does.
        slot.save(inventory)
    return inventory


def _read_archive(archive: zipfile.ZipFile, path: Path) -> Inventory:
    members = sorted(archive.infolist(), key=lambda member: -member.file_size)
    if not members:
        raise Malformed("the archive is empty")
    if any(member.filename.endswith(".pyd") for member in members):
        raise Malformed("it is for Windows, and only Linux libraries can be audited")
    total = sum(member.file_size for member in members if _refusal(member) is None)
    _require_bounded(total, path.stat().st_size, "the archive", _MAX_WHEEL_MIB)
    libraries, unread = sorted_out(in_threads(partial(_read_member, archive), members))
    folders = {member.filename.partition("/")[0] for member in members}
    if not (libraries or unread or any(folder.endswith(".dist-info") for folder in folders)):
        raise Malformed("it has neither a .dist-info folder nor a shared library")
    return Inventory(
        kind="wheel",
        location=printable(str(path.absolute())),
        libraries=libraries,
        unread=unread,
        versions=stack_versions(folders),
        requires_torch=None if unread else _torch_pin(archive),
        choices={} if unread else read_choices(partial(_source, archive)),
    )


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Library | Unread | None:
    """Reads every member to its end, library or not, since that is what checks its CRC."""
    name = printable(_INSTALL_SCHEME.sub("", member.filename))
    package = package_of(name)
    if refusal := _refusal(member):
        return Unread(name, package, refusal)
    try:
        with archive.open(member) as stream:
            if not is_library_name(name.rpartition("/")[2]):
                while stream.read(_CHUNK):
                    pass
                return None
            with tempfile.TemporaryFile() as file:
                shutil.copyfileobj(stream, file, _CHUNK)
                file.flush()
                return Library(name, package, read_code(file, name_kernels=package == "vllm"))
    except (*_ZIP_ERRORS, Malformed) as error:
        return Unread(name, package, _explained(error))


def _refusal(member: zipfile.ZipInfo) -> str | None:
    # zipfile stops inflating at the declared size, but has no such bound for its other methods.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "compressed by a method other than deflate"
    try:
        _require_bounded(member.file_size, member.compress_size, "the member", _MAX_MEMBER_MIB)
    except Malformed as error:
        return str(error)
    return None


def _require_bounded(size: int, compressed: int, what: str, limit_mib: int) -> None:
    require_within_limit(size, what, limit_mib)
    if size > max(_ANY_RATIO_BELOW, compressed * _MAX_RATIO):
        raise Malformed(f"{what} declares {size >> 20:,} MiB, over the limit of {_MAX_RATIO} times its compressed size")


def _torch_pin(archive: zipfile.ZipFile) -> str | None:
    for name in archive.namelist():
        if name.endswith(".dist-info/METADATA") and name.count("/") == 1:
            with archive.open(name) as metadata:
                if pin := _TORCH_PIN.search(metadata.read(_CHUNK)):
                    return f"torch{pin[1].decode()}"
    return None


def _source(archive: zipfile.ZipFile, name: str) -> str:
    try:
        with archive.open(name) as file:
            return file.read(_CHUNK).decode(errors="replace")
    except KeyError:
        return ""


def _explained(error: Exception) -> str:
    if isinstance(error, Malformed):
        return str(error)
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return printable(f"truncated or corrupt ({str(error) or 'it ends early'})")
