"""Builds the library once for each set of sources and headers, into the package's cache."""

import hashlib
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.simulator import stubs
from pytest_gpuconform.simulator.toolkit import Toolkit, find_compiler
from pytest_gpuconform.util.files import code_cache_dir
from pytest_gpuconform.util.packages import module_file
from pytest_gpuconform.util.text import one_line

LIBRARY = "libcuda.so.1"
# For compilers that link kernels at run time, and for programs that name NVML as a dependency.
_OTHER_NAMES = ("libcuda.so", "libcudart.so", "libnvidia-ml.so", "libnvidia-ml.so.1")
_NATIVE = Path(__file__).with_name("native")
_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-Wall", "-Wextra", "-fPIC", "-pthread"),
    *("-O1", "-foptimize-sibling-calls"),  # The dlopen in host.c relies on a tail call.
)


def build_library(toolkit: Toolkit, *, strict: bool = False, compiler: Sequence[str] = ()) -> Path:
    """The path of the library. Warnings are errors only if `strict`: a user's newer compiler may know new ones."""
    command = list(compiler) or [find_compiler()]
    nvml_bindings = module_file("pynvml")
    flags = [*_FLAGS, *(["-Werror"] if strict else [])]
    inputs = [*sorted(_NATIVE.rglob("*.[ch]")), Path(__file__), Path(stubs.__file__), *toolkit.headers]
    key = _digest(
        [*compiler, *flags, platform.machine(), *platform.libc_ver()], [*inputs, *filter(None, [nvml_bindings])]
    )
    folder = code_cache_dir("simulator") / f"cuda{toolkit.major}-{key}"
    if folder.is_dir():
        return folder / LIBRARY
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                _build_into(folder, [*command, *flags], toolkit, stubs.generate(toolkit, nvml_bindings))
    except OSError as error:
        raise InputError(f"cannot build the virtual board in {folder.parent}: {error.strerror}") from error
    return folder / LIBRARY


def _digest(words: list[str], files: list[Path]) -> str:
    digest = hashlib.sha256(" ".join(words).encode())
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _build_into(folder: Path, compiler: list[str], toolkit: Toolkit, generated: stubs.Generated) -> None:
    """The folder appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        work = Path(scratch, "library")
        work.mkdir()
        (work / "stubs.c").write_text(generated.source)
        (work / "aliases.ld").write_text(generated.linker_script)
        includes = ["-iquote", _NATIVE, "-isystem", toolkit.include, "-idirafter", _NATIVE / "fallback"]
        compile_c = [*compiler, *map(str, includes)]
        _run([*compile_c, "-O0", "-c", "stubs.c"], work, folder)  # Thousands of one-liners: not worth optimising.
        link = ["-shared", f"-Wl,-soname,{LIBRARY},-Bsymbolic,-z,defs", "-o", LIBRARY, "-ldl"]
        _run([*compile_c, *map(str, sorted(_NATIVE.glob("*.c"))), "stubs.o", "aliases.ld", *link], work, folder)
        for leftover in ("stubs.c", "stubs.o", "aliases.ld"):
            (work / leftover).unlink()
        for name in _OTHER_NAMES:
            (work / name).symlink_to(LIBRARY)
        work.rename(folder)


def _run(command: list[str], work: Path, folder: Path) -> None:
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace")
    if done.returncode:
        log = folder.with_suffix(".log")
        log.write_text(done.stderr)
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = one_line(errors[0] if errors else done.stderr or f"exit status {done.returncode}")
        raise InputError(f"the C compiler {command[0]} could not build the virtual board: {cause} (see {log})")
