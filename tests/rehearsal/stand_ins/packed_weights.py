"""Marlin and Machete. No layout is written down here: each is learnt by running the wheel's own packer on indices."""

import functools
import importlib

import torch

from tests.rehearsal.stand_ins import from_wheel, stands_for

_ZERO_POINT_TILE = 64


def _codes(words, bits):
    """Each word's codes side by side, the lowest first."""
    return ((words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (2**bits - 1)).flatten(-2)


def _undone(values, shape, permute):
    """What `permute` was given, if it made `values`."""
    sources = permute(torch.arange(values.numel()).view(shape)).flatten()
    return values.flatten()[sources.argsort()].view(shape)


def _scalar_type(identity):
    return importlib.import_module("vllm.scalar_type").ScalarType.from_id(identity)


@functools.cache
def _tile_order(bits):
    return from_wheel("marlin_utils_test", "get_weight_perm")(bits)


def _to_marlin(codes, bits):
    return from_wheel("marlin_utils_test", "marlin_weights")(codes, *codes.shape, bits, _tile_order(bits))


@stands_for("_C::gptq_marlin_repack")
def repack_gptq(b_q_weight, num_bits, returned):
    returned.copy_(_to_marlin(_codes(b_q_weight.T, num_bits).T, num_bits))


@stands_for("_C::awq_marlin_repack")
def repack_awq(b_q_weight, size_k, num_bits, returned):
    per_word = 32 // num_bits
    word = from_wheel("quant_utils", "awq_pack")(torch.arange(per_word)[None], num_bits, 1, per_word)
    codes = _codes(b_q_weight, num_bits).view(-1, per_word)[:, _codes(word, num_bits)[0].argsort()]
    returned.copy_(_to_marlin(codes.view(size_k, -1), num_bits))


def _zero_points(packed, bits):
    """Their packer takes only codes, so a tile's indices go through it as two octal digits."""
    pack, index = from_wheel("marlin_utils", "marlin_zero_points"), torch.arange(_ZERO_POINT_TILE)[None]
    high, low = (_codes(pack(digit, 1, _ZERO_POINT_TILE, bits), bits)[0] for digit in (index // 8, index % 8))
    return _codes(packed, bits).view(-1, _ZERO_POINT_TILE)[:, (8 * high + low).argsort()].view(len(packed), -1)


def _marlin_product(a, packed, bias, scales, zeros, kind, n):
    k, bits, groups = a.shape[1], kind.size_bits, len(scales)
    if a.element_size() != 2 or scales.dtype != a.dtype:
        raise NotImplementedError("its stand-in takes 16-bit activations and scales")
    tile = from_wheel("marlin_utils_test", "marlin_permute_weights")
    permute_scales = from_wheel("marlin_utils", "marlin_permute_scales")
    codes = _undone(_codes(packed, bits), (k, n), lambda index: tile(index, k, n, _tile_order(bits)))
    scales = _undone(scales, (groups, n), lambda index: permute_scales(index, k, n, k // groups)).double()
    if kind.is_floating_point():
        values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        scales /= from_wheel("marlin_utils_fp8", "fp8_fused_exponent_bias_into_scales")(a.new_ones(1)).double()
    elif zeros is not None and zeros.numel():
        values = codes - _zero_points(zeros, bits).repeat_interleave(k // groups, 0)
    else:
        values = codes - kind.bias
    product = a.float() @ (values * scales.float().repeat_interleave(k // groups, 0)).to(a.dtype).float()
    return product if bias is None else product + _undone(bias, (n,), from_wheel("marlin_utils", "marlin_permute_bias"))


@stands_for("_C::marlin_gemm", unread=["c_or_none", "workspace"])
def marlin(a, b_q_weight, b_bias_or_none, b_scales, b_zeros_or_none, b_type_id, size_n, returned):
    kind = _scalar_type(b_type_id)
    returned.copy_(_marlin_product(a, b_q_weight, b_bias_or_none, b_scales, b_zeros_or_none, kind, size_n))


@stands_for("_C::machete_prepack_B")
def prepack_machete(B, returned):
    """Only Machete reads its layout, so both stand-ins keep the checkpoint's."""
    returned.copy_(B)


@stands_for("_C::machete_mm")
def machete(A, B, b_type, group_scales, group_zeros, returned):
    kind, group = _scalar_type(b_type), A.shape[1] // len(group_scales)
    weights = (_codes(B.T, kind.size_bits).T - kind.bias) * group_scales.float().repeat_interleave(group, 0)
    if group_zeros is not None:  # Already times their scales, and negated.
        weights += group_zeros.repeat_interleave(group, 0)
    returned.copy_(A.float() @ weights.to(A.dtype).float())
