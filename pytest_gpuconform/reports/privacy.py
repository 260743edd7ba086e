"""Takes user names and host names, beside secrets, out of text that is meant for a public bug tracker."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path

from pytest_gpuconform.util.secrets import redact

_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s"',;&]+)"""
_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (
            r"(?i)(?<=://)(REDACTED@)?(?!REDACTED@|(?:[\w-]{1,30}\.){0,2}(?:github\.com|nvidia\.com|pytorch\.org|vllm\.ai"
            r"|huggingface\.co|flashinfer\.ai)(?![\w.-])|localhost\b|127\.0\.0\.1)(?:[\w.-]+|\[[0-9a-f:]+\])",
            r"\1HOST",
        ),
        (r"(?<![\w.+-])[A-Za-z_][\w.+-]{1,63}@(?!HOST\b)[A-Za-z][\w.-]+", "USER@HOST"),
        (r"(/(?:home\d?|[Uu]sers?|homes|scratch|u)/|pytest-of-|torchinductor_)[^/\s:'\"]+", r"\1USER"),
        (r"(?i)(\b(?:user(?:name)?|logname)['\"]?(?:=|: ))" + _VALUE, r"\1USER"),
        (r"(?i)((?:\bhost(?:name)?|master_addr|host_ip|node_?name)['\"]?(?:=|: ))" + _VALUE, r"\1HOST"),
        (r"(?<![\w.-])[\w.-]{1,100}(?=:\d+:\d+ \[\d+\] )", "HOST"),  # NCCL starts its lines with the host.
        (r"(?<![\w./-])[\w-]{1,63}(?:\.[\w-]{1,63}){0,6}\.(?:internal|local|lan|corp|intranet)\b(?![.(\w])", "HOST"),
        # Only with a port: CUDA libraries have four-part versions too.
        (rf"(?<![\w.])(?!127\.|0\.){_OCTET}(?:\.{_OCTET}){{3}}(?=:\d|<\d)", "HOST"),
        (r"\b(GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", r"\1-UUID"),
    )
]
_HOME_OWNER = re.compile(r"/(?:home\d?|Users|homes)/([\w.-]+)")
# Accounts and machines with these names identify nobody, and the words are all over a log.
_COMMON_WORDS = frozenset(
    {"root", "user", "localhost", "local", "vllm", "torch", "cuda", "nvidia", "gpu", "cpu", "sim", "test", "python"}
)


class Scrubber:
    """Works by pattern, since a record may come from another machine, and by the names that are known here."""

    def __init__(self, hosts: Iterable[str], text: str) -> None:
        """`text` is searched for home folders, whose owners are then removed wherever they appear."""
        users = {*_local_users(), *_HOME_OWNER.findall(text)}
        machines = {socket.gethostname()}
        for host in hosts:
            user, _, machine = host.rpartition("@")
            users.add(user)
            machines.add(machine)
        machines |= {machine.partition(".")[0] for machine in machines if not machine[:1].isdigit()}
        names = dict.fromkeys(users, "USER") | dict.fromkeys(machines, "HOST")
        self._names = [
            (re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", re.IGNORECASE), names[name])
            for name in sorted(names, key=len, reverse=True)
            if len(name) > 1 and name.lower() not in _COMMON_WORDS
        ]
        home = os.path.expanduser("~").rstrip("/")
        self._home = re.compile(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])" if home else "(?!)")

    def __call__(self, text: str) -> str:
        text = self._home.sub("/home/USER", redact(text))
        for pattern, replacement in _RULES + self._names:
            text = pattern.sub(replacement, text)
        return text


def _local_users() -> set[str]:
    users = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")}
    with contextlib.suppress(KeyError, OSError, RuntimeError):  # A container's user may have no account.
        users |= {getpass.getuser(), Path.home().name}
    return users
