"""The environment of a release: a cached one for a version or a wheel, or the user's own."""

import os
import sys
from datetime import timedelta
from pathlib import Path

from pytest_gpuconform.environments import arm_python, machines, overlay, store
from pytest_gpuconform.environments.environment import Environment
from pytest_gpuconform.environments.interpreters import inspect
from pytest_gpuconform.environments.programs import Say
from pytest_gpuconform.environments.releases import InstallError, Package, Release, newest_matching, resolve, run_uv
from pytest_gpuconform.errors import InputError

_GRACE = timedelta(days=14)  # Fixes to a release's dependencies come soon after it.
_UNPACKED = 2.2  # Times the size of the wheels.
_USUAL_TORCH_BYTES = 4_000_000_000  # With its CUDA libraries, for an index that gives no sizes.


def prepare(release: Release, *, newest_dependencies: bool, say: Say) -> Environment:
    variables = dict(os.environ)
    emulated = machines.needs_emulation(release.machine)
    python = release.python or install(release, newest_dependencies=newest_dependencies, say=say)
    if release.python is None:
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):  # They are meant for the user's own environment.
            variables.pop(name, None)
    if emulated:
        variables = arm_python.variables(python.parent.parent, variables)
    contents = inspect(python, variables)
    laid_over = [overlay.this_package(), *overlay.dependencies(contents, say)]
    for name, first in (("PYTHONPATH", laid_over), ("PATH", [python.parent])):
        variables[name] = os.pathsep.join(filter(None, [*map(str, first), variables.get(name)]))
    editable = not {"vllm", "torch", "triton"}.isdisjoint(contents.editable)
    return Environment(python, variables, None if editable else store.digest(python, contents), emulated)


def install(release: Release, *, newest_dependencies: bool, say: Say) -> Path:
    """The interpreter of the environment that holds this version or wheel."""
    stat = release.wheel.stat() if release.wheel else None
    source = (release.wheel, stat.st_size, stat.st_mtime_ns) if stat else None
    requirement = str(release.wheel or f"vllm=={release.version}")
    emulated = machines.needs_emulation(release.machine)

    def build(folder: Path) -> store.Label:
        say(f"{release.label}: installing for {release.machine} into {folder}")
        packages = resolve(release.wheel.as_uri() if release.wheel else requirement, release.machine)
        _require_cuda_torch(release, packages)
        if emulated:
            arm_python.create(folder)
            arm_python.equip(folder)
        else:
            run_uv("venv", "--no-project", "--python", sys.executable, folder)
        # Without a wheel, uv would start a build of vLLM that takes hours.
        command = ["pip", "install", "--python", str(folder / "bin" / "python"), "--only-binary=vllm", requirement]
        found = None if newest_dependencies else newest_matching(f"=={release.version}", release.machine)
        cutoff = [f"--exclude-newer={(found[1] + _GRACE).isoformat()}"] if found and found[1] else []
        try:
            _install([*command, *cutoff], packages, release, say)
        except InstallError as error:
            if not cutoff or error.in_download:  # Another try must end with the same packages.
                raise
            say(f"{release.label}: the dependencies of its own time do not install; trying the newest")
            _install(command, packages, release, say)
        if emulated:
            arm_python.equip(folder)
        return store.Label(requirement, release.machine)

    key = store.digest(
        sys.version_info[:2] if emulated else (sys.base_prefix, sys.version), source, newest_dependencies
    )
    folder = store.cached(f"vllm-{release.version}-{release.machine}-{key}", build)
    if emulated:
        arm_python.connect(folder)
    return folder / "bin" / "python"


def _install(command: list[str], packages: list[Package], release: Release, say: Say) -> None:
    size = sum(package.size or _USUAL_TORCH_BYTES * (package.name == "torch") for package in packages)
    try:
        store.require_space(int(size * _UNPACKED), "releases", f"vLLM {release.version}")
    except InputError as shortage:
        try:
            run_uv(*command, "--offline")  # What is in uv's cache is linked, and takes no space.
        except InstallError:
            raise shortage from None
    else:
        run_uv(*command, say=lambda line: say(f"{release.label}: {line}"))


def _require_cuda_torch(release: Release, packages: list[Package]) -> None:
    torch = next((package.version for package in packages if package.name == "torch"), None)
    has_cuda = "+cu" in (torch or "") or any(package.name.startswith("nvidia-cuda-runtime") for package in packages)
    if release.machine == "aarch64" and torch and not has_cuda:
        raise InputError(
            f"the package index has no CUDA build of torch {torch} for aarch64, which vLLM {release.version} needs: "
            f"read its kernels with `gpuconform audit vllm=={release.version} --platform aarch64`, "
            "or run an image of it with --image"
        )
