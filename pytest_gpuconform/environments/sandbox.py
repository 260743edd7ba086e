"""Runs programs in an unpacked image with bubblewrap, as root of a user namespace without any capability."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_gpuconform.environments import programs
from pytest_gpuconform.environments.mounts import Mount, resolve_in
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.util.text import one_line

BROUGHT = Path("/.gpuconform")  # Where the sandbox has what the suite brings.
HOSTNAME = "gpuconform"
ISOLATION = ("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent")
_KERNEL = ("--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys")
_RESERVED = (Path("/proc"), Path("/dev"), Path("/sys"), BROUGHT)
_BIND = {"read": "--ro-bind", "write": "--bind", "device": "--dev-bind"}
_NO_NAMESPACES = ("namespace", "uid map", "gid map", "setgroups", "RTM_NEWADDR", "make / slave")


@dataclass(frozen=True)
class Sandbox:
    root: Path
    mounts: tuple[Mount, ...] = ()
    scratch: tuple[Path, ...] = ()  # Folders that take new files, which are lost at the end.
    emulator: tuple[str, ...] = ()  # What each command begins with.
    network: bool = False

    def with_mounts(self, mounts: Iterable[Mount]) -> "Sandbox":
        return replace(self, mounts=(*self.mounts, *mounts))

    @contextlib.contextmanager
    def command(
        self, words: Sequence[object], variables: Mapping[str, str], cwd: Path
    ) -> Iterator[tuple[list[str], int]]:
        """A command, and the descriptor to pass to it. Start it with no variables: the image can read bwrap's."""
        options = [*ISOLATION, "--uid", "0", "--gid", "0", *self._file_system(cwd), "--chdir", str(cwd)]
        options += ["--share-net"] if self.network else ["--hostname", HOSTNAME]
        options += [word for name, value in variables.items() for word in ("--setenv", name, value)]
        if any("\0" in option for option in options):  # It would end the word, and begin an option.
            raise InputError("a variable of the image or the command holds a zero byte")
        bwrap = programs.require("bwrap", "running an image")
        with tempfile.TemporaryFile() as file:  # Anyone on the host can read a command line.
            file.write(b"".join(os.fsencode(option) + b"\0" for option in options))
            file.seek(0)
            yield [str(bwrap), "--args", str(file.fileno()), "--", *self.emulator, *map(str, words)], file.fileno()

    def ask(self, words: Sequence[object], variables: Mapping[str, str], seconds: float) -> tuple[bytes, str]:
        """What a short command prints, and the end of its errors."""
        with self.command(words, variables, Path("/")) as (command, descriptor), _tails() as (output, errors):
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(
                    command,
                    env={},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    pass_fds=[descriptor],
                    start_new_session=True,
                    timeout=seconds,
                )
            complaint = one_line(_tail(errors, 400).decode(errors="replace"), 400)
            if complaint.startswith("bwrap: ") and any(sign in complaint for sign in _NO_NAMESPACES):
                raise InputError(
                    "running an image needs user namespaces, which this host does not allow "
                    f"({complaint}); `gpuconform audit --image` needs none"
                )
            return _tail(output, 1 << 20), complaint

    def _file_system(self, cwd: Path) -> list[str]:
        """The image cannot be changed, so a folder that gets a new entry is rebuilt in memory from its entries."""
        mounts = {self._place(mount.target): mount for mount in self.mounts}
        scratch = [self._place(folder) for folder in (*self.scratch, cwd)]
        new = [target for target, mount in mounts.items() if not self._can_cover(target, mount.source)]
        rebuilt = {*scratch, *(parent for path in (*new, *scratch) for parent in path.parents)}
        options = [*self._entries(Path("/"), rebuilt, {*mounts, *_RESERVED}), *_KERNEL]
        options += [word for folder in scratch for word in ("--dir", str(folder))]
        for target, mount in sorted(mounts.items()):
            options += [_BIND[mount.access], str(mount.source), str(target)]
        return options

    def _entries(self, folder: Path, rebuilt: set[Path], hidden: set[Path]) -> Iterator[str]:
        for entry in os.scandir(f"{self.root}{folder}"):
            inside = folder / entry.name
            if inside in hidden:
                continue
            if entry.is_symlink():  # Mounting it would follow it on the host.
                yield from ("--symlink", os.readlink(entry), str(inside))
            elif entry.is_dir() and inside in rebuilt:
                yield from ("--dir", str(inside), *self._entries(inside, rebuilt, hidden))
            elif entry.is_dir() or entry.is_file():
                yield from ("--ro-bind", entry.path, str(inside))

    def _place(self, target: Path) -> Path:
        """Without the image's links, which bwrap would follow while it still sees the host."""
        if any(map(target.is_relative_to, _RESERVED)):
            return target
        resolved = resolve_in(self.root, target)
        if any(map(resolved.is_relative_to, _RESERVED)):
            raise InputError(f"the image links {target} to {resolved}, where nothing can be mounted")
        return resolved

    def _can_cover(self, target: Path, source: Path) -> bool:
        existing = f"{self.root}{target}"
        return os.path.isdir(existing) if source.is_dir() else os.path.isfile(existing)


@contextlib.contextmanager
def _tails() -> Iterator[tuple[int, int]]:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        yield output.fileno(), errors.fileno()


def _tail(descriptor: int, size: int) -> bytes:
    return os.pread(descriptor, size, max(os.fstat(descriptor).st_size - size, 0))
