"""What was found in one wheel, directory or environment, before any board is considered."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from msgspec import Struct

from pytest_gpuconform.audit.features import Choices
from pytest_gpuconform.audit.library import Code

STACK = ("torch", "vllm")
SITE_FOLDERS = ("site-packages", "dist-packages")
Kind = Literal["wheel", "directory", "environment", "library"]

_DIST_INFO = re.compile(r"(torch|vllm)-([0-9][^-]*)\.dist-info", re.IGNORECASE)
_LOOSE_VLLM_LIBRARY = re.compile(r"(?:_(?:moe_)?C(?:_stable_libtorch)?|_vllm_fa\d_C)\.abi3\.so")
_MAX_THREADS = 4  # Each may hold one decompressed image.
_Item = TypeVar("_Item")
_Found = TypeVar("_Found")


class Library(Struct):
    path: str  # From the folder that holds its package, as in a wheel.
    package: str
    code: Code


class Unread(Struct):
    path: str
    package: str
    reason: str


class Inventory(Struct, kw_only=True):
    kind: Kind
    location: str
    libraries: list[Library]
    unread: list[Unread]
    versions: dict[str, str] = {}  # Of torch and vLLM, where they are present and say so.
    requires_torch: str | None = None
    choices: Choices = {}  # How this vLLM picks its kernels.

    def of(self, package: str) -> list[Library]:
        return [library for library in self.libraries if library.package == package]

    def holds(self, package: str) -> bool:
        return package in self.versions or bool(self.of(package)) or self.is_damaged(package)

    def is_damaged(self, package: str) -> bool:
        return any(entry.package == package for entry in self.unread)


def package_of(path: str, *, in_package: bool = True) -> str:
    """The top folder of a Python package. NVIDIA's libraries, vendored ones and the system's go by their file name."""
    *folders, name = path.split("/")
    if folders and in_package and folders[0] != "nvidia" and not folders[0].endswith(".libs"):
        return folders[0]
    if name.startswith("libtorch_cuda"):
        return "torch"
    if not folders and _LOOSE_VLLM_LIBRARY.fullmatch(name):
        return "vllm"
    return re.split(r"[._-]" if name.startswith("lib") else r"\.", name)[0] or name


def stack_versions(folder_names: Iterable[str]) -> dict[str, str]:
    return {match[1].lower(): match[2] for name in sorted(folder_names) if (match := _DIST_INFO.fullmatch(name))}


def in_threads(read: Callable[[_Item], _Found], items: Sequence[_Item]) -> list[_Found]:
    """For work that decompresses, which releases the interpreter lock."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(read, items))


def sorted_out(found: Iterable[Library | Unread | None]) -> tuple[list[Library], list[Unread]]:
    entries = sorted(filter(None, found), key=lambda entry: entry.path)
    libraries = [entry for entry in entries if isinstance(entry, Library)]
    return libraries, [entry for entry in entries if isinstance(entry, Unread)]
