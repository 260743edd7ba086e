"""Remembers what was read from a file until that file, or the code that reads it, changes."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.files import cache_dir, write_atomically

_Value = TypeVar("_Value")


class Slot(Generic[_Value]):
    """One file's place in the cache. A cache that is damaged or cannot be written only costs time."""

    def __init__(self, file: Path, purpose: str, value_type: type[_Value]) -> None:
        status = file.stat()
        identity = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        self._key = hashlib.sha256(_reader_digest() + repr(identity).encode()).digest()
        self._name = hashlib.sha256(os.fsencode(f"{purpose}:{file.absolute()}")).hexdigest()[:32]
        self._type = value_type

    def load(self) -> _Value | None:
        with contextlib.suppress(OSError, InputError, ValueError, msgspec.DecodeError):
            data = (cache_dir("audit") / self._name).read_bytes()
            if data.startswith(self._key):
                return msgspec.msgpack.decode(data[len(self._key) :], type=self._type)
        return None

    def save(self, value: _Value) -> None:
        with contextlib.suppress(InputError):
            write_atomically(cache_dir("audit") / self._name, self._key + msgspec.msgpack.encode(value))


@functools.cache
def _reader_digest() -> bytes:
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".py", ".toml"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
