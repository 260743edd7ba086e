import hashlib

import pytest

from pytest_gpuconform.errors import Mismatch
from pytest_gpuconform.oracles import compare, tensor
from pytest_gpuconform.oracles.inputs import SEED_VARIABLE, Seeded

torch = pytest.importorskip("torch")


def assert_discriminates(compare, right, *wrong):
    measured = compare(right)
    assert measured.error <= measured.bound
    for result in (*wrong, right * 0, right * torch.nan, right * 1.02, torch.cat([right[:-1], right[-1:] * 0])):
        with pytest.raises(Mismatch):
            compare(result)


def test_inputs_have_the_same_bits_everywhere():
    seeded = Seeded("pinned", seed="0")
    draws = [seeded.bytes(9), seeded.signs(9), seeded.integers(-3, 99, 9), seeded.uniform(9), seeded.normal(9)]
    text = repr([draw.tolist() for draw in (*draws, seeded.permutation(9))])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "daaa65383f23476a"


def test_inputs_follow_their_keys_and_the_run_seed(monkeypatch):
    first = Seeded("a").bytes(16)
    assert torch.equal(first, Seeded("a").bytes(16))
    assert not torch.equal(first, Seeded("b").bytes(16))
    monkeypatch.setenv(SEED_VARIABLE, "another")
    assert not torch.equal(first, Seeded("a").bytes(16))


def test_inputs_have_their_stated_ranges():
    seeded = Seeded("ranges")
    normal = seeded.normal(100_000)
    assert (float(normal.mean()), float(normal.std())) == pytest.approx((0, 1), abs=0.02)
    assert normal.abs().max() < 3.5
    assert seeded.signs(7, 11).unique().tolist() == [-1, 1]
    assert seeded.integers(-2, 3, 1000).unique().tolist() == [-2, -1, 0, 1, 2]
    assert seeded.normal(0, 3).shape == (0, 3)


def test_a_mismatch_names_the_worst_element():
    with pytest.raises(Mismatch, match=r"x: 2 of 4 elements are wrong; at \[1, 0\] got 3, expected 0 within 0.5"):
        compare.within("x", torch.tensor([[0.1, 1], [3, 0]]), torch.zeros(2, 2), 0.5)


def test_nan_never_equals_itself():
    with pytest.raises(Mismatch):
        compare.exactly("x", torch.tensor([torch.nan]), torch.tensor([torch.nan]))


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_multiply_add_may_be_fused(dtype):
    problem = tensor.multiply_add(10_003, dtype)
    x, y = problem.x, problem.y
    problem.compare((x.double() * y + x).to(x.dtype))
    assert_discriminates(problem.compare, x * y + x, x * y + y)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("name", ["exp", "log", "cos"])
def test_function(name, dtype):
    problem = tensor.function(name, 10_003, dtype)
    assert_discriminates(problem.compare, getattr(torch, name)(problem.x))


@pytest.mark.parametrize("name", ["sum", "argmax", "cumsum"])
def test_reduction(name):
    problem = tensor.reduction(name, 33, 129)
    reduce = getattr(torch, name)
    assert_discriminates(problem.compare, reduce(problem.x, dim=-1), reduce(problem.x[:, 1:], dim=-1))


@pytest.mark.parametrize("columns", [257, 151_936])
def test_softmax(columns):
    problem = tensor.softmax(2, columns, "fp32")
    naive = problem.x.exp() / problem.x.exp().sum(-1, keepdim=True)
    assert_discriminates(problem.compare, problem.x.softmax(-1), naive, problem.x.softmax(-1).bfloat16())


@pytest.mark.parametrize("distribution", ["uniform", "normal", "exponential"])
def test_random_numbers(distribution):
    count = 2**16
    right = getattr(torch.empty(count), f"{distribution}_")(generator=torch.Generator().manual_seed(0))
    compare, half = tensor.drawn_from(distribution, count), right[: count // 2]
    compare(right)
    for wrong in (right * 0, right * torch.nan, right * 1.2, half.repeat(2), half.repeat_interleave(2), half):
        with pytest.raises(Mismatch):
            compare(wrong)
