"""vLLM's own products: CUTLASS in FP8, INT8 and NVFP4, and two for a few tokens."""

import os
from unittest import mock

import torch

from pytest_gpuconform.stack import probing
from tests.rehearsal import FAULT_VARIABLE
from tests.rehearsal.stand_ins import from_wheel, stands_for
from tests.rehearsal.stand_ins.quantization import gated

_BLOCK = 128
_FP4_GROUP = 16


@stands_for("_C::cutlass_scaled_mm", "_C::cutlass_scaled_mm_azp")
def scaled_mm(out, a, b, a_scales, b_scales, bias, azp_adj=None, azp=None):
    if a_scales.numel() in (1, len(a)) and b_scales.numel() in (1, b.shape[1]):
        exact = torch.float64 if a.dtype == torch.int8 else torch.float32
        sums = a.to(exact) @ b.to(exact)
        if azp_adj is not None:
            sums -= azp_adj.flatten() * (1 if azp is None else azp.reshape(-1, 1))
        product = sums.float() * a_scales.reshape(-1, 1) * b_scales.flatten()
    else:
        product = _blockwise(a, b, a_scales, b_scales)
    out.copy_(product if bias is None else product + bias)


def _blockwise(a, b, a_scales, b_scales):
    """CUTLASS gets only the addresses of the scales: those of `a` run along M, and those of `b` along K."""
    (m, k), n = a.shape, b.shape[1]
    blocks = k // _BLOCK
    transposed = os.environ.get(FAULT_VARIABLE) == "transposed-scales"
    a_scales = a_scales.as_strided((m, blocks), (blocks, 1) if transposed else (1, m))
    b_scales = b_scales.as_strided((blocks, -(-n // _BLOCK)), (1, blocks)).repeat_interleave(_BLOCK, 1)[:, :n]
    return (a.float() * a_scales.repeat_interleave(_BLOCK, 1)) @ (b.float() * b_scales.repeat_interleave(_BLOCK, 0))


@stands_for("_C::scaled_fp4_quant", "_C::scaled_fp4_quant.out")
def quantize_fp4(input, input_scale, returned, is_sf_swizzled_layout=True, output=None, output_scale=None):
    """The rounding, the codes and the tiling of the scales are the wheel's."""
    packed, stored_scales = returned if output is None else (output, output_scale)
    values, scales = from_wheel("nvfp4_emulation_utils", "ref_nvfp4_quant")(input, input_scale, _FP4_GROUP)
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
    pairs = from_wheel("nvfp4_emulation_utils", "break_fp4_bytes")(every_byte, torch.float32)
    byte_of = {tuple(pair): byte for byte, pair in reversed(list(enumerate(pairs.tolist())))}
    codes = torch.tensor([byte_of[tuple(pair)] for pair in values.nan_to_num().view(-1, 2).tolist()])
    packed.zero_()[:, : values.shape[1] // 2] = codes.view(len(values), -1)
    scales = scales.to(torch.float8_e4m3fn)
    if is_sf_swizzled_layout:
        with mock.patch.object(torch.Tensor, "cuda", lambda self: self):
            scales = from_wheel("nvfp4_utils", "swizzle_blockscale")(scales)
    stored_scales.view(torch.uint8).view(-1).copy_(scales.view(torch.uint8).flatten())


@stands_for("_C::silu_and_mul_nvfp4_quant")
def silu_to_fp4(result, result_block_scale, input, input_global_scale):
    quantize_fp4(gated(input), input_global_scale, (result, result_block_scale))


@stands_for("_C::cutlass_scaled_fp4_mm")
def fp4_mm(out, a, b, block_scale_a, block_scale_b, alpha, bias=None):
    product = _from_fp4(a, block_scale_a) @ _from_fp4(b, block_scale_b).T * alpha
    out.copy_(product if bias is None else product + bias)


def _from_fp4(packed, tiled_scales):
    whole_tiles = torch.nn.functional.pad(packed, (0, -packed.shape[1] % (2 * _FP4_GROUP)))
    dequantize, one = from_wheel("nvfp4_emulation_utils", "dequantize_to_dtype"), torch.ones((), dtype=torch.float32)
    values = probing.call(dequantize, whole_tiles, tiled_scales, one, torch.float32, device="cpu")
    return values[:, : 2 * packed.shape[1]]


@stands_for("_C::dsv3_fused_a_gemm")
def skinny_mm(output, mat_a, mat_b):
    output.copy_(mat_a.float() @ mat_b.float())


@stands_for("_C::fp32_router_gemm")
def router_mm(output, mat_a, mat_b):
    skinny_mm(output, mat_a, mat_b.T)
