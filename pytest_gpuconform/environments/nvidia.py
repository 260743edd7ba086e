"""Gives an image the host's GPUs: the devices, libraries and tools that NVIDIA's container toolkit passes in."""

import glob
import os
import re
import shutil
import subprocess
from pathlib import Path

from pytest_gpuconform.environments import machines
from pytest_gpuconform.environments.mounts import Mount, on_host
from pytest_gpuconform.environments.sandbox import BROUGHT

FOLDER = BROUGHT / "driver"
_COMPAT = "/usr/local/cuda/compat"
_DEVICES = ("/dev/nvidia*", "/dev/dxg")  # The second is WSL's.
_WSL_DRIVERS = Path("/usr/lib/wsl/drivers")
_JETSON_LISTS = "/etc/nvidia-container-runtime/host-files-for-container.d/*.csv"
# Those of the toolkit's capabilities `compute` and `utility`.
_LIBRARY = re.compile(
    r"^\s*(lib(?:cuda|cudadebugger|dxcore|nvidia-(?:allocator|cfg|compiler|fatbinaryloader|gpucomp|ml|nscq|nvvm\d*"
    r"|opencl|pkcs11[\w-]*|ptxjitcompiler|tileiras))\.so[.\d]*) .*=> (.+)$",
    re.MULTILINE,
)
_BRANCH = re.compile(r"libcuda\.so\.(\d{3,})\.")


def mounts() -> list[Mount]:
    """Empty on a host without a driver."""
    libraries = _libraries()
    if "libcuda.so.1" not in libraries:
        return []
    # A driver makes some of its devices only when first used, which no process in the sandbox may do.
    if modprobe := shutil.which("nvidia-modprobe"):
        subprocess.run([modprobe, "--unified-memory", "--create-nvidia-device-file=0"], capture_output=True)
    files = {"libcuda.so": libraries["libcuda.so.1"], **{path.name: path for path in libraries.values()}, **libraries}
    if tool := shutil.which("nvidia-smi"):
        files["nvidia-smi"] = Path(tool)
    found = [Mount(path, FOLDER / name) for name, path in files.items()]
    found += [Mount(Path(path), Path(path), "device") for pattern in _DEVICES for path in glob.glob(pattern)]
    return [*found, *_jetson_mounts(), *([Mount(_WSL_DRIVERS, _WSL_DRIVERS)] if _WSL_DRIVERS.is_dir() else [])]


def library_folders(root: Path, passed: list[Mount]) -> list[str]:
    """The image's `cuda-compat` comes first where it is of a newer driver branch than the host's."""
    host = _branch([mount.source.name for mount in passed])
    own = _branch([path.name for path in on_host(root, _COMPAT).glob("libcuda.so.*")])
    return [_COMPAT] * (0 < host < own) + [str(FOLDER)]


def _branch(names: list[str]) -> int:
    return max((int(match[1]) for match in map(_BRANCH.match, names) if match), default=0)


def _libraries() -> dict[str, Path]:
    """By the name that programs ask for. The loader's cache lists the preferred copy first, and 32-bit ones too."""
    ldconfig = shutil.which("ldconfig", path=f"{os.environ.get('PATH', '')}:/sbin:/usr/sbin")
    listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True).stdout if ldconfig else ""
    listed = ((name, Path(path).resolve()) for name, path in reversed(_LIBRARY.findall(listing)))
    return {
        name: path for name, path in listed if machines.of_file(path) == machines.HOST and "stubs" not in path.parts
    }


def _jetson_mounts() -> list[Mount]:
    """Jetsons list their driver's files, in lines of `KIND, PATH`. Libraries go where the loader will look."""
    found = []
    for line in (line for file in sorted(glob.glob(_JETSON_LISTS)) for line in Path(file).read_text().splitlines()):
        kind, _, pattern = (part.strip() for part in line.partition(","))
        for path in map(Path, filter(os.path.exists, glob.glob(pattern) if kind.isalpha() else ())):
            found.append(Mount(path, path, "device" if kind == "dev" else "read"))
            found += [Mount(path, FOLDER / path.name)] * (".so" in path.name)
    return found
