"""Names the kernels of a fatbin's images, decompressing as little as it can."""

import re
from collections.abc import Iterator

import lz4.block
import zstandard

from pytest_gpuconform.audit.elf import SYMBOL, Elf
from pytest_gpuconform.audit.fatbin import Entry
from pytest_gpuconform.audit.region import Malformed, Region, require_within_limit
from pytest_gpuconform.boards import Image

# Mangled name -> whether it has a body. A kernel that `#if __CUDA_ARCH__` compiled out is told by its size.
Kernels = dict[bytes, bool]
_LARGEST_STUB_SASS = 1024
_LARGEST_STUB_PTX = 5000

_SMALL_IMAGE = 1 << 16  # Up to here no shortcut pays, so the whole image is read and thereby checked.
_FUNCTION = 2
_OTHER_BYTE = 5
_ENTRY_POINT = re.compile(b"[%s]" % re.escape(bytes(other for other in range(256) if other & 0x10)))
_STRING_TABLE_START = b"\0.shstrtab\0.strtab\0.symtab\0"
_PARAMETER_SECTION = b"\0.nv.constant0."  # Each kernel has one, and nothing else does.
_PTX_ENTRY = re.compile(rb"\.entry\s+([\w$]+)")


class KernelReader:
    """Keeps one zstd context for all images of a library. Not for use by two threads at once."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor()

    def read(self, module: list[Entry]) -> Iterator[tuple[Image, Kernels]]:
        assembled: dict[tuple[int, str], Kernels] = {}
        for entry in sorted(module, key=lambda entry: entry.image.kind == "ptx"):
            image = entry.image
            target = image.arch, image.suffix
            try:
                if image.kind == "sass":
                    kernels = assembled[target] = self._of_cubin(entry)
                elif target in assembled and entry.size > _SMALL_IMAGE:
                    kernels = assembled[target]  # That cubin was assembled from this very PTX.
                else:
                    kernels = _of_ptx(self._decompressed(entry))
            except (zstandard.ZstdError, lz4.block.LZ4BlockError) as error:
                raise Malformed(f"an image for {image} does not decompress") from error
            yield image, kernels

    def holds_any(self, module: list[Entry]) -> bool:
        """Without reading a large image, which cannot be empty."""
        return any(entry.size > _SMALL_IMAGE for entry in module) or any(kernels for _, kernels in self.read(module))

    def _of_cubin(self, entry: Entry) -> Kernels:
        if entry.compression == "zstd" and entry.size > _SMALL_IMAGE and (kernels := self._of_cubin_front(entry)):
            return kernels
        cubin = entry.payload if entry.compression == "none" else Region.of_bytes(self._decompressed(entry))
        return dict(_entry_points(*Elf(cubin).symbol_table()))

    def _of_cubin_front(self, entry: Entry) -> Kernels | None:
        """The section table is at a cubin's end, but ptxas writes names and symbols first, in about a tenth of it."""
        require_within_limit(entry.size, f"an image for {entry.image}")
        front = b""
        with self._zstd.stream_reader(entry.payload.whole("a compressed image")) as stream:
            while len(front) < entry.size and (more := stream.read(max(2 * _SMALL_IMAGE, len(front) // 2))):
                front += more
                if kernels := _of_front(front):
                    return kernels
        return None

    def _decompressed(self, entry: Entry) -> bytes:
        require_within_limit(entry.size, f"an image for {entry.image}")
        data = entry.payload.whole("an image")
        if entry.compression == "lz4":
            data = lz4.block.decompress(data, uncompressed_size=entry.size)
        elif entry.compression == "zstd":
            # A stream, because the one-shot call trusts the size in the frame over the one that was checked.
            with self._zstd.stream_reader(data) as stream:
                data = stream.read(entry.size + 1)
        if len(data) != entry.size:
            raise Malformed(f"an image for {entry.image} is not of the size that its header declares")
        return data


def _of_front(front: bytes) -> Kernels | None:
    """Section names, symbol names, then symbols. None unless these hold every kernel that the section names promise."""
    section_names = front.find(_STRING_TABLE_START)
    names = front.find(_STRING_TABLE_START, section_names + 1)
    names_end = front.find(bytes(SYMBOL.size), names) + 1  # The first symbol is all zeros.
    if names < 0 or not names_end:
        return None
    promised = front.count(_PARAMETER_SECTION, section_names, names)
    kernels: Kernels = {}
    try:
        for name, has_body in _entry_points(front[names_end + -names_end % 8 :], front[names:names_end]):
            kernels[name] = has_body
            if len(kernels) == promised:
                return kernels
    except Malformed:
        return None
    return None


def _entry_points(symbols: bytes, names: bytes) -> Iterator[tuple[bytes, bool]]:
    complete = len(symbols) - len(symbols) % SYMBOL.size
    unclaimed = 2 * len(names)  # Names can overlap, but not so that a small table fills the memory.
    for match in _ENTRY_POINT.finditer(symbols[_OTHER_BYTE : complete : SYMBOL.size]):
        start, info, _, _, _, size = SYMBOL.unpack_from(symbols, match.start() * SYMBOL.size)
        if info & 0xF == _FUNCTION:
            end = names.find(b"\0", start)
            unclaimed -= end - start
            if end <= start or unclaimed < 0:
                raise Malformed("the symbol table of an image is corrupt")
            yield names[start:end], size > _LARGEST_STUB_SASS


def _of_ptx(text: bytes) -> Kernels:
    if b".version" not in text:
        raise Malformed("a PTX image is not PTX")
    entries = list(_PTX_ENTRY.finditer(text))
    ends = [entry.start() for entry in entries[1:]] + [len(text)]
    return {entry[1]: _has_body(text[entry.end() : end], entry[1]) for entry, end in zip(entries, ends, strict=False)}


def _has_body(ptx: bytes, name: bytes) -> bool:
    """A kernel's long name recurs in its parameters, so that does not count; and no stub stores a result."""
    return b"st.global" in ptx or len(ptx.replace(name, b"")) > _LARGEST_STUB_PTX
