import pytest

from pytest_gpuconform.errors import Mismatch
from pytest_gpuconform.models import checkpoint, formats
from pytest_gpuconform.oracles import packing

torch = pytest.importorskip("torch")

M, N, K = 5, 256, 512


def nibbles(words):
    """Each int32 of the last axis as eight codes, lowest first."""
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


def spread(scales):
    scales = scales.float().reshape(len(scales), -1)
    return scales.repeat_interleave(N // len(scales), 0).repeat_interleave(K // scales.shape[1], 1)


def dequantize(name, stored):
    """The weight as each format's description reads the tensors."""
    if name == "awq":
        order = torch.arange(N).reshape(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].flatten()
        codes, zeros = (nibbles(stored[key])[:, order].T for key in ("qweight", "qzeros"))
        return (codes - spread(zeros)) * spread(stored["scales"].T)
    if name == "gptq":
        return (nibbles(stored["qweight"].T) - spread(nibbles(stored["qzeros"]).T + 1)) * spread(stored["scales"].T)
    if name == "w4a16":
        return (nibbles(stored["weight_packed"]) - 8) * spread(stored["weight_scale"])
    if name == "nvfp4":
        scales = spread(stored["weight_scale"]) / stored["weight_global_scale"]
        return packing.unpack_fp4(stored["weight_packed"]) * scales
    return stored["weight"].float() * spread(stored["weight_scale"])


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("name", formats.CONFIGS)
def test_the_stored_tensors_mean_the_product_that_is_judged(name, dtype):
    layer = checkpoint.layer(formats.named(name), M, N, K, dtype)
    weight = dequantize(name, layer.tensors)
    right = (layer.x.float() @ weight.T).to(layer.x.dtype)
    assert layer.compare(right).error == 0
    dropped_tile = layer.x[:, :-128].float() @ weight[:, :-128].T
    for wrong in (right * 0, right * float("nan"), right * 1.02, right.roll(1, 1), dropped_tile):
        with pytest.raises(Mismatch):
            layer.compare(wrong)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_scales_that_fp32_rounds_do_not_fail_a_healthy_kernel(dtype):
    layer = checkpoint.layer(formats.named("fp8_block"), 67, N, K, dtype)
    weights = dequantize("fp8_block", layer.tensors)
    total = torch.zeros(67, N)
    for x, weight in zip(layer.x.float().split(128, 1), weights.split(128, 1), strict=True):
        scale = x.abs().amax(1, keepdim=True).clamp_min(1e-10) / 448
        codes = (x / scale).to(torch.float8_e4m3fn).float()
        total = (total.double() + (codes @ weight.T).double() * scale).float()  # A fused multiply-add.
    assert layer.compare(total.to(layer.x.dtype)).error == 0
