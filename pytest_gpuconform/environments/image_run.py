"""One run in an image: what it is given of the host, and what is taken back from it."""

import contextlib
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_gpuconform.environments import image_board, nvidia, store
from pytest_gpuconform.environments.environment import Environment
from pytest_gpuconform.environments.mounts import Mount
from pytest_gpuconform.environments.named_paths import Named
from pytest_gpuconform.environments.programs import Say
from pytest_gpuconform.environments.sandbox import BROUGHT, Sandbox
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.reports import claim, require_writable
from pytest_gpuconform.util.files import cache_dir, write_atomically

_REPORT_SUFFIXES = (".json", ".html", ".md", ".xml")
_REDRAWN = ("matrix.html", "matrix.md", "bug-report.md")
_COPY_SECONDS, _LARGEST_REPORT = 5, 1 << 30
_NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf")
_CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
_ADDRESSES = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")


def equipped(
    environment: Environment, sandbox: Sandbox, named: Named, targets: Sequence[str], say: Say
) -> tuple[Sandbox, dict[str, str]]:
    """With the GPUs, the virtual board and the network, where the run needs them."""
    variables = dict(environment.variables)
    driver = nvidia.mounts() if any(spec == "auto" or spec.startswith("cuda") for spec in targets) else []
    if driver:
        folders = nvidia.library_folders(sandbox.root, driver)
        if len(folders) > 1:
            say("the image's cuda-compat is newer than this host's driver, and takes its place as it would in Docker")
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, [variables.get("LD_LIBRARY_PATH"), *folders]))
        variables["PATH"] += f":{nvidia.FOLDER}"
    virtual = any(spec.startswith("sim:") or (spec == "auto" and not driver) for spec in targets)
    if virtual and (library := image_board.library_for(environment, sandbox)):
        sandbox = sandbox.with_mounts([Mount(library.parent, BROUGHT / "board")])
        variables["GPUCONFORM_SIMULATOR"] = str(BROUGHT / "board" / library.name)
    if named.needs_hub and not sandbox.network and variables.get("HF_HUB_OFFLINE", "0") == "0":
        say("the model has a hub name, so the image may use this host's network")
        sandbox = replace(sandbox, network=True)
    if sandbox.network:
        files = {name: Path(os.environ[name]) for name in _CERTIFICATES if os.path.isfile(os.environ.get(name, ""))}
        sandbox = sandbox.with_mounts(Mount(path, BROUGHT / name) for name, path in files.items())
        sandbox = sandbox.with_mounts(Mount(Path(file), Path(file)) for file in _NETWORK_FILES if os.path.isfile(file))
        public = {name: os.environ[name] for name in _ADDRESSES if "@" not in os.environ.get(name, "@")}
        variables = public | {name: str(BROUGHT / name) for name in files} | variables
    # The paths of a `docker run` line are those of its own mounts.
    taken = [mount.target for mount in sandbox.mounts]
    inputs = [mount for mount in named.inputs if not any(map(mount.target.is_relative_to, taken))]
    return sandbox.with_mounts([*driver, *inputs]), variables


@contextlib.contextmanager
def reports_taken_back(sandbox: Sandbox, named: Named) -> Iterator[Sandbox]:
    """The image writes to an empty folder in place of the report folder, and only plain reports are copied out.

    In the real one it could read what else lies there, and leave links for the host to write through.
    """
    for report in named.other_reports:
        require_writable(report.parent)
    with claim(named.out), _staging() as staging:
        folder = staging / "out"
        folder.mkdir()
        kept = [mount for mount in sandbox.mounts if mount.target.parent != named.out or mount.source.is_dir()]
        for mount in set(sandbox.mounts) - set(kept):  # A baseline there is about to be replaced.
            shutil.copyfile(mount.source, folder / mount.target.name)
        outside = [report for report in named.other_reports if report.parent != named.out]
        singles = {staging / str(number): report for number, report in enumerate(outside)}
        for file in singles:
            file.touch()
        written = [Mount(folder, named.out, "write"), *(Mount(*pair, "write") for pair in singles.items())]
        copied = {path: _state(path) for path in (*folder.iterdir(), *singles)}

        def copy_out() -> None:
            names = (path for path in folder.iterdir() if path.suffix in _REPORT_SUFFIXES and path.name[0] != ".")
            reports = {path: named.out / path.name for path in names} | singles
            for path, destination in reports.items():
                if (state := _state(path)) != copied.get(path) and (data := _plain_file(path)) is not None:
                    if path.name == "results.json":  # Pages of an earlier run must not outlive its record.
                        for stale in (named.out / name for name in _REDRAWN if not (folder / name).exists()):
                            stale.unlink(missing_ok=True)
                    write_atomically(destination, data)
                    copied[path] = state

        def keep_copying() -> None:  # After SIGKILL, the folder must hold this run and not an earlier, clean one.
            while not ended.wait(_COPY_SECONDS):
                with contextlib.suppress(InputError, OSError):  # The last copy says why.
                    copy_out()

        ended, copier = threading.Event(), threading.Thread(target=keep_copying, daemon=True)
        copier.start()
        try:
            yield replace(sandbox, mounts=(*(mount for mount in kept if mount.target != named.out), *written))
        finally:
            ended.set()
            copier.join()
            copy_out()


@contextlib.contextmanager
def _staging() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(dir=cache_dir("staging")))
    try:
        yield folder
    finally:
        store.delete(folder)


def _state(path: Path) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        found = path.lstat()
        return found.st_ino, found.st_mtime_ns, found.st_size
    return None


def _plain_file(path: Path) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb", opener=_without_following) as file:
        found = os.fstat(file.fileno())
        if stat.S_ISREG(found.st_mode) and found.st_size <= _LARGEST_REPORT:
            return file.read(_LARGEST_REPORT)
    return None


def _without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
