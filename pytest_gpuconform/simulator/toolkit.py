"""Finds what the library is built from: the CUDA release of this interpreter's torch, and headers to match."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.packages import package_folder, torch_build

_OLDEST_MAJOR = 12
_REQUIRED_HEADERS = ("cuda.h", "cudaTypedefs.h", "cuda_runtime_api.h", "driver_types.h")
_LIBRARY_HEADERS = ("cublas_api.h", "cublasLt.h", "cudnn*.h", "cusparseLt.h", "nccl.h")


class Toolkit(NamedTuple):
    major: int
    include: Path
    library_headers: tuple[Path, ...]  # Those that are installed, of the libraries whose work is accepted unjudged.

    @property
    def headers(self) -> list[Path]:
        return [*(self.include / name for name in _REQUIRED_HEADERS), *self.library_headers]


def torch_cuda_major() -> int:
    torch = package_folder("torch")
    if torch is None:
        raise InputError("a virtual board needs a CUDA build of torch, and torch is not installed")
    release = re.match(r"(\d+)\.", torch_build(torch).get("cuda", ""))
    if release is None:
        raise InputError(f"a virtual board needs a CUDA build of torch, and the one in {torch} has no CUDA")
    if int(release[1]) < _OLDEST_MAJOR:
        raise InputError(f"a virtual board needs torch for CUDA {_OLDEST_MAJOR} or later, not CUDA {release[1]}")
    return int(release[1])


def find_toolkit(major: int, sites: list[Path] | None = None) -> Toolkit:
    """The headers in the wheels under `sites` (by default, this interpreter's), or else the system's."""
    folders = _include_folders(major, sites or [Path(entry) for entry in sys.path if entry])
    include = next((folder for folder in folders if _major_of(folder) == major), None)
    if include is None:
        raise InputError(
            f"a virtual board needs the headers of CUDA {major}: install that toolkit, or set CUDA_HOME to it"
        )
    found = (next(filter(None, (sorted(f.glob(pattern)) for f in folders)), []) for pattern in _LIBRARY_HEADERS)
    return Toolkit(major, include, tuple(header for headers in found for header in headers))


def find_compiler() -> str:
    chosen = os.environ.get("CC")
    if compiler := next(filter(None, map(shutil.which, [chosen] if chosen else ["gcc", "clang", "cc"])), None):
        return compiler
    problem = f"CC names {chosen!r}, which was not found" if chosen else "none is on PATH: install gcc, or set CC"
    raise InputError(f"a virtual board needs a C compiler, and {problem}")


def _include_folders(major: int, sites: list[Path]) -> list[Path]:
    wheels = [folder for site in sites for folder in sorted(site.glob("nvidia/*/include"))]
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    homes += [Path("/usr/local/cuda"), *sorted(Path("/usr/local").glob(f"cuda-{major}*")), Path(sys.prefix)]
    system = [folder for home in homes for folder in (home / "include", *home.glob("targets/*/include"))]
    bundled = [site / "triton/backends/nvidia/include" for site in sites]
    return [folder for folder in (*wheels, *system, Path("/usr/include"), *bundled) if folder.is_dir()]


def _major_of(include: Path) -> int | None:
    if not all((include / name).is_file() for name in _REQUIRED_HEADERS):
        return None
    version = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", (include / "cuda_runtime_api.h").read_bytes())
    return int(version[1]) // 1000 if version else None
