import pytest

from pytest_gpuconform.errors import Mismatch
from pytest_gpuconform.oracles import layers, packing, quantization

torch = pytest.importorskip("torch")
F = torch.nn.functional

DTYPES = ["fp16", "bf16", "fp32"]


def assert_discriminates(compare, right, *wrong):
    """Accepts `right`; rejects `wrong`, zeros, NaN and a dropped last row."""
    measured = compare(right)
    assert measured.error <= measured.bound
    values = right.float()
    for result in (*wrong, values * 0, values * torch.nan, torch.cat([values[:-1], values[-1:] * 0])):
        with pytest.raises(Mismatch):
            compare(result)


def norm(x, weight, epsilon=layers.EPSILON, squares_in=torch.float32, width=None):
    variance = x[:, :width].to(squares_in).square().float().sum(-1, keepdim=True) / x.shape[1]
    return (x.float() * (variance + epsilon).rsqrt()).to(weight.dtype) * weight


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm(dtype):
    problem = layers.rms_norm(7, 769, dtype)
    x, weight, total = problem.x, problem.weight, problem.x + problem.residual
    right = norm(x, weight)
    faults = [norm(x, weight, epsilon=0), norm(x, weight, squares_in=torch.float16), norm(x, weight, width=736)]
    assert_discriminates(problem.compare, right, right * 1.02, norm(x, weight**0), *faults)
    assert_discriminates(problem.compare_fused, norm(total, weight), right)
    assert_discriminates(problem.compare_sum, total, x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_gated_activation(name, dtype):
    functions = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
    problem = layers.gated_activation(name, 5, 1027, dtype)
    gate, up = problem.x.chunk(2, dim=-1)
    function, other = functions[name], F.gelu if name == "silu" else F.silu
    right = function(gate) * up
    assert_discriminates(problem.compare, right, right * 1.02, function(up) * gate, other(gate) * up)


def turn(problem, neox, heads=10, shift=0, sign=1):
    cos, sin = problem.cos_sin[problem.positions - shift, None].chunk(2, dim=-1)
    out = problem.qkv.clone()
    rotated = out[:, :heads, : 2 * cos.shape[-1]]
    x, y = rotated.chunk(2, dim=-1) if neox else (rotated[..., 0::2], rotated[..., 1::2])
    turned = x * cos - y * sin * sign, y * cos + x * sin * sign
    x[:], y[:] = turned
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rotated", "neox"), [(80, True), (32, False)])
def test_rotary(rotated, neox, dtype):
    problem = layers.rotary(9, 80, rotated, neox, dtype)
    right = turn(problem, neox)
    faults = [turn(problem, neox, **fault) for fault in ({"heads": 8}, {"heads": 12}, {"shift": 1}, {"sign": -1})]
    assert_discriminates(problem.compare, right, problem.qkv, turn(problem, not neox), *faults)


def write(problem, slots, scales):
    cache = problem.cache.float()
    for token, slot in enumerate(slots):
        if slot >= 0:
            cache[:, slot // 16, slot % 16] = problem.new[token].float() / scales[:, None, None]
    return cache.to(problem.cache.dtype)


@pytest.mark.parametrize("fp8", [False, True])
def test_cache_write(fp8):
    problem = layers.cache_write(37, 2, 64, "bf16", fp8)
    slots, scales = problem.slots, problem.scales
    last_dropped = torch.cat([slots[:-1], torch.tensor([-1])])
    faults = [write(problem, wrong, scales) for wrong in (slots.roll(1), slots.clamp_min(0), last_dropped)]
    if fp8:
        faults.append(write(problem, slots, scales.flip(0)))
    assert_discriminates(problem.compare, write(problem, slots, scales), problem.cache, *faults)


@pytest.mark.parametrize(
    ("to", "scaling", "width"),
    [
        ("fp8", "static", 7 * 384),
        ("fp8", "tensor", 7 * 384),
        ("fp8", "token", 384),
        ("fp8", "group", 128),
        ("int8", "static", 7 * 384),
        ("int8", "token", 384),
    ],
)
def test_eight_bit_quantization(to, scaling, width):
    problem = quantization.activations(to, scaling, 7, 384, "bf16")
    groups, largest = problem.x.float().view(-1, width), {"fp8": 448, "int8": 127}[to]
    scale = problem.scale if scaling == "static" else groups.abs().amax(dim=1, keepdim=True) / largest

    def encode(quotients):
        if to == "int8":
            return quotients.round().clamp(-128, 127).to(torch.int8).view(7, 384)
        return quotients.clamp(-448, 448).to(torch.float8_e4m3fn).view(7, 384)

    problem.compare(encode(groups * scale.reciprocal()))
    assert_discriminates(
        problem.compare, encode(groups / scale), encode(groups / scale * 1.02), encode((groups / scale).trunc())
    )
    assert_discriminates(problem.compare_scale, scale, scale * 1.001)
    if scaling == "static":
        assert (groups / scale).abs().max() > largest + 1
    if scaling == "group":
        with pytest.raises(Mismatch):
            problem.compare_scale(scale.view(7, 3).T)


def test_nvfp4_quantization():
    problem = quantization.nvfp4(130, 80, "fp16")
    groups = problem.x.float().view(130, 5, 16)
    scales = (groups.abs().amax(dim=-1) * (problem.scale / 6)).to(torch.float8_e4m3fn).float()
    grid = torch.tensor([sign * value for value in packing.E2M1 for sign in (1, -1)])
    quotients = (groups * (problem.scale / scales[..., None])).view(130, 80, 1)
    packed = packing.pack_fp4(grid[(quotients - grid).abs().argmin(dim=-1)])
    problem.compare(packed)
    for wrong in (packed * 0, packed << 4 | packed >> 4, packed & 0x77, packed.roll(1, 0)):
        with pytest.raises(Mismatch):
            problem.compare(wrong)
    tiled = packing.tile_scales(scales)
    problem.compare_scale(tiled.masked_fill(tiled == 0, torch.nan))
    for wrong in (tiled * 0, tiled * torch.nan, scales, F.pad(scales, (0, 3, 0, 126))):
        with pytest.raises(Mismatch):
            problem.compare_scale(wrong)


def test_no_nvfp4_block_scale_is_near_a_tie():
    every_mantissa = torch.arange(1024, 2048, dtype=torch.float64) / 1024
    scales = every_mantissa * quantization.NVFP4_GLOBAL_SCALE / 6
    assert torch.equal(*(quantization.nearest(scales * (1 + side * 2**-18), "fp8") for side in (-1, 1)))
