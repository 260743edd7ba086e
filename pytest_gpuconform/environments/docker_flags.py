"""Tells the options of `docker run` from its image, which takes knowing those that have no value."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from pytest_gpuconform.errors import InputError

_PROGRAMS = ("docker", "podman", "nerdctl", "nvidia-docker")
_SHORT_SWITCHES = "diPqt"
_SWITCHES = """
    detach disable-content-trust env-host help http-proxy init interactive no-healthcheck no-hosts oom-kill-disable
    privileged publish-all quiet read-only read-only-tmpfs replace rm rmi rootfs sig-proxy tls-verify tty use-api-socket
"""


class Flag(NamedTuple):
    name: str
    value: str
    span: range  # Where its words are.


def split_line(pasted: Sequence[str]) -> tuple[list[str], list[Flag], str, list[str]] | None:
    """The words before the image, the options among them, the image, and the words after it."""
    words = [word.lstrip("\r\n") for word in pasted if not word or word.strip() not in ("", "\\")]  # Continued lines.
    program = next((n for n, word in enumerate(words) if word != "sudo" and word[:1] != "-" and "=" not in word), None)
    if program is None or os.path.basename(words[program]) not in _PROGRAMS:
        return None
    position = program + 1 + (words[program + 1 : program + 2] == ["container"])
    if words[position : position + 1] != ["run"]:
        raise InputError(f"of {words[program]}'s commands, only `run` can be checked")
    flags = []
    while (position := position + 1) < len(words) and (word := words[position]).startswith("-") and word != "--":
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            takes_next = not equals and name[2:] not in _SWITCHES.split()
        else:
            letters = word[1:].lstrip(_SHORT_SWITCHES)
            name, value, takes_next = f"-{letters[:1]}", letters[1:].removeprefix("="), len(letters) == 1
        first, position = position, position + takes_next
        value = words[position] if takes_next and position < len(words) else value
        flags.append(Flag(name, value, range(first, position + 1)))
    image = position + (words[position : position + 1] == ["--"])
    if image >= len(words):
        raise InputError(f"that `{words[program]} run` line names no image")
    return words[:position], flags, words[image], words[image + 1 :]
