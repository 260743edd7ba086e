"""Activations, most of which gate one half of their input with the other."""

import torch
from torch.nn import functional

from tests.rehearsal.stand_ins import stands_for


def _gated(out, gate_up, activation, **options):
    gate, up = gate_up.chunk(2, -1)
    out.copy_(activation(gate.float(), **options).to(up.dtype) * up)


@stands_for("_C::silu_and_mul")
def silu_and_mul(result, input):
    _gated(result, input, functional.silu)


@stands_for("_C::gelu_and_mul")
def gelu_and_mul(out, input):
    _gated(out, input, functional.gelu)


@stands_for("_C::gelu_tanh_and_mul")
def gelu_tanh_and_mul(out, input):
    _gated(out, input, functional.gelu, approximate="tanh")


@stands_for("_C::swigluoai_and_mul")
def swigluoai_and_mul(out, input, alpha, limit):
    clamped_silu_and_mul(out, torch.cat([input[..., ::2], input[..., 1::2]], -1), limit, alpha, beta=1)


@stands_for("_C::mul_and_silu")
def mul_and_silu(out, input):
    silu_and_mul(out, input.roll(out.shape[-1], -1))


@stands_for("_C::fatrelu_and_mul")
def fatrelu_and_mul(out, input, threshold):
    _gated(out, input, functional.threshold, threshold=threshold, value=0)


@stands_for("_C::silu_and_mul_with_clamp")
def clamped_silu_and_mul(result, input, limit, alpha=1, beta=0):
    gate, up = input.float().chunk(2, -1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    result.copy_(gate * torch.sigmoid(alpha * gate) * (up + beta))


@stands_for("_C::gelu_new", "_C::gelu_fast")
def gelu_tanh(out, input):
    out.copy_(functional.gelu(input.float(), approximate="tanh"))


@stands_for("_C::gelu_quick")
def gelu_quick(out, input):
    out.copy_(input.float() * torch.sigmoid(1.702 * input.float()))


@stands_for("_C::relu_squared")
def relu_squared(out, input):
    out.copy_(input.float().relu().square())
