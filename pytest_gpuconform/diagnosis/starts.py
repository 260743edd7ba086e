"""Collects what a report says of how vLLM was started, and picks the start that a fault belongs to."""

import re
from collections.abc import Iterable
from typing import TypeVar

from pytest_gpuconform.diagnosis.invocation import Invocation, engine_in, logged_in, mentioned_in, typed_in
from pytest_gpuconform.diagnosis.lines import Line

_MOST_KEPT = 100
_Found = TypeVar("_Found")


class Starts:
    def __init__(self) -> None:
        self._typed = Invocation()
        self._logged: dict[int, Invocation] = {}  # By line.
        self._engines: dict[int, Invocation] = {}

    def read(self, lines: Iterable[Line], text: str) -> None:
        for line in lines:
            if len(self._logged) + len(self._engines) > _MOST_KEPT:
                break
            if line.text.startswith("non-default args") and (logged := logged_in(line.text)):
                self._logged[line.number] = logged
            elif line.text.startswith("Initializing a") and "with config" in line.text:
                self._engines[line.number] = engine_in(line.text)
        if not self._typed.model and re.search(r"vllm[ ./]|VLLM_|NCCL_|PYTORCH_|LLM\(|EngineArgs\(", text):
            typed = typed_in(text)
            typed.env = self._typed.env | typed.env
            self._typed = typed if typed.model or not self._typed.flags else self._typed

    def before(self, line: int | None, named_model: str | None, prose: str) -> Invocation:
        """vLLM's own account of its arguments is trusted over a pasted command, and that over sentences."""
        logged, engine = _latest(self._logged, line), _latest(self._engines, line) or Invocation()
        source = logged or self._typed
        mentioned = Invocation() if self._typed.flags else mentioned_in(prose)
        flags = source.flags if logged or source.flags or engine.model else mentioned.flags
        start = Invocation(flags=dict(flags), env=mentioned.env | self._typed.env)
        for model in (source.model, engine.model, self._typed.model, named_model):
            start.set_model(model)
        for name, values in engine.flags.items():
            given = any(flag.partition(".")[0] == name for flag in start.flags)
            if not given and not (name == "--max-model-len" and source.model):
                start.set_flag(name, values)
        if logged and "--kv-cache-dtype" not in logged.flags:
            start.implied = ("--kv-cache-dtype",)
        return start


def _latest(by_line: dict[int, _Found], line: int | None) -> _Found | None:
    earlier = [number for number in by_line if line is None or number <= line]
    return by_line[max(earlier, default=min(by_line))] if by_line else None
