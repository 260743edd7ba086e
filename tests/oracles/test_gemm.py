from dataclasses import replace

import pytest

from pytest_gpuconform.errors import Mismatch
from pytest_gpuconform.oracles import gemm
from pytest_gpuconform.oracles.inputs import SEED_VARIABLE
from pytest_gpuconform.oracles.scales import SCALINGS

torch = pytest.importorskip("torch")

PRODUCTS = {
    "exact fp16": lambda: gemm.exact(17, 263, 519, "fp16"),
    "exact fp32 row": lambda: gemm.exact(1, 64, 14688, "fp32", bias=True),
    "exact fp8": lambda: gemm.exact(17, 272, 528, "bf16", operands="fp8", scaling="token_channel", bias=True),
    "exact int8": lambda: gemm.exact(3, 16, 16, "fp16", operands="int8", scaling="tensor"),
    "exact block": lambda: gemm.exact(16, 576, 640, "bf16", operands="fp8", scaling="block"),
    "exact nvfp4": lambda: gemm.exact(9, 288, 528, "bf16", operands="int8", scaling="nvfp4"),
    "exact 4-bit": lambda: gemm.exact(9, 384, 1024, "bf16", scaling="weight_group", weight_range=8, bias=True),
    "rounded fp16": lambda: gemm.rounded(65, 520, 128, "fp16"),
    "rounded bf16 row": lambda: gemm.rounded(1, 520, 128, "bf16"),
    "rounded tf32": lambda: gemm.rounded(65, 520, 128, "fp32", tf32=True),
    "rounded fp8": lambda: gemm.rounded(4, 384, 256, "bf16", operands="fp8", scaling="token_channel"),
    "rounded int8": lambda: gemm.rounded(4, 384, 256, "fp16", operands="int8", scaling="token_channel"),
    "rounded block": lambda: gemm.rounded(4, 384, 256, "bf16", operands="fp8", scaling="block"),
    "rounded fp4": lambda: gemm.rounded(132, 384, 256, "fp16", operands="fp4", scaling="nvfp4"),
}
EXACT = [name for name in PRODUCTS if name.startswith("exact")]


def scaled(matrix, scales):
    rows, columns = scales.block
    full = scales.values.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return matrix.float() * full[: len(matrix), : matrix.shape[1]]


def multiply(product, columns=slice(None)):
    a, w = scaled(product.a, product.a_scale), scaled(product.w, product.w_scale)
    out = a[:, columns] @ w[:, columns].T
    return (out if product.bias is None else out + product.bias).to(product.dtype)


def sum_tiles_in(product, dtype, tile=16):
    a, w = scaled(product.a, product.a_scale), scaled(product.w, product.w_scale)
    total = torch.zeros(len(a), len(w), dtype=dtype)
    if product.bias is not None:
        total += product.bias
    for left, right in zip(a.split(tile, 1), w.split(tile, 1), strict=True):
        total += (left @ right.T).to(dtype)
    return total.to(product.dtype)


def assert_rejects(product, result):
    with pytest.raises(Mismatch):
        product.compare(result)


@pytest.mark.parametrize("name", PRODUCTS)
def test_accepts_a_right_answer_and_rejects_coarse_faults(name):
    product = PRODUCTS[name]()
    right = multiply(product)
    measured = product.compare(right)
    assert measured.error <= measured.bound
    last_row_dropped = torch.cat([right[:-1], right[-1:] * 0])
    last_tile_dropped = multiply(product, slice(-16))
    for wrong in (right * 0, right * torch.nan, right * 1.02, last_row_dropped, last_tile_dropped, right[:, 1:]):
        assert_rejects(product, wrong)


@pytest.mark.parametrize("name", EXACT)
def test_exact_products_survive_sums_in_the_result_type(name):
    product = PRODUCTS[name]()
    assert product.compare(sum_tiles_in(product, product.dtype)).bound == 0


@pytest.mark.parametrize("name", EXACT)
def test_any_flipped_bit_is_found_and_located(name):
    product = PRODUCTS[name]()
    right = multiply(product)
    integers = {2: torch.int16, 4: torch.int32}[right.element_size()]
    for flat in (int(right.abs().argmin()), int(right.abs().argmax())):
        row, column = divmod(flat, right.shape[1])
        for bit in range(8 * right.element_size() - 1):
            wrong = right.clone()
            wrong.view(integers)[row, column] ^= 1 << bit
            with pytest.raises(
                Mismatch, match=rf"1 of {len(right)} rows are wrong; row {row}: 1 of .* at \[{column}\]"
            ):
                product.compare(wrong)


def test_errors_that_cancel_in_a_row_are_found():
    product = PRODUCTS["exact fp16"]()
    wrong = multiply(product)
    wrong[5, 7] += 2
    wrong[5, 8] -= 2
    assert_rejects(product, wrong)


