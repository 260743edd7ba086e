"""`vllm serve` on loopback, with the tiny model."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.device import Device
from pytest_gpuconform.errors import Mismatch, Unavailable
from pytest_gpuconform.models import tiny
from pytest_gpuconform.oracles.engine import TOP_P, Sequence
from pytest_gpuconform.stack.engine import arguments, llm, logprobs, memory
from pytest_gpuconform.stack.engine.arguments import Mode
from pytest_gpuconform.stack.probing import find
from pytest_gpuconform.util.packages import python_command

_HOST = "127.0.0.1"
_MODEL = "tiny"
_COMMAND = "vllm.entrypoints.cli.main"
_STOP_SECONDS = 60
_LEAK_CACHE_BYTES = 2 << 30  # Well above what the rest of a host does to free memory meanwhile.


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The check's own deadline bounds the wait. Unlike urllib, http.client never goes through a proxy."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with contextlib.closing(http.client.HTTPConnection(_HOST, self.port)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        # Some releases send an error with status 200.
        if response.status != http.client.OK or "error" in (answer := json.loads(text)):
            raise RuntimeError(f"vllm serve answered {path} with status {response.status}: {text[:2000]}")
        return answer

    def complete(self, prompt: list[int] | str, tokens: int, **settings: Any) -> dict[str, Any]:
        body = {"model": _MODEL, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **settings}
        choice: dict[str, Any] = self.request("/v1/completions", body)["choices"][0]
        return choice


def decode_scores(device: Device, sequences: list[Sequence]) -> torch.Tensor:
    """The decode log-probabilities of the reference's sequences, as a server with vLLM's defaults reports them."""
    with _serving(device, "compiled", llm.TINY_CACHE_BYTES) as server:
        if not device.computes:
            device.note("The server started and listed its model. A virtual board cannot finish a completion.")
            return torch.empty(0)
        scores = [score for sequence in sequences for score in _forced(server, sequence)]
        words = server.complete("t3 t4 t5", logprobs.SAMPLED_TOKENS, temperature=1.0, top_p=TOP_P)["text"].split()
    if len(words) != logprobs.SAMPLED_TOKENS:
        raise Mismatch(f"asked the server for {logprobs.SAMPLED_TOKENS} words, and got {words}")
    return torch.tensor(scores)


def confirm_memory_returns(device: Device) -> None:
    """Stops a server the way that a container runtime does."""
    if not device.computes:
        raise Unavailable("a virtual board has no memory that processes share")
    arguments.prepare_environment(device)
    find("vllm:EngineArgs")  # On an integrated GPU this process's own growth would count as lost.
    free_before = memory.free_bytes(device)
    with _serving(device, "eager", _LEAK_CACHE_BYTES) as server:
        server.complete([3, 4, 5], 2, temperature=0)
    memory.confirm_returned(device, free_before, tolerance=_LEAK_CACHE_BYTES // 2)


def _forced(server: Server, sequence: Sequence) -> list[float]:
    settings = {"temperature": 0, "allowed_token_ids": [sequence.forced], "logprobs": 1}
    choice = server.complete(sequence.prompt, len(sequence.decode), **settings)
    if choice["text"].split() != [f"t{sequence.forced}"] * len(sequence.decode):
        raise Mismatch(f"the server was allowed only the word t{sequence.forced}, and answered {choice['text']!r}")
    scores: list[float] = choice["logprobs"]["token_logprobs"]
    return scores


@contextlib.contextmanager
def _serving(device: Device, mode: Mode, cache_bytes: int) -> Iterator[Server]:
    arguments.prepare_environment(device)
    server = Server(_free_port(), secrets.token_hex())
    settings = llm.TINY_LIMITS | arguments.for_mode(device, mode) | memory.budget(device, cache_bytes=cache_bytes)
    settings = arguments.with_workaround(device, settings)
    settings |= {"host": _HOST, "port": server.port, "served_model_name": _MODEL}
    folder = tiny.write("dense")
    command = python_command(_COMMAND, "serve", folder, *as_flags(settings))
    with subprocess.Popen(command, env=os.environ | {"VLLM_API_KEY": server.key}) as process:
        try:
            _await_model(server, process)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def as_flags(settings: dict[str, Any]) -> list[str]:
    """Keywords of `vllm.LLM` as options of `vllm serve`."""
    flags = []
    for keyword, value in settings.items():
        name = keyword.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


def _await_model(server: Server, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with contextlib.suppress(ConnectionError):
            if _MODEL in [model["id"] for model in server.request("/v1/models")["data"]]:
                return
        time.sleep(0.5)
    raise RuntimeError(f"vllm serve exited with status {process.returncode} before it answered")
