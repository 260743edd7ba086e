"""The settings of `data/switches.toml`, and which of them lead around each component of a model."""

import fnmatch
import functools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from pytest_gpuconform.diagnosis.conditions import When
from pytest_gpuconform.diagnosis.facts import Facts

_Data = TypeVar("_Data")
_CHOOSES_NOTHING = re.compile(r"^--no-|[ =](?:0|auto|false)$", re.IGNORECASE)
_CONFIG = re.compile(r"^(?:compilation|attention)config(?:passconfig)?")


class Switch(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A setting that routes around a fault."""

    id: str
    description: str
    cost: str = ""  # What the user loses.
    env: dict[str, str] = {}
    engine_args: dict[str, Any] = {}  # For vllm.LLM.
    serve_args: list[str] = []  # The same for `vllm serve`.
    steers_engine: bool = True  # It acts only through vLLM's choices, so only an engine can try it.
    when: When = When()
    unless: tuple[When, ...] = ()

    @property
    def as_typed(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*variables, *map(shlex.quote, self.serve_args)])

    def suits(self, facts: Facts) -> bool:
        in_use = self.as_typed.lower() in map(str.lower, facts.options.values())
        tried = _CONFIG.sub("", _letters(self.as_typed)) in _letters(facts.tried)
        return self.when.allows(facts) and not (in_use or tried or any(case.holds(facts) for case in self.unless))


def _letters(text: str) -> str:
    """People write one setting as a flag, as JSON and as an argument."""
    return re.sub(r"[^a-z\d]", "", text.lower())


class Route(Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    switches: tuple[str, ...] = ()
    chosen_by: tuple[str, ...] = ()
    otherwise: str = ""

    def choices(self, facts: Facts) -> Iterator[str]:
        """The user's own flags and variables that steer this component, as they were typed."""
        for pattern in self.chosen_by:
            for name in fnmatch.filter(facts.options, pattern):
                needed = facts.sparse and name == "--kv-cache-dtype"  # Its backends take few cache formats.
                if not needed and name not in facts.implied and not _CHOOSES_NOTHING.search(facts.options[name]):
                    yield facts.options[name]


class _Table(Struct, forbid_unknown_fields=True):
    route: dict[str, Route]
    switch: list[Switch]


def load_data(name: str, shape: type[_Data]) -> _Data:
    return msgspec.toml.decode((Path(__file__).parent / "data" / name).read_bytes(), type=shape)


@functools.cache
def _table() -> _Table:
    return load_data("switches.toml", _Table)


def switches() -> list[Switch]:
    return _table().switch


def routes() -> dict[str, Route]:
    return _table().route


def spellings(switch_id: str, facts: Facts | None) -> list[Switch]:
    """Those that the facts leave possible. Without facts, all."""
    return [switch for switch in switches() if switch.id == switch_id and (facts is None or switch.suits(facts))]
