"""What the arguments of a run name on the host. An image sees that, and nothing else."""

import argparse
import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_gpuconform.environments.mounts import Mount
from pytest_gpuconform.models import hub

_OPTIONS = ("out", "model", "serve", "baseline", "waivers")
_SIGNS_OF_A_MODEL = ("config.json", "params.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
_INSIDE_A_VALUE = re.compile(r"""[^\s"'=,{}\[\]]+""")  # As in --lora-modules name=PATH, or a JSON value.


@dataclass(frozen=True)
class Named:
    targets: list[str]
    out: Path
    other_reports: list[Path]  # Of --junitxml and --html.
    inputs: list[Mount]
    models: list[str]  # As typed.

    @property
    def needs_hub(self) -> bool:
        return any(hub.is_name(model) and not os.path.exists(model) for model in self.models)


def named_in(arguments: Sequence[str], cwd: Path) -> Named:
    """A mistake among the arguments is left for pytest to report."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _OPTIONS:
        parser.add_argument(f"--gpuconform-{name}", dest=name, nargs="?")
    parser.add_argument("--gpuconform-target", dest="targets", action="append", nargs="?", const="", default=[])
    parser.add_argument("--junitxml", "--junit-xml", "--html", dest="reports", action="append", nargs="?", default=[])
    given = parser.parse_known_args(arguments)[0]

    def absolute(path: str) -> Path:
        return Path(os.path.normpath(cwd / os.path.expanduser(path)))

    served = _after_serve(given.serve or "")
    parts = [given.model or "", *served, *(part for word in served for part in _INSIDE_A_VALUE.findall(word))]
    paths = [path for part in dict.fromkeys(filter(None, parts)) for path in _model_files(absolute(part))]
    records = [absolute(path) for path in (given.baseline, given.waivers) if path]
    paths += [path / "results.json" if os.path.isdir(path) else path for path in records]
    inputs = [mount for path in paths if os.path.exists(path) for mount in with_blobs(Mount(path, path))]
    flagged = [value for flag, value in itertools.pairwise(served) if flag == "--model"]
    models = list(filter(None, [given.model, *(flagged or served[:1])]))
    reports = [absolute(path) for path in given.reports if path]
    return Named(given.targets, absolute(given.out or "gpuconform-report"), reports, inputs, models)


def with_blobs(mount: Mount) -> list[Mount]:
    """The files of a snapshot in Hugging Face's cache are links to a folder beside it."""
    snapshots = mount.source.resolve().parent
    if snapshots.name == "snapshots" and (snapshots.parent / "blobs").is_dir():
        return [mount, Mount(snapshots.parent / "blobs", mount.target.parent.parent / "blobs")]
    return [mount]


def _after_serve(command: str) -> list[str]:
    with contextlib.suppress(ValueError):
        words = shlex.split(command)
        return words[words.index("serve") + 1 :]
    return []


def _model_files(path: Path) -> Iterator[Path]:
    """A file, or a model's folder. Never just any folder: a flag may well name the user's home."""
    if os.path.isfile(path):
        yield from (path, path.with_name("hf_quant_config.json"))
    elif any(os.path.exists(path / name) for name in _SIGNS_OF_A_MODEL):
        yield path
