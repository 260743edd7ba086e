"""Rewrites reference_outputs/ with transformers on the CPU. Run it as a module, with or without names of variants."""

from __future__ import annotations

import functools
import hashlib
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.models import tiny
from pytest_gpuconform.oracles.engine import Reference, Sequence, reference_path, rms
from pytest_gpuconform.oracles.inputs import dtype_of
from pytest_gpuconform.util.files import write_atomically

# A ragged batch. With the decoded tokens, each sequence crosses the edge of a 16-token KV page.
_PROMPT_LENGTHS = (96, 45, 15, 3)
_DECODED = 16


def load(variant: str, dtype: str, attention: str = "eager") -> Any:
    """The tiny model in transformers. Below FP32, an FP8 variant rounds its activations as vLLM's kernels do."""
    from transformers import AttentionInterface, AutoModelForCausalLM

    if variant == "fp8_kv" and dtype != "fp32":
        name = f"{attention}_over_fp8"
        AttentionInterface.register(name, functools.partial(_attend_in_fp8, only_cache=attention != "eager"))
        attention = name
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = tiny.write_dequantized(variant, Path(folder))
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype_of(dtype), attn_implementation=attention)
    if variant in ("fp8", "fp8_block") and dtype != "fp32":
        group = tiny.BLOCK if variant == "fp8_block" else None
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                module.register_forward_pre_hook(lambda _, inputs: _through_fp8(inputs[0], group))
    return model


def score(model: Any, sequences: list[Sequence]) -> list[Sequence]:
    """The same sequences with this model's log-probabilities."""
    scored = []
    for sequence in sequences:
        tokens = torch.tensor(sequence.prompt + [sequence.forced] * _DECODED)
        with torch.inference_mode():
            logprobs = model(tokens[None]).logits[0, :-1].float().log_softmax(dim=-1)
        values = [round(value, 5) for value in logprobs.gather(1, tokens[1:, None])[:, 0].tolist()]
        scored.append(Sequence(sequence.prompt, sequence.forced, values[:-_DECODED], values[-_DECODED:]))
    return scored


def compute(variant: str) -> Reference:
    drawn = (tiny.seeded("prompt", size).integers(0, tiny.VOCABULARY, size + 1).tolist() for size in _PROMPT_LENGTHS)
    exact = score(load(variant, "fp32"), [Sequence(tokens[:-1], tokens[-1], [], []) for tokens in drawn])
    errors = {dtype: _flat(score(load(variant, dtype), exact)) - _flat(exact) for dtype in ("bf16", "fp16")}
    return Reference(_digest(variant), {dtype: float(f"{rms(error):.2g}") for dtype, error in errors.items()}, exact)


def _through_fp8(values: torch.Tensor, group: int | None) -> torch.Tensor:
    grouped = values.float().reshape(-1, group or values.shape[-1])
    scale = grouped.abs().amax(dim=1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return ((grouped / scale).to(torch.float8_e4m3fn).float() * scale).reshape(values.shape).to(values.dtype)


def _attend_in_fp8(
    _module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *_: Any,
    only_cache: bool,
    scaling: float,
    **__: Any,
) -> tuple[torch.Tensor, None]:
    """With an FP8 cache, the coarsest of vLLM's kernels also round the queries and the softmax's weights."""

    def rounded(values: torch.Tensor, applies: bool = True) -> torch.Tensor:
        return (values.to(torch.float8_e4m3fn) if applies else values).float()

    k, v = (rounded(part).repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    scores = rounded(q, not only_cache) @ k.mT * scaling
    scores += torch.full(scores.shape[-2:], float("-inf")).triu(1)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    out = rounded(weights, not only_cache) @ v / weights.sum(-1, keepdim=True)
    return out.transpose(1, 2).to(q.dtype), None


def _flat(sequences: list[Sequence]) -> torch.Tensor:
    return torch.tensor([value for sequence in sequences for value in sequence.prefill + sequence.decode])


def _digest(variant: str) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tiny.tensors(variant).items()):
        digest.update(name.encode() + tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def main() -> None:
    for variant in sys.argv[1:] or tiny.VARIANTS:
        text = msgspec.json.format(msgspec.json.encode(compute(variant))).decode()
        one_line_a_list = re.sub(r"\[[-\d.,\s]+\]", lambda numbers: "".join(numbers[0].split()), text)
        write_atomically(reference_path(variant), one_line_a_list + "\n")
        print(reference_path(variant))


if __name__ == "__main__":
    main()