@pytest.mark.parametrize("scaling", ["none", "block"])
def test_every_k_tile_counts_in_a_single_row(scaling):
    product = gemm.exact(1, 256, 5120, "bf16", operands="fp8", scaling=scaling)
    assert product.a.float().view(-1, 128).abs().sum(dim=1).min() >= 1


@pytest.mark.parametrize("seed", range(20))
def test_scales_in_the_wrong_layout_show_at_the_smallest_block_shape(seed, monkeypatch):
    monkeypatch.setenv(SEED_VARIABLE, str(seed))
    product = gemm.exact(16, 256, 512, "bf16", operands="fp8", scaling="block")
    product.compare(multiply(product))
    for side in ("a_scale", "w_scale"):
        scales = getattr(product, side)
        misread = replace(scales, values=scales.values.T.reshape(scales.values.shape))
        assert_rejects(product, multiply(replace(product, **{side: misread})))


@pytest.mark.parametrize("make", [gemm.exact, gemm.rounded])
def test_swapped_scales_show(make):
    product = make(32, 32, 64, "bf16", operands="fp8", scaling="token_channel")
    assert_rejects(product, multiply(replace(product, a_scale=product.w_scale, w_scale=product.a_scale)))


@pytest.mark.parametrize("scaling", [name for name in SCALINGS if name != "none"])
def test_a_scale_or_bias_left_out_shows(scaling):
    product = gemm.exact(4, 256, 256, "bf16", scaling=scaling, bias=True)
    product.compare(multiply(product))
    assert_rejects(product, multiply(replace(product, bias=None)))
    for side, block in zip(("a_scale", "w_scale"), SCALINGS[scaling], strict=True):
        scales = getattr(product, side)
        if block:
            assert_rejects(product, multiply(replace(product, **{side: replace(scales, values=scales.values**0)})))


def test_a_stale_result_is_wrong_for_the_next_variant():
    assert_rejects(gemm.exact(1, 64, 2048, "bf16", variant=1), multiply(gemm.exact(1, 64, 2048, "bf16")))


def test_the_worst_case_must_fit_the_result_type():
    with pytest.raises(AssertionError, match="representable"):
        gemm.exact(4, 256, 256, "bf16", scaling="block", weight_range=128)


@pytest.mark.parametrize("name", ["rounded fp16", "rounded bf16 row", "rounded fp4", "rounded fp8"])
def test_sums_in_16_bits_show(name):
    product = PRODUCTS[name]()
    assert_rejects(product, sum_tiles_in(product, product.dtype))


def test_blocks_added_in_the_result_type_show():
    product = PRODUCTS["rounded block"]()
    assert_rejects(product, sum_tiles_in(product, product.dtype, tile=128))


def test_an_fp16_result_rounded_through_bf16_shows():
    product = gemm.rounded(4, 384, 256, "fp16", operands="fp8", scaling="token_channel")
    assert_rejects(product, multiply(replace(product, dtype=torch.bfloat16)).half())


def test_tf32_is_accepted_only_where_it_is_on():
    strict, lenient = (gemm.rounded(65, 520, 128, "fp32", tf32=tf32) for tf32 in (False, True))
    a, w = ((operand.view(torch.int32) & -(2**13)).view(torch.float32) for operand in (strict.a, strict.w))
    strict.compare(multiply(strict))
    lenient.compare(a @ w.T)
    assert_rejects(strict, a @ w.T)


@pytest.mark.parametrize("instruction", [16, 32])
def test_accepts_fp8_tensor_cores_that_keep_13_fractional_bits(instruction):
    def cut(addends):
        unit = 2 ** (addends.abs().amax(dim=-1, keepdim=True).clamp_min(2**-6).log2().floor() - 13)
        return (addends / unit).trunc() * unit

    product = PRODUCTS["rounded fp8"]()
    total = torch.zeros(4, 384, 1, dtype=torch.float64)
    for terms in (product.a.double()[:, None] * product.w.double()).split(instruction, dim=-1):
        total = cut(cut(torch.cat([total, terms], dim=-1)).sum(dim=-1, keepdim=True))
    product.compare((total[..., 0] * product.a_scale.values * product.w_scale.values.T).to(product.dtype))


def test_lost_fp8_mantissa_bits_show():
    product = PRODUCTS["rounded fp8"]()
    assert_rejects(product, multiply(replace(product, w=product.w.float().to(torch.float8_e5m2))))


def test_a_batch_is_judged_in_order():
    products = [gemm.exact(3, 8, 16, "fp16", variant=index) for index in range(3)]
    right, compare = torch.stack([multiply(product) for product in products]), gemm.each_of(products)
    assert compare(right).error == 0
    for wrong in (right.roll(1, 0), right[:2]):
        with pytest.raises(Mismatch):
            compare(wrong)
