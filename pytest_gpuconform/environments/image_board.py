"""Builds the virtual board for an image that has no compiler: by the host's, from the image's headers and libc."""

import os
from pathlib import Path

import msgspec

from pytest_gpuconform.environments import interpreters, machines, programs
from pytest_gpuconform.environments.environment import Environment
from pytest_gpuconform.environments.mounts import on_host
from pytest_gpuconform.environments.sandbox import BROUGHT, ISOLATION, Sandbox
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.simulator import build
from pytest_gpuconform.simulator.toolkit import Toolkit

_QUESTION = """
import json
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.simulator import toolkit
try:
    print(json.dumps(toolkit.find_toolkit(toolkit.torch_cuda_major()), default=str))
except InputError:
    pass
"""
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_C_LIBRARIES = ("libc.so.6", "libdl.so.2", "libpthread.so.0")
_HEADER = Path(__file__).with_name("in_image") / "older_libc.h"


def library_for(environment: Environment, sandbox: Sandbox) -> Path | None:
    """None where the run builds its own, or will say why its torch can have none."""
    root, search = sandbox.root, environment.variables["PATH"].split(":")
    own = (on_host(root, f"{folder}/{name}") for folder in search for name in ("gcc", "clang", "cc"))
    if any(map(os.path.isfile, own)) and os.path.isfile(on_host(root, "/usr/include/stdio.h")):
        return None
    printed, _ = sandbox.ask([environment.python, "-c", _QUESTION], environment.variables, interpreters.SECONDS)
    try:
        major, include, others = msgspec.json.decode(
            printed.strip().rpartition(b"\n")[2], type=tuple[int, str, list[str]]
        )
    except msgspec.DecodeError:
        return None
    toolkit = Toolkit(major, on_host(root, include), tuple(on_host(root, header) for header in others))
    if not all(os.path.isfile(header) and not os.path.islink(header) for header in toolkit.headers):
        raise InputError(
            f"a virtual board needs CUDA's headers, and those in the image's {include} are not plain files"
        )
    name = programs.CROSS_COMPILER if environment.emulated else "gcc"
    compiler = programs.require(name, "a virtual board in an image without a C compiler")
    machine = "aarch64" if environment.emulated else machines.HOST
    return build.build_library(toolkit, compiler=_confined(compiler, toolkit.include, _c_libraries(root, machine)))


def _confined(compiler: Path, include: Path, libraries: dict[str, Path]) -> list[str]:
    """The image's headers could include any file that the compiler sees, and the image reads what comes out."""
    own = (compiler.resolve().parent, *(compiler.resolve().parents[1] / name for name in ("lib", "libexec")))
    seen = dict.fromkeys(map(str, (*_SYSTEM, *own, Path(build.__file__).parent, _HEADER, include)))
    command = [str(programs.require("bwrap", "running an image")), *ISOLATION, "--dev", "/dev", "--tmpfs", "/tmp"]
    command += [word for path in seen for word in ("--ro-bind-try", path, path)]
    command += [word for name, path in libraries.items() for word in ("--ro-bind", str(path), f"{BROUGHT}/{name}")]
    # The image's libc comes first, so that the symbols get its versions.
    link = ",".join(["-Wl", "--no-as-needed", *(f"{BROUGHT}/{name}" for name in libraries)])
    run = ["--bind", ".", f"{BROUGHT}/build", "--chdir", f"{BROUGHT}/build", str(compiler.resolve())]
    return [*command, *run, link, "-include", str(_HEADER)]


def _c_libraries(root: Path, machine: str) -> dict[str, Path]:
    folders = ("/lib", "/usr/lib", "/lib64", "/usr/lib64", *(f"{top}/lib/{machine}-linux-gnu" for top in ("", "/usr")))
    found = ((name, on_host(root, f"{folder}/{name}")) for folder in folders for name in _C_LIBRARIES)
    return {name: path for name, path in found if os.path.isfile(path) and machines.of_file(path) == machine}
