"""The two host architectures, under the names that wheels, images and ELF files give them."""

import platform
from pathlib import Path

from pytest_gpuconform.errors import InputError

HOST = platform.machine()
IN_IMAGES = {"x86_64": "amd64", "aarch64": "arm64"}
_IN_ELF = {62: "x86_64", 183: "aarch64"}


def named(spelled: str) -> str | None:
    """Also takes a wheel's or Docker's spelling, as in manylinux_2_28_aarch64 or linux/arm64/v8."""
    name = spelled.strip().lower().removesuffix("/v8")
    return next((machine for machine, other in IN_IMAGES.items() if name.endswith((machine, other))), None)


def parse(option: str | None) -> str | None:
    if option is not None and named(option) is None:
        raise InputError(f"unknown platform {option!r}: use x86_64 or aarch64")
    return named(option or "")


def of_file(path: Path) -> str | None:
    """None for anything but a program or library for one of the two."""
    try:
        with path.open("rb") as file:
            header = file.read(20)
    except OSError:
        return None
    return _IN_ELF.get(int.from_bytes(header[18:], "little")) if header.startswith(b"\x7fELF") else None


def needs_emulation(machine: str) -> bool:
    if machine != HOST and (HOST, machine) != ("x86_64", "aarch64"):
        raise InputError(f"{machine} code cannot run on this {HOST} host; `gpuconform audit` reads it without running")
    return machine != HOST
