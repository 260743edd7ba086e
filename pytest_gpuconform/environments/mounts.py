"""What an image may see of the host."""

from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    source: Path  # On the host.
    target: Path  # In the image.
