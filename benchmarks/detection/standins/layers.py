"""Norms, activations, rotary embedding, cache writes and quantization on the CPU, with the adapters' signatures."""

from __future__ import annotations

import torch

from pytest_gpuconform.oracles.layers import EPSILON

_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}
FP8_MAX, INT8_MAX = 448.0, 127.0


def rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    rows = x.float()
    return out.copy_((rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(x.dtype) * weight)


def fused_add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return rms_norm(x, residual.add_(x), weight, epsilon)


def gated_activation(name: str, out: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return out.copy_(_ACTIVATIONS[name](gate.float()).to(x.dtype) * up)


def rotary_embedding(
    qkv: torch.Tensor, heads: int, kv_heads: int, positions: torch.Tensor, cos_sin: torch.Tensor, neox: bool
) -> torch.Tensor:
    turned = qkv[:, : heads + kv_heads, : cos_sin.shape[1]]
    x, y = turned.chunk(2, -1) if neox else (turned[..., ::2], turned[..., 1::2])
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    x[:], y[:] = x * cos - y * sin, y * cos + x * sin
    return qkv


def write_cache(cache: torch.Tensor, new: torch.Tensor, slots: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    rows, real = cache.float(), slots >= 0
    rows.flatten(1, 2)[:, slots[real]] = (new[real].float() / scales[:, None, None]).transpose(0, 1)
    return cache.copy_(rows.clamp(-FP8_MAX, FP8_MAX))


def quantize_fp8(x: torch.Tensor, scale: torch.Tensor | None, per_token: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if scale is None:
        scale = (x.abs().amax(-1, keepdim=True) if per_token else x.abs().max()[None]).float() / FP8_MAX
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale


def quantize_int8(x: torch.Tensor, scale: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    if scale is None:
        scale = x.abs().amax(-1, keepdim=True).float() / INT8_MAX
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale


def _in_groups(x: torch.Tensor, scale: torch.Tensor | None, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = quantize_fp8(x.reshape(-1, width), scale, per_token=True)
    return values.view(x.shape), scales


def norm_to_fp8(x, residual, weight, scale, scaling) -> tuple[torch.Tensor, torch.Tensor]:
    normed = rms_norm(torch.empty_like(x), x if residual is None else residual.add_(x), weight, EPSILON)
    return _in_groups(normed, scale, 128 if scaling == "group" else x.shape[1])


def silu_to_fp8(x: torch.Tensor, scale: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    return _in_groups(gated_activation("silu", x.new_empty(len(x), x.shape[1] // 2), x), scale, 128)


def activation(name: str, out: torch.Tensor, x: torch.Tensor, parameters: tuple[float, ...]) -> torch.Tensor:
    left, right = (x[:, ::2], x[:, 1::2]) if name == "swigluoai_and_mul" else x.chunk(2, -1)
    if name in ("silu_and_mul_with_clamp", "swigluoai_and_mul"):
        left, right = left.clamp(max=parameters[-1]), right.clamp(-parameters[-1], parameters[-1])
    results = {
        "gelu_new": lambda: _ACTIVATIONS["gelu_tanh"](x),
        "gelu_fast": lambda: _ACTIVATIONS["gelu_tanh"](x),
        "gelu_quick": lambda: x * (1.702 * x.float()).sigmoid(),
        "relu_squared": lambda: x.clamp(min=0) ** 2,
        "mul_and_silu": lambda: left * _ACTIVATIONS["silu"](right),
        "fatrelu_and_mul": lambda: left * (left > parameters[0]) * right,
        "silu_and_mul_with_clamp": lambda: _ACTIVATIONS["silu"](left) * right,
        "swigluoai_and_mul": lambda: left * (parameters[0] * left.float()).sigmoid() * (right.float() + 1),
    }
    return out.copy_(results[name]())


def penalize_repeats(logits, in_prompt, in_output, penalties) -> torch.Tensor:
    scaled = logits * torch.where(logits > 0, 1 / penalties[:, None], penalties[:, None])
    return torch.where(in_prompt | in_output, scaled, logits)


def top_keys(phase: str, out: torch.Tensor, scores: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    for row, (values, length) in enumerate(zip(scores, lengths.tolist(), strict=True)):
        out[row] = values[:length].argsort(descending=True)[: out.shape[1]]
    return out
