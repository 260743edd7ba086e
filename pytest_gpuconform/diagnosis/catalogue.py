"""The findings and switches of `data/`, fitted to a board and a stack."""

import functools
import shlex
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pytest_gpuconform.diagnosis.conditions import When
from pytest_gpuconform.diagnosis.facts import Facts
from pytest_gpuconform.results.record import Finding, Level, Stage

Kind = Literal["fault", "other-error", "harmless", "skip"]
UNRECOGNISED = "unrecognised"

_Data = TypeVar("_Data")
_DEFAULT_PTXAS = "/usr/local/cuda/bin/ptxas"
# The first CUDA release that compiles for each capability, under today's name for it.
_FIRST_CUDA = {89: "11.8", 90: "11.8", 100: "12.8", 103: "12.9", 107: "13.4", 110: "13.0", 120: "12.8", 121: "12.9"}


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

    @property
    def as_typed(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*variables, *map(shlex.quote, self.serve_args)])


class Step(Struct, frozen=True, forbid_unknown_fields=True):
    text: str = ""
    switch: str = ""
    when: When = When()


class Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The head of `data/findings.toml` describes the fields."""

    kind: Kind = "fault"
    cause: str
    fix: tuple[Step, ...]
    stages: tuple[Stage, ...] = ()
    level: Level = "standard"
    hides: tuple[str, ...] = ()
    follows: bool = False
    delayed: bool = False
    passing: bool = False


def load_data(name: str, shape: type[_Data]) -> _Data:
    return msgspec.toml.decode((Path(__file__).parent / "data" / name).read_bytes(), type=shape)


@functools.cache
def entries() -> dict[str, Entry]:
    return load_data("findings.toml", dict[str, Entry])


@functools.cache
def switches() -> list[Switch]:
    return load_data("switches.toml", dict[str, list[Switch]])["switch"]


def finding(code: str, facts: Facts, evidence: list[str]) -> Finding:
    """The entry of `code`, fitted to `facts`. The check of another package may bring a code of its own."""
    facts = facts.at("\n".join(evidence))
    fix = " ".join(fix_steps(code, facts))
    return Finding(code=code, cause=cause_of(code, facts), fix=fix, evidence=evidence)


def cause_of(code: str, facts: Facts) -> str:
    return _filled(_entry(code).cause, facts)


def fix_steps(code: str, facts: Facts | None) -> list[str]:
    """The sentences of a fix. Without facts, all of them, each with its condition."""
    known = facts or Facts()
    sentences = []
    for step, switch in _applicable(code, facts):
        text = f"{switch.description}: `{switch.as_typed}`." if switch else _filled(step.text, known)
        questions = step.when.open_questions(known) + (switch.when.open_questions(known) if switch else [])
        sentences.append(f"{text[:-1]} (with {'; '.join(questions)})." if questions else text)
    return sentences


def switches_for(code: str, facts: Facts) -> list[Switch]:
    """What to try, likeliest first. Of the spellings of a switch that the facts allow, the first is taken."""
    chosen: dict[str, Switch] = {}
    for _, switch in _applicable(code, facts):
        if switch and (facts.vllm or not switch.steers_engine):
            chosen.setdefault(switch.id, switch)
    return list(chosen.values())


def _entry(code: str) -> Entry:
    return entries().get(code) or entries()[UNRECOGNISED]


def _applicable(code: str, facts: Facts | None) -> Iterator[tuple[Step, Switch | None]]:
    for step in _entry(code).fix:
        if facts and not step.when.allows(facts):
            continue
        if step.text:
            yield step, None
        for switch in switches():
            if switch.id == step.switch and (facts is None or switch.when.allows(facts)):
                env = {name: _filled(value, facts or Facts()) for name, value in switch.env.items()}
                yield step, replace(switch, env=env)


def _filled(text: str, facts: Facts) -> str:
    sm = facts.sm
    first_cuda = _FIRST_CUDA.get(sm or 0)
    return Template(text).substitute(
        gpu=f"this GPU (sm_{sm})" if sm else "this GPU",
        arch=f"sm_{sm}" if sm else "this GPU's arch",
        arch_list=f"{sm // 10}.{sm % 10}{'a' if sm >= 90 else ''}" if sm else "<capability>",
        first_cuda=f"CUDA {first_cuda}" if first_cuda else "the CUDA release that introduced the GPU",
        driver=f"the driver (CUDA {facts.driver_cuda})" if facts.driver_cuda else "the driver",
        torch_cuda=f"torch's CUDA {facts.torch_cuda}" if facts.torch_cuda else "torch's CUDA release",
        missing=f" Here it lacks {facts.missing}." if facts.missing else "",
        ptxas=facts.ptxas or _DEFAULT_PTXAS,
    )
