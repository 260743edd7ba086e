"""Bounds-checked access to part of a file, so that a gigabyte library costs only the bytes that are read."""

import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

MAX_READ_MIB = 256  # The largest image in a vLLM release is a quarter of this.


class Malformed(Exception):
    """A binary is truncated, corrupt or over a size limit. The message says how, and does not name the file."""


@dataclass(slots=True)
class Region:
    fetch: Callable[[int, int], bytes]  # (offset, size) in the whole file.
    start: int
    size: int

    @classmethod
    def of_file(cls, file: IO[bytes]) -> "Region":
        descriptor = file.fileno()
        return cls(lambda offset, size: os.pread(descriptor, size, offset), 0, os.fstat(descriptor).st_size)

    @classmethod
    def of_bytes(cls, data: bytes) -> "Region":
        return cls(lambda offset, size: data[offset : offset + size], 0, len(data))

    def part(self, offset: int, size: int, what: str) -> "Region":
        self._require(offset, size, what)
        return Region(self.fetch, self.start + offset, size)

    def read(self, offset: int, size: int, what: str) -> bytes:
        self._require(offset, size, what)
        require_within_limit(size, what)
        data = self.fetch(self.start + offset, size)
        if len(data) != size:
            raise Malformed("the file shrank while it was read")
        return data

    def head(self, size: int) -> bytes:
        """The first `size` bytes, or all if there are fewer."""
        return self.read(0, min(size, self.size), "the start")

    def whole(self, what: str) -> bytes:
        return self.read(0, self.size, what)

    def unpack(self, layout: struct.Struct, offset: int, what: str) -> tuple[Any, ...]:
        return layout.unpack(self.read(offset, layout.size, what))

    def _require(self, offset: int, size: int, what: str) -> None:
        if offset + size > self.size:
            raise Malformed(f"truncated or corrupt: {what} ends at byte {offset + size:,} of {self.size:,}")


def require_within_limit(size: int, what: str, limit_mib: int = MAX_READ_MIB) -> None:
    if size > limit_mib << 20:
        raise Malformed(f"{what} declares {size >> 20:,} MiB, over the limit of {limit_mib:,} MiB")
