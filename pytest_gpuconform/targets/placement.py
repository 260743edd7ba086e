"""A target, with how to get a process onto it."""

from msgspec import Struct

from pytest_gpuconform.results.record import Target


class Obstacle(Struct):
    """Why no process can use the target."""

    message: str
    code: str | None = None  # None leaves the finding to the message.


class Peer(Struct):
    """A second GPU of the same host."""

    uuid: str
    env: dict[str, str]  # Shows both: the target as cuda:0 and this one as cuda:1.


class Placement(Struct):
    target: Target
    env: dict[str, str] = {}
    peer: Peer | None = None
    obstacle: Obstacle | None = None
