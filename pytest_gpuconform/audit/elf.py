"""The little of 64-bit ELF that host libraries and cubins need.

A general parser takes milliseconds for each file, and an environment holds thousands of libraries and cubins.
"""

import struct
from typing import NamedTuple

from pytest_gpuconform.audit.region import Malformed, Region

MAGIC = b"\x7fELF"
SYMBOL = struct.Struct("<IBBHQQ")  # name, info, other, section, value, size

# class, byte order, machine; then the section table's offset, entry size, count and index of names
_HEADER = struct.Struct("<4xBB12xH20xQ10xHHH")
_SECTION = struct.Struct("<II16xQQI20x")
_DYNAMIC = struct.Struct("<qQ")
_SYMTAB, _DYNAMIC_SECTION, _NOBITS = 2, 6, 8
_NEEDED = 1
_MACHINES = {62: "x86_64", 183: "aarch64", 21: "ppc64le"}
_ESCAPE = 0xFFFF  # The real index is in section 0.
_FOREIGN = (MAGIC + b"\x01\x01", MAGIC + b"\x01\x02", MAGIC + b"\x02\x02")
_LONGEST_FILE_NAME = 256


class _Section(NamedTuple):
    name: int
    type: int
    offset: int
    size: int
    link: int


def is_foreign(start: bytes) -> bool:
    """32-bit or big-endian ELF, for which there is no CUDA."""
    return start.startswith(_FOREIGN)


class Elf:
    def __init__(self, file: Region) -> None:
        if file.head(len(MAGIC)) != MAGIC:
            raise Malformed("not an ELF file" if file.size else "the file is empty")
        bits, byte_order, machine, offset, entry_size, count, names = file.unpack(_HEADER, 0, "the ELF header")
        if (bits, byte_order) != (2, 1):
            raise Malformed("the ELF header is corrupt")
        if not offset or entry_size != _SECTION.size:
            raise Malformed("the ELF file has no usable section table")
        first = _Section(*file.unpack(_SECTION, offset, "the section table"))
        table = file.read(offset, (count or first.size) * _SECTION.size, "the section table")
        self.machine = _MACHINES.get(machine)
        self._file = file
        self._sections = [_Section(*fields) for fields in _SECTION.iter_unpack(table)]
        self._names_index = first.link if names == _ESCAPE else names

    def section(self, name: bytes) -> Region | None:
        names = self._linked(self._names_index).whole("the section names")
        if any(section.name >= len(names) for section in self._sections):
            raise Malformed("the section names are corrupt")
        for section in self._sections:
            if section.type != _NOBITS and names.startswith(name + b"\0", section.name):
                return self._contents(section)
        return None

    def symbol_table(self) -> tuple[bytes, bytes]:
        """Packed `SYMBOL` records, and the strings that they point into."""
        for section in self._sections:
            if section.type == _SYMTAB:
                return self._contents(section).whole("the symbols"), self._linked(section.link).whole("the names")
        raise Malformed("an image has no symbol table")

    def needed_libraries(self) -> list[bytes]:
        needed = []
        for section in (section for section in self._sections if section.type == _DYNAMIC_SECTION):
            table, strings = self._contents(section).whole("the dynamic section"), self._linked(section.link)
            for tag, offset in _DYNAMIC.iter_unpack(table[: len(table) - len(table) % _DYNAMIC.size]):
                if tag == _NEEDED and offset < strings.size:
                    name = strings.read(offset, min(_LONGEST_FILE_NAME, strings.size - offset), "a library name")
                    needed.append(name.partition(b"\0")[0])
        return needed

    def _linked(self, index: int) -> Region:
        if not 0 < index < len(self._sections):
            raise Malformed("the section table is corrupt")
        return self._contents(self._sections[index])

    def _contents(self, section: _Section) -> Region:
        return self._file.part(section.offset, section.size, "a section")
