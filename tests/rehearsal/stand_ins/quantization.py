"""Activations to eight bits: alone, and fused with the norm or activation before them."""

import torch

from tests.rehearsal.stand_ins import stands_for
from tests.rehearsal.stand_ins.activations import silu_and_mul
from tests.rehearsal.stand_ins.layers import rms_norm

FP8_MAX, INT8_MAX = 448.0, 127.0
_LEAST_SCALE = 1 / (FP8_MAX * 512)


def to_fp8(values, scale):
    return (values.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def _largest(values):
    return values.float().abs().amax(-1, keepdim=True)


@stands_for("_C::static_scaled_fp8_quant")
def static_fp8(result, input, scale):
    if scale.numel() > 1:
        raise NotImplementedError("its stand-in takes one scale")
    result[: len(input)] = to_fp8(input, scale.flatten())


@stands_for("_C::dynamic_scaled_fp8_quant")
def tensor_fp8(result, input, scale):
    static_fp8(result, input, scale.copy_(_largest(input).max() / FP8_MAX))


@stands_for("_C::dynamic_per_token_scaled_fp8_quant")
def token_fp8(result, input, scale):
    found = (_largest(input) / FP8_MAX).clamp_min(_LEAST_SCALE)
    result[: len(input)], scale[: len(input)] = to_fp8(input, found), found


@stands_for("_C::per_token_group_fp8_quant")
def group_fp8(input, output_q, output_s, group_size, eps, scale_ue8m0):
    groups = input.unflatten(-1, (-1, group_size))
    found = _largest(groups).clamp_min(eps) / FP8_MAX
    found = found.log2().ceil().exp2() if scale_ue8m0 else found
    output_q.copy_(to_fp8(groups, found).flatten(-2))
    output_s.copy_(found[..., 0])


@stands_for("_C::static_scaled_int8_quant")
def static_int8(result, input, scale):
    result.copy_((input.float() / scale).nan_to_num().round().clamp(-INT8_MAX - 1, INT8_MAX))


@stands_for("_C::dynamic_scaled_int8_quant")
def token_int8(result, input, scale):
    static_int8(result, input, scale.copy_(_largest(input) / INT8_MAX))


def _normed(input, residual, weight, epsilon):
    out = torch.empty_like(input)
    rms_norm(out, input if residual is None else residual.add_(input), weight, epsilon)
    return out


def gated(input):
    out = input.new_empty(*input.shape[:-1], input.shape[-1] // 2)
    silu_and_mul(out, input)
    return out


@stands_for("_C::rms_norm_static_fp8_quant", "_C::fused_add_rms_norm_static_fp8_quant")
def norm_to_static_fp8(result, input, weight, scale, epsilon, residual=None):
    static_fp8(result, _normed(input, residual, weight, epsilon), scale)


@stands_for("_C::rms_norm_dynamic_per_token_quant")
def norm_to_token_scales(result, input, weight, scale, epsilon, residual):
    quantize = token_int8 if result.dtype == torch.int8 else token_fp8
    quantize(result, _normed(input, residual, weight, epsilon), scale)


@stands_for("_C::rms_norm_per_block_quant")
def norm_to_group_scales(result, input, weight, scale, epsilon, residual, group_size):
    group_fp8(_normed(input, residual, weight, epsilon), result, scale, group_size, _LEAST_SCALE * FP8_MAX, False)


@stands_for("_C::silu_and_mul_quant")
def silu_to_static_fp8(result, input, scale):
    static_fp8(result, gated(input), scale)


@stands_for("_C::silu_and_mul_per_block_quant")
def silu_to_group_scales(out, input, scales, group_size):
    group_fp8(gated(input.float()), out, scales, group_size, _LEAST_SCALE * FP8_MAX, False)
