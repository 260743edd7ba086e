"""Turns what the user typed into inventories."""

import os
import re
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_gpuconform.audit import elf
from pytest_gpuconform.audit.fetch import PIN, fetch_wheel
from pytest_gpuconform.audit.folders import read_directory, read_environment, read_library
from pytest_gpuconform.audit.inventory import STACK, Inventory
from pytest_gpuconform.audit.library import is_library_name
from pytest_gpuconform.audit.wheel import read_wheel
from pytest_gpuconform.errors import InputError

_LOOSE_REQUIREMENT = re.compile(r"(?:vllm|torch)\s*(?:[<>=~!@].*)?")


def read_sources(arguments: Sequence[str], machine: str, progress: Callable[[str], None]) -> list[Inventory]:
    """No argument means the installed environment. All are checked before the first is fetched or read."""
    if not arguments:
        return [_installed()]
    pins = {argument: _pin_of(argument) for argument in arguments}
    paths = [fetch_wheel(*pin, machine, progress) if pin else Path(argument) for argument, pin in pins.items()]
    return [inventory for path in paths for inventory in _read_path(path)]


def _installed() -> Inventory:
    inventory = read_environment()
    if not any(map(inventory.holds, STACK)):
        raise InputError(
            f"neither torch nor vLLM is installed in {inventory.location}: name a wheel, a directory or vllm==VERSION"
        )
    return inventory


def _pin_of(argument: str) -> tuple[str, str] | None:
    """None for a file or directory."""
    try:
        mode = os.stat(argument).st_mode
    except OSError as error:
        if pin := PIN.fullmatch(argument.strip()):
            return pin[1], pin[2]
        if _LOOSE_REQUIREMENT.fullmatch(argument):
            raise InputError(f"{argument}: name one release, as in vllm==0.21.0") from error
        raise InputError(f"{argument or repr(argument)}: {error.strerror}") from error
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise InputError(f"{argument}: not a regular file or a directory")
    return None


def _read_path(path: Path) -> list[Inventory]:
    try:
        if path.is_dir():
            return _read_folder(path)
        with path.open("rb") as file:
            is_library = file.read(len(elf.MAGIC)) == elf.MAGIC or is_library_name(path.name)
        return [read_library(path) if is_library else read_wheel(path)]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _read_folder(folder: Path) -> list[Inventory]:
    """Its libraries, or if it has none, its wheels, as a build's `dist` has."""
    found = [each for each in read_directory(folder) if each.libraries or each.unread or each.versions]
    if inventories := found or [read_wheel(path) for path in sorted(folder.glob("*.whl")) if path.is_file()]:
        return inventories
    raise InputError(f"{folder}: holds no shared library and no wheel")
