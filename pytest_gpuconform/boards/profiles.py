"""Board profiles: the shipped table, those that other packages add, and stand-ins for unknown capabilities."""

import functools
import re
from importlib import metadata, resources
from typing import Literal

import msgspec

from pytest_gpuconform.boards.drivers import Version, parse_driver
from pytest_gpuconform.errors import InputError

ENTRY_POINT_GROUP = "gpuconform.boards"
_CAPABILITY = re.compile(r"(?:sm|compute)?[_-]?([1-9][0-9]?)\.?([0-9])[af]?")
_OLDEST_SM = 50
_OLDEST_DRIVER: Version = (11, 0)


class Board(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    title: str
    sm: int
    multiprocessors: int
    memory_mib: int
    shared_bytes_per_sm: int
    shared_bytes_per_block: int  # The most that a kernel can opt in to.
    threads_per_sm: int
    features: tuple[str, ...]  # Of "bf16", "fp8", "fp4", "int8" and "clusters".
    integrated: bool = False
    aliases: tuple[str, ...] = ()
    hosts: tuple[Literal["x86_64", "aarch64"], ...] = ()  # The architectures that it comes with; empty if unknown.


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    board: list[Board]


@functools.cache
def named_boards() -> tuple[Board, ...]:
    """The twelve shipped profiles, then those of installed packages."""
    boards = _read_table(__package__ or "")
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        for board in _read_table(entry_point.module):
            if any(_plain(board.name) == _plain(known.name) for known in boards):
                raise InputError(f"{entry_point.module}/boards.toml: there is already a board named {board.name!r}")
            boards.append(board)
    return tuple(boards)


def profile_of(sm: int) -> Board | None:
    return next((board for board in named_boards() if board.sm == sm), None)


def board_for(sm: int) -> Board:
    """The profile of a capability. An unknown one borrows the limits of its nearest older relative."""
    if known := profile_of(sm):
        return known
    discrete = sorted((board for board in named_boards() if not board.integrated), key=lambda board: board.sm)
    relative = next((board for board in reversed(discrete) if board.sm < sm), discrete[0])
    return msgspec.structs.replace(relative, name=f"sm_{sm}", title=f"sm_{sm}", sm=sm, aliases=())


def parse_board(text: str) -> tuple[Board, Version | None]:
    """`BOARD[@CUDA]`: a name, alias or capability in any letter case, and the newest CUDA that its driver knows."""
    name, at, cuda = text.strip().partition("@")
    driver = parse_driver(cuda)
    if at and (driver is None or driver < _OLDEST_DRIVER):
        raise InputError(
            f"{text!r}: expected a CUDA version from 11.0 or a driver from 450 after '@', as in {name}@580"
        )
    boards = named_boards()
    by_name = {_plain(alias): board for board in boards for alias in board.aliases}
    by_name |= {_plain(board.name): board for board in boards}
    if board := by_name.get(_plain(name)):
        return board, driver
    capability = _CAPABILITY.fullmatch(name.lower())
    if capability and (sm := int(capability[1] + capability[2])) >= _OLDEST_SM:
        return board_for(sm), driver
    names = ", ".join(board.name for board in boards)
    raise InputError(f"unknown board {name!r}: use one of {names}, or a capability such as sm_121")


def _plain(name: str) -> str:
    return re.sub(r"^(?:nvidia|tesla|geforce)+|[^a-z0-9]", "", re.sub(r"[\s_-]", "", name.lower()))


def _read_table(package: str) -> list[Board]:
    try:
        text = resources.files(package).joinpath("boards.toml").read_text(encoding="utf-8-sig")
        return msgspec.toml.decode(text, type=_Table).board
    except (ImportError, OSError, UnicodeError, msgspec.DecodeError) as error:
        raise InputError(f"{package}/boards.toml: {error}") from error
