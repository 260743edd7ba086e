"""Two-layer models with seeded weights, written to disk at run time, so that an engine starts with no download."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.models import formats, tiny_layouts
from pytest_gpuconform.models.config import CONFIG_NAME
from pytest_gpuconform.models.tiny_layouts import EXPERTS, HIDDEN, VOCABULARY
from pytest_gpuconform.oracles.inputs import Seeded
from pytest_gpuconform.util.files import cache_dir, write_atomically

__all__ = ["BLOCK", "VARIANTS", "VOCABULARY", "config", "engine_settings", "seeded", "tensors", "write"]

VARIANTS = ("dense", "fp8", "fp8_block", "moe", "mla", "hybrid", "fp8_kv")
BLOCK = 128
_DEVIATION = 0.06  # Large enough that logits are far from uniform, so that a fault in any layer moves them.


def seeded(*keys: object) -> Seeded:
    """The reference outputs are fixed, so the run's seed must not reach the model or its prompts."""
    return Seeded("tiny", *keys, seed="0")


def config(variant: str) -> dict[str, Any]:
    values = tiny_layouts.QWEN3 | tiny_layouts.WITH_EXPERTS.get(variant, {})
    if variant in formats.CONFIGS:
        values["quantization_config"] = formats.CONFIGS[variant]
    return values


def engine_settings(variant: str) -> dict[str, Any]:
    """The keywords of `vllm.LLM` that a variant needs."""
    if variant == "hybrid":
        return {"enable_prefix_caching": False}  # It would tie the page size to the batch size, which is small here.
    return {"kv_cache_dtype": "fp8"} if variant == "fp8_kv" else {}


def write(variant: str) -> Path:
    """The checkpoint's folder. It is always the same one, because vLLM keys its compile cache on the path."""
    return _save(cache_dir("models", f"tiny-{variant}"), config(variant), tensors(variant))


def write_dequantized(variant: str, folder: Path) -> Path:
    """The same numbers without quantization, for transformers."""
    plain = {key: value for key, value in config(variant).items() if key != "quantization_config"}
    return _save(folder, plain, tensors(variant, dequantized=True))


def tensors(variant: str, *, dequantized: bool = False) -> dict[str, torch.Tensor]:
    found = {name: torch.tensor(values) for name, values in tiny_layouts.small_vectors(variant).items()}
    for name, shape in tiny_layouts.weights(variant):
        weight = _drawn(variant, name, shape)
        if variant in formats.CONFIGS and name.endswith("_proj"):
            found |= _quantized(name, weight, variant == "fp8_block", dequantized)
        else:
            found[f"{name}.weight"] = weight.bfloat16()
    if variant in tiny_layouts.WITH_EXPERTS:
        _pin_routing(found)
    return found


def _drawn(variant: str, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    noise = seeded(name).normal(*shape)
    if len(shape) == 1:  # A norm. Qwen3-Next adds the 1 itself, except in its gated one.
        return noise / 8 + (variant != "hybrid" or "linear_attn" in name)
    return noise / 2 if name.endswith("conv1d") else noise * _DEVIATION


def _quantized(name: str, weight: torch.Tensor, blockwise: bool, dequantized: bool) -> dict[str, torch.Tensor]:
    """Scales are powers of two, which survive vLLM's requantization, and they differ, so that a mixed-up one shows."""
    rows, columns = (BLOCK, BLOCK) if blockwise else weight.shape
    scales = 2.0 ** seeded(name, "scales").integers(-10, -7, len(weight) // rows, weight.shape[1] // columns)
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    if dequantized:
        return {f"{name}.weight": (codes.float() * spread).bfloat16()}
    if blockwise:
        return {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
    return {f"{name}.weight": codes, f"{name}.weight_scale": scales.reshape(())}


def _pin_routing(found: dict[str, torch.Tensor]) -> None:
    """Rounding could tip a close choice of experts and so fail a healthy board.

    The first hidden units therefore name each token's two experts by a wide margin. No layer writes to those units,
    and the router reads no others.
    """
    ranks = seeded("routes").uniform(VOCABULARY, EXPERTS).argsort(dim=1, stable=True)
    found["model.embed_tokens.weight"][:, :EXPERTS] = (ranks == 0) * 0.25 + (ranks == 1) * 0.125
    for name, weight in found.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight[:EXPERTS] = 0
        elif name.endswith("mlp.gate.weight"):
            layer = int(name.split(".")[2])
            weight.copy_(2 * torch.eye(EXPERTS, HIDDEN).roll(layer, 0))


def _save(folder: Path, values: dict[str, Any], weights: dict[str, torch.Tensor]) -> Path:
    from safetensors.torch import save

    write_atomically(folder / "model.safetensors", save(weights, metadata={"format": "pt"}))
    write_atomically(folder / CONFIG_NAME, json.dumps(values))
    _write_tokenizer(folder)
    return folder


def _write_tokenizer(folder: Path) -> None:
    """Token N is the word `tN`."""
    words = {"type": "WordLevel", "vocab": {f"t{token}": token for token in range(VOCABULARY)}, "unk_token": "t0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    write_atomically(folder / "tokenizer.json", json.dumps(tokenizer))
    # Without a chat template, `vllm serve` logs a traceback at start-up, which would mislead a diagnosis.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "t1"}
    write_atomically(folder / "tokenizer_config.json", json.dumps(settings))
