"""A two-layer Qwen3 with seeded weights, written to disk at run time, so that an engine starts with no download."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.models import formats
from pytest_gpuconform.models.config import CONFIG_NAME
from pytest_gpuconform.oracles.inputs import Seeded
from pytest_gpuconform.util.files import cache_dir, write_atomically

VARIANTS = ("dense", "fp8", "fp8_block", "moe")
VOCABULARY = 1024
BLOCK = 128
_HIDDEN, _INTERMEDIATE, _LAYERS = 256, 512, 2
_HEADS, _KV_HEADS, _HEAD_SIZE = 4, 2, 128
_EXPERTS, _EXPERT_INTERMEDIATE = 8, 256
_DEVIATION = 0.06  # Large enough that logits are far from uniform, so that a fault in any layer moves them.


def seeded(*keys: object) -> Seeded:
    """The reference outputs are fixed, so the run's seed must not reach the model or its prompts."""
    return Seeded("tiny", *keys, seed="0")


def config(variant: str) -> dict[str, Any]:
    values: dict[str, Any] = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": _HIDDEN,
        "intermediate_size": _INTERMEDIATE,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_SIZE,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2048,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    if variant == "moe":
        values |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
        values |= {"num_experts": _EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": _EXPERT_INTERMEDIATE}
    if variant in formats.CONFIGS:
        values["quantization_config"] = formats.CONFIGS[variant]
    return values


def write(variant: str) -> Path:
    """The checkpoint's folder. It is always the same one, because vLLM keys its compile cache on the path."""
    return _save(cache_dir("models", f"tiny-{variant}"), config(variant), tensors(variant))


def write_dequantized(variant: str, folder: Path) -> Path:
    """The same numbers without quantization, for transformers."""
    plain = {key: value for key, value in config(variant).items() if key != "quantization_config"}
    return _save(folder, plain, tensors(variant, dequantized=True))


def tensors(variant: str, *, dequantized: bool = False) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for name, shape in _shapes(variant):
        noise = seeded(name).normal(*shape)
        weight = 1 + noise / 8 if len(shape) == 1 else noise * _DEVIATION
        if variant in formats.CONFIGS and name.endswith("_proj"):
            found |= _quantized(name, weight, variant == "fp8_block", dequantized)
        else:
            found[f"{name}.weight"] = weight.bfloat16()
    if variant == "moe":
        _pin_routing(found)
    return found


def _shapes(variant: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "model.embed_tokens", (VOCABULARY, _HIDDEN)
    for index in range(_LAYERS):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm", (_HIDDEN,)
        for part, heads in (("q", _HEADS), ("k", _KV_HEADS), ("v", _KV_HEADS)):
            yield f"{layer}.self_attn.{part}_proj", (heads * _HEAD_SIZE, _HIDDEN)
        yield f"{layer}.self_attn.q_norm", (_HEAD_SIZE,)
        yield f"{layer}.self_attn.k_norm", (_HEAD_SIZE,)
        yield f"{layer}.self_attn.o_proj", (_HIDDEN, _HEADS * _HEAD_SIZE)
        yield f"{layer}.post_attention_layernorm", (_HIDDEN,)
        mlps = {f"{layer}.mlp": _INTERMEDIATE}
        if variant == "moe":
            yield f"{layer}.mlp.gate", (_EXPERTS, _HIDDEN)
            mlps = {f"{layer}.mlp.experts.{expert}": _EXPERT_INTERMEDIATE for expert in range(_EXPERTS)}
        for mlp, width in mlps.items():
            yield f"{mlp}.gate_proj", (width, _HIDDEN)
            yield f"{mlp}.up_proj", (width, _HIDDEN)
            yield f"{mlp}.down_proj", (_HIDDEN, width)
    yield "model.norm", (_HIDDEN,)
    yield "lm_head", (VOCABULARY, _HIDDEN)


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
    ranks = seeded("routes").uniform(VOCABULARY, _EXPERTS).argsort(dim=1, stable=True)
    found["model.embed_tokens.weight"][:, :_EXPERTS] = (ranks == 0) * 0.25 + (ranks == 1) * 0.125
    for name, weight in found.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:_EXPERTS] = 0
        elif name.endswith("mlp.gate.weight"):
            layer = int(name.split(".")[2])
            weight.copy_(2 * torch.eye(_EXPERTS, _HIDDEN).roll(layer, 0))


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
