"""What qemu-user needs to run torch, for a release and for an image alike."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from pytest_gpuconform.environments import programs, store
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.targets.fingerprint import EMULATED_VARIABLE
from pytest_gpuconform.util.files import write_atomically
from pytest_gpuconform.util.text import one_line

CPUS = Path("/sys/devices/system/cpu")
# A core without SVE and pointer authentication, which qemu emulates slowly.
_CORE, _CORE_ID = "neoverse-n1", 0x414FD0C1
_CPUINFO = {
    "Features": "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp",
    "CPU implementer": hex(_CORE_ID >> 24),
    "CPU architecture": 8,
    "CPU variant": hex(_CORE_ID >> 20 & 0xF),
    "CPU part": hex(_CORE_ID >> 4 & 0xFFF),
    "CPU revision": _CORE_ID & 0xF,
}
OPTIONS = ("-cpu", _CORE, "-E", f"{EMULATED_VARIABLE}=1", "-U", "QEMU_ARGV0,QEMU_SET_ENV")
LAUNCHER = Path(__file__).with_name("launcher.c")


def put_launcher(path: Path, command: Sequence[object]) -> None:
    """Makes `path` a program that runs `command` with its arguments."""
    write_atomically(path.with_name(f"{path.name}.words"), b"".join(os.fsencode(f"{word}\0") for word in command))
    path.unlink(missing_ok=True)
    shutil.copy(_launcher(), path)


def arm_cpus() -> Path:
    """Holds proc/cpuinfo and CPUS as an Arm machine has them. torch crashes on the host's."""
    numbers = sorted(int(cpu.name.removeprefix("cpu")) for cpu in CPUS.glob("cpu[0-9]*"))
    files = {CPUS / name: (CPUS / name).read_text() for name in ("kernel_max", "online", "possible", "present")}
    files |= {CPUS / f"cpu{number}/regs/identification/midr_el1": f"{_CORE_ID:#018x}\n" for number in numbers}
    fields = "".join(f"{name}\t: {value}\n" for name, value in _CPUINFO.items())
    files[Path("/proc/cpuinfo")] = "".join(f"processor\t: {number}\n{fields}\n" for number in numbers)

    def build(folder: Path) -> None:
        for name, text in files.items():
            write_atomically(folder / name.relative_to("/"), text)

    return store.cached(f"cpus-{store.digest(files)}", build)


def _launcher() -> Path:
    def build(folder: Path) -> None:
        folder.mkdir()
        compiler = programs.require("gcc", "running aarch64 code")
        if log := programs.run([compiler, "-static", "-Os", "-s", "-o", folder / "launcher", LAUNCHER]):
            raise InputError(f"running aarch64 code needs a static C library for {compiler}: {one_line(log)}")

    return store.cached(f"launcher-{store.digest(LAUNCHER.read_bytes())}", build) / "launcher"
