"""Keeps the few megabytes of a wheel that the index is made from, so that no wheel is fetched twice.

An extract has kernels by name, not by family: a change of `families.toml` needs no download.
"""

import contextlib
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from datetime import date
from email.parser import HeaderParser
from pathlib import Path

import msgspec
import zstandard
from packaging.requirements import Requirement

from pytest_gpuconform.audit.fetch import download
from pytest_gpuconform.audit.kernels import Kernels
from pytest_gpuconform.audit.library import Code, read_code, read_kernels
from pytest_gpuconform.audit.region import Malformed
from pytest_gpuconform.boards import Image
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.files import cache_dir, write_atomically

_FORMAT = "1"  # Names the cache's folder. Raise it when an extract gains something.
_LIBRARY = re.compile(r"vllm/(?!third_party/).*\.so|torch/lib/libtorch_cuda\.so")
_SOURCE = re.compile(r"vllm/(?!third_party/).*\.py|torch/version\.py|triton/backends/nvidia/compiler\.py")
_PTXAS = re.compile(r"triton/backends/nvidia/bin/(ptxas[\w-]*)")
_PTXAS_TEXT = re.compile(rb"sm_\d{2,3}[af]?(?=\0)"), re.compile(rb"tools, release \d+\.\d+")


class Extract(msgspec.Struct, kw_only=True):
    file: str
    built: date
    requires: list[str] = []
    requires_python: str = ""
    code: dict[str, Code] = {}  # By path, with modules for groups.
    kernels: dict[str, list[tuple[Image, Kernels]]] = {}  # By path, for vLLM's libraries.
    sources: dict[str, str] = {}
    ptxas: dict[str, list[str]] = {}  # By program: the texts in it that name a target or its release.

    def pinned(self, name: str, machine: str) -> str | None:
        """The version of a package that this wheel installs on a Linux host, if it names one."""
        host = {"platform_machine": machine, "platform_system": "Linux", "sys_platform": "linux", "extra": ""}
        for requirement in map(Requirement, self.requires):
            if requirement.name == name and (not requirement.marker or requirement.marker.evaluate(host)):
                return next((each.version for each in requirement.specifier if each.operator in ("==", "~=")), None)
        return None


def extract_of(name: str, version: str, machine: str, progress: Callable[[str], None]) -> Extract:
    """From the cache, or else from the wheel, which is deleted as soon as it is read."""
    folder = cache_dir("index", _FORMAT)
    kept = folder / f"{name}-{version}-{machine}.zst"
    with contextlib.suppress(OSError, zstandard.ZstdError, msgspec.DecodeError):
        return msgspec.msgpack.decode(zstandard.decompress(kept.read_bytes()), type=Extract)
    progress(f"reading {name} {version} for {machine}")
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
        # With `==`, pip would prefer a local build such as 2.13.0+cpu that the user's settings offer.
        wheel = download(f"{name}==={version}", machine, Path(partial), lambda line: None)
        extract = read_extract(wheel)
    write_atomically(kept, zstandard.compress(msgspec.msgpack.encode(extract)))
    return extract


def read_extract(wheel: Path) -> Extract:
    try:
        with zipfile.ZipFile(wheel) as archive:
            extract = Extract(file=wheel.name, built=date(*max(each.date_time for each in archive.infolist())[:3]))
            for path in archive.namelist():
                _take(archive, path, extract)
    except (OSError, zipfile.BadZipFile, Malformed) as error:
        raise InputError(f"{wheel.name}: not a readable wheel: {error}") from error
    return extract


def _take(archive: zipfile.ZipFile, path: str, extract: Extract) -> None:
    if re.fullmatch(r"[^/]+\.dist-info/METADATA", path):
        headers = HeaderParser().parsestr(archive.read(path).decode())
        extract.requires = headers.get_all("Requires-Dist", [])
        extract.requires_python = headers.get("Requires-Python", "")
    elif _SOURCE.fullmatch(path):
        extract.sources[path] = archive.read(path).decode(errors="replace")
    elif program := _PTXAS.fullmatch(path):
        data = archive.read(path)
        extract.ptxas[program[1]] = sorted({text.decode() for pattern in _PTXAS_TEXT for text in pattern.findall(data)})
    elif _LIBRARY.fullmatch(path):
        with archive.open(path) as stream, tempfile.TemporaryFile() as file:
            shutil.copyfileobj(stream, file, 1 << 20)
            file.flush()
            code = extract.code[path] = read_code(file, name_kernels=False)
            if code.images and path.startswith("vllm/"):
                extract.kernels[path] = read_kernels(file)
