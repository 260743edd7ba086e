"""A session of processes that cannot outlive the run."""

import contextlib
import fcntl
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

_F_SETSIG = 10
_EXIT_SECONDS = 60  # A driver can take this long to give back a large context.
_COMPILER = re.compile(
    rb"(?:^|/)(?:cc1|cc1plus|cicc|clang(?:\+\+)?|cudafe\+\+|fatbinary|nvcc|nvlink|ptxas(?:-blackwell)?)(?:\.\w+)?\0"
)
_DRIVERS_COMPILER = b"/libnvidia-ptxjitcompiler.so"


class ProcessGroup:
    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: Path,
        output: BinaryIO | None,
        pass_fds: Sequence[int],
    ) -> None:
        # Only this process holds the lifeline's write end. When it dies, however it dies, the kernel kills the group.
        watched, self._lifeline = os.pipe()
        self.leader = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(*pass_fds, watched),
            start_new_session=True,
        )
        fcntl.fcntl(watched, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(watched, fcntl.F_SETOWN, -self.leader.pid)
        fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        os.close(watched)
        self._memory_use: dict[int, tuple[bytes, bytes]] = {}

    def is_compiling(self) -> bool:
        """Whether a member is a compiler, under qemu too, or has had the driver compile PTX since the last call."""
        before, self._memory_use = self._memory_use, dict(self._members())
        # The driver compiles inside the process. That keeps taking memory, as waiting for a kernel does not.
        return any(
            _COMPILER.search(_read(pid, "cmdline"))
            or (before.get(pid, use) != use and _DRIVERS_COMPILER in _read(pid, "maps"))
            for pid, use in self._memory_use.items()
        )

    def kill(self) -> None:
        """Returns once every member is gone, so that the GPU's memory is free for the next process."""
        os.close(self._lifeline)
        give_up = time.monotonic() + _EXIT_SECONDS
        while (members := list(self._members())) and time.monotonic() < give_up:
            for pid, _ in members:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.leader.wait(max(give_up - time.monotonic(), 0))

    def _members(self) -> Iterator[tuple[int, tuple[bytes, bytes]]]:
        """Each with its page faults and resident size. By session, since ninja gives each compiler its own group."""
        # Under qemu, /proc itself is the folder that holds the emulated cpuinfo.
        for pid in map(int, filter(str.isdigit, os.listdir("/proc/self/.."))):
            fields = _read(pid, "stat").rpartition(b") ")[2].split()
            # A dead main thread shows as a zombie while the others still hold the GPU.
            if fields and int(fields[3]) == self.leader.pid and (fields[0] != b"Z" or int(fields[17]) > 1):
                yield pid, (fields[7], fields[21])


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # It has just exited.
        return b""
