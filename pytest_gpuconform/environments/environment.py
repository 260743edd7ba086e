"""A stack that is ready to run in."""

from dataclasses import dataclass
from pathlib import Path

from pytest_gpuconform.environments.sandbox import Sandbox


@dataclass(frozen=True)
class Environment:
    python: Path
    variables: dict[str, str]
    identity: str | None  # Changes with what is installed. None where that can change unseen.
    emulated: bool = False
    sandbox: Sandbox | None = None  # Of an image. `python` and the paths in `variables` are then inside it.
