"""An aarch64 Python that starts like any other on an x86_64 host, with no root and no binfmt_misc.

The interpreter is conda-forge's, and the C library is the cross compiler's. A launcher takes the place of each
aarch64 program, so that Python can start itself, ptxas and ninja. Compilers run natively.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from pytest_gpuconform.environments import machines, programs, qemu
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.text import one_line

_JOB = "--platform aarch64"
_SUFFIX = ".aarch64"
_LOADER = "ld-linux-aarch64.so.1"
_COMPILERS = {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++"}
_OF_THE_HOST = ("CC", "CXX", "CUDA_PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "PYTHONHOME")


class Tools(NamedTuple):
    qemu: Path
    compiler: Path
    libc: Path  # The folder.


def find_tools() -> Tools:
    emulator, compiler = (programs.require(name, _JOB) for name in ("qemu-aarch64", programs.CROSS_COMPILER))
    answer = subprocess.run([compiler, f"-print-file-name={_LOADER}"], capture_output=True, text=True).stdout.strip()
    if not os.path.isabs(answer) or not (Path(answer).parent / "crti.o").exists():
        raise InputError(f"{_JOB} needs a C library for {compiler.name}: install the package libc6-dev-arm64-cross")
    return Tools(emulator, compiler, Path(answer).resolve().parent)


def create(prefix: Path) -> None:
    """Of this Python's version. `equip` makes it start."""
    find_tools()  # Before any download.
    wanted = "python={}.{}".format(*sys.version_info)
    command = [programs.require("micromamba", f"Python for {_JOB}"), "create", "--yes", "--quiet", "--prefix", prefix]
    # It must neither run the new Python, nor list the folder among the user's environments.
    settings = {"CONDA_SUBDIR": "linux-aarch64", "MAMBA_PYC": "false"}
    settings |= {f"{tool}_REGISTER_ENVS": "false" for tool in ("CONDA", "MAMBA")}
    command += ["--override-channels", "--channel=conda-forge", wanted, "libstdcxx-ng"]
    if log := programs.run(command, env=os.environ | settings):
        raise InputError(f"cannot install {wanted} for aarch64 from conda-forge: {one_line(log[-400:], 400)}")


def equip(prefix: Path) -> None:
    """Puts a launcher in the place of each aarch64 program that has none yet."""
    connect(prefix)
    home = prefix / "emulation"
    emulate = [home / "qemu", "-L", home / "root", *qemu.OPTIONS]
    files = (Path(top, name) for top, _, names in os.walk(prefix) for name in names if ".so" not in name)
    for file in [each for each in files if each.suffix != _SUFFIX and os.access(each, os.X_OK)]:
        if not file.is_symlink() and machines.of_file(file) == "aarch64":
            qemu.put_launcher(file, [*emulate, file.rename(file.with_name(file.name + _SUFFIX))])
    for name, driver in _COMPILERS.items():
        qemu.put_launcher(prefix / "bin" / name, [home / f"aarch64-linux-gnu-{driver}"])


def connect(prefix: Path) -> None:
    """Links to what belongs to the host, and may have changed since the last run."""
    tools, cpus = find_tools(), qemu.arm_cpus()
    links = {  # qemu looks for each file under root/ first.
        "qemu": tools.qemu,
        "root/lib": tools.libc,
        "root/proc": cpus / "proc",
        "root/sys": cpus / "sys",
        "aarch64-linux-gnu-gcc": tools.compiler,
        "aarch64-linux-gnu-g++": Path(shutil.which("aarch64-linux-gnu-g++") or tools.compiler),
    }
    for name, target in links.items():
        link = prefix / "emulation" / name
        if not link.is_symlink() or link.readlink() != target:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(target)


def variables(prefix: Path, host: dict[str, str]) -> dict[str, str]:
    """Those of a machine without a CUDA toolkit: the host's is for x86_64."""
    kept = {name: value for name, value in host.items() if name not in _OF_THE_HOST}
    return kept | {"CUDA_HOME": str(prefix), "PATH": os.defpath}
