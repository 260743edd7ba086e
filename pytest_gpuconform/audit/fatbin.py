"""Lists the images of a `.nv_fatbin` section from their headers, without decompressing any."""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from pytest_gpuconform.audit import elf
from pytest_gpuconform.audit.region import Malformed, Region, require_within_limit
from pytest_gpuconform.boards import Image

Compression = Literal["none", "lz4", "zstd"]

_MAGIC = 0xBA55ED50
_HEADER = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
# kind, header size, padded payload size, compressed size, ISA minor and major, arch, flags, decompressed size
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_PTX, _SASS = 1, 2
_OTHER_KINDS = frozenset({4, 8, 16, 32, 64, 128})  # Such as link-time IR, which no driver loads by itself.
_LZ4, _ZSTD, _ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x2000, 0x8000, 0x100000, 0x200000
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_LZ4_BEST_RATIO = 255
_MAX_IMAGE_MIB = 2048
_MAX_IMAGES = 200_000  # cuBLASLt has 6,000.
_PLAUSIBLE_ARCHS = range(10, 1000)
_PADDING_STEP = 1 << 16


class Entry(NamedTuple):
    image: Image
    payload: Region
    compression: Compression
    size: int  # Once decompressed.


def modules(section: Region) -> Iterator[list[Entry]]:
    """One list for each fatbin: a source file's kernels, compiled once for each target."""
    offset, images = 0, 0
    while (offset := _skip_padding(section, offset)) < section.size:
        magic, header_size, size = section.unpack(_HEADER, offset, "a fatbin header")
        if magic != _MAGIC or header_size < _HEADER.size:
            raise Malformed(f"no fatbin header at byte {offset:,} of .nv_fatbin")
        module = list(islice(_entries(section.part(offset + header_size, size, "a fatbin")), _MAX_IMAGES))
        if (images := images + max(len(module), 1)) >= _MAX_IMAGES:
            raise Malformed(f"over the limit of {_MAX_IMAGES:,} images")
        yield module
        offset += header_size + size


def _skip_padding(section: Region, offset: int) -> int:
    step = 8
    while offset < section.size:
        chunk = section.read(offset, min(step, section.size - offset), "padding")
        if rest := chunk.lstrip(b"\0"):
            return offset + len(chunk) - len(rest)
        offset, step = offset + len(chunk), _PADDING_STEP
    return offset


def _entries(fatbin: Region) -> Iterator[Entry]:
    offset = 0
    while offset < fatbin.size:
        kind, header_size, padded, packed, minor, major, arch, flags, size = fatbin.unpack(_ENTRY, offset, "an image")
        if header_size < _ENTRY.size or (kind not in (_PTX, _SASS) and kind not in _OTHER_KINDS):
            raise Malformed("an image header in a fatbin is corrupt")
        payload = fatbin.part(offset + header_size, padded, "an image")
        offset += header_size + padded
        if kind in _OTHER_KINDS:
            continue
        suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
        image = Image("ptx", arch, suffix, (major, minor)) if kind == _PTX else Image("sass", arch, suffix)
        if flags & (_ZSTD | _LZ4):
            compressed = payload.part(0, packed or padded, "a compressed image")
            yield _checked(Entry(image, compressed, "zstd" if flags & _ZSTD else "lz4", size))
        else:
            yield _checked(Entry(image, payload, "none", padded))


def _checked(entry: Entry) -> Entry:
    """What can be told without decompressing, which is all that the images of most libraries get."""
    image = entry.image
    require_within_limit(entry.size, f"an image for {image}", _MAX_IMAGE_MIB)
    if entry.compression == "zstd":
        sound = entry.payload.head(4) == _ZSTD_MAGIC
    elif entry.compression == "lz4":
        sound = entry.size <= entry.payload.size * _LZ4_BEST_RATIO
    else:
        sound = image.kind == "ptx" or entry.payload.head(4) == elf.MAGIC
    if not (sound and entry.size and image.arch in _PLAUSIBLE_ARCHS):
        raise Malformed(f"an image for {image} is corrupt")
    return entry
