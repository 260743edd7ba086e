"""Sums up the GPU code of one shared library, in a form that is small and independent of any board."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import IO

from msgspec import Struct

from pytest_gpuconform.audit import elf, fatbin
from pytest_gpuconform.audit.families import Membership, classify
from pytest_gpuconform.audit.kernels import KernelReader, Kernels
from pytest_gpuconform.audit.region import Region
from pytest_gpuconform.boards import Image

_FILE_NAME = re.compile(r"(?!\.wh\.).*\.so(?:\.\d+)*", re.DOTALL)  # ".wh." marks a deletion in a container layer.
_MACH_O = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_LINKER_SCRIPT = re.compile(rb"\s*(?:/\*|(?:INPUT|GROUP|OUTPUT_FORMAT)\s*\()")
_FEW_MODULES = 2
_RUNTIME = re.compile(rb"libcudart(?:-[0-9a-f]+)?\.so\.(\d{1,2})\b")


class Group(Struct, frozen=True):
    """Kernels with the same membership and targets. Where kernels are not named, modules with the same targets."""

    membership: Membership | None
    images: tuple[Image, ...]
    stubs: tuple[Image, ...]  # Those of the images in which the body is compiled out.
    count: int


class Code(Struct):
    machine: str | None = None
    images: list[tuple[Image, int]] = []  # With how many there are of each.
    groups: list[Group] = []
    cuda_major: int | None = None  # Of the CUDA runtime that the library links.
    rocm: bool = False


def is_library_name(name: str) -> bool:
    return ".so" in name and _FILE_NAME.fullmatch(name) is not None


def read_code(file: IO[bytes], *, name_kernels: bool) -> Code:
    """Raises `Malformed`."""
    region = Region.of_file(file)
    start = region.head(64)
    if elf.is_foreign(start) or start.startswith(_MACH_O) or _LINKER_SCRIPT.match(start):
        return Code()
    library = elf.Elf(region)
    section = library.section(b".nv_fatbin")
    if section is None:
        return Code(library.machine, rocm=library.section(b".hip_fatbin") is not None)
    modules = [module for module in fatbin.modules(section) if module]
    runtimes = [int(match[1]) for name in library.needed_libraries() if (match := _RUNTIME.match(name))]
    return Code(
        library.machine,
        images=list(Counter(entry.image for module in modules for entry in module).items()),
        groups=kernel_groups(_named(modules)) if name_kernels else _module_groups(modules),
        cuda_major=max(runtimes, default=None),
    )


def read_targets(file: IO[bytes]) -> set[Image]:
    """Leaves out modules without kernels, which the build compiles for nvcc's default target."""
    section = elf.Elf(Region.of_file(file)).section(b".nv_fatbin")
    modules = filter(KernelReader().holds_any, fatbin.modules(section) if section else ())
    return {entry.image for module in modules for entry in module}


def read_kernels(file: IO[bytes]) -> list[tuple[Image, Kernels]]:
    """What `kernel_groups` takes, for one who keeps it and sorts it into families later."""
    section = elf.Elf(Region.of_file(file)).section(b".nv_fatbin")
    return list(_named(fatbin.modules(section) if section else ()))


def in_order(images: Iterable[Image]) -> tuple[Image, ...]:
    """Distinct images: machine code, then PTX, each from the oldest target."""
    return tuple(sorted(set(images), key=lambda image: (image.kind == "ptx", image[1:3], image.ptx_isa or (0, 0))))


def _module_groups(modules: list[list[fatbin.Entry]]) -> list[Group]:
    counts = Counter(frozenset(entry.image for entry in module) for module in modules)
    if len(modules) <= _FEW_MODULES and not any(map(KernelReader().holds_any, modules)):
        return []  # cuFFT, for one, keeps its kernels elsewhere, and has only an empty module here.
    return [Group(None, in_order(images), (), count) for images, count in counts.items()]


def _named(modules: Iterable[list[fatbin.Entry]]) -> Iterator[tuple[Image, Kernels]]:
    reader = KernelReader()
    for module in modules:
        yield from reader.read(module)


def kernel_groups(named: Iterable[tuple[Image, Kernels]]) -> list[Group]:
    membership_of = functools.cache(lambda name: classify(name.decode("latin-1")))
    images: dict[bytes, set[Image]] = defaultdict(set)
    real: dict[bytes, set[Image]] = defaultdict(set)
    for image, kernels in named:
        # One small kernel among large ones of its variant is just small; compiling out hits them all.
        with_body = {None, *(membership_of(name) for name, has_body in kernels.items() if has_body)}
        for name in kernels:
            images[name].add(image)
            if membership_of(name) in with_body:
                real[name].add(image)
    counts = Counter((membership_of(name), frozenset(images[name]), frozenset(real[name])) for name in images)
    return [
        Group(membership, in_order(listed), in_order(listed - built), count)
        for (membership, listed, built), count in counts.items()
    ]
