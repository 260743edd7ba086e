"""torch's ops whose CPU kernel is missing, refuses CUDA's arguments, or takes minutes in 16 bits."""

import torch

from tests.rehearsal.stand_ins import stands_for


def _overloads(*packets):
    return [f"aten::{packet}{overload}" for packet in packets for overload in ("", ".out", ".dtype", ".dtype_out")]


def _wide(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


@stands_for(*_overloads("mm", "bmm"), unread=["out"])
def mm(self, mat2, returned):
    returned.copy_(_wide(self) @ _wide(mat2))


@stands_for(*_overloads("addmm"), unread=["out"])
def addmm(self, mat1, mat2, beta, alpha, returned):
    returned.copy_(torch.addmm(_wide(self), _wide(mat1), _wide(mat2), beta=beta, alpha=alpha))


@stands_for(*_overloads("_scaled_mm"), unread=["out"])
def scaled_mm(self, mat2, scale_a, scale_b, bias, returned):
    product = self.float() @ mat2.float() * scale_a * scale_b
    returned.copy_(product if bias is None else product + bias)


@stands_for("aten::_softmax")
def softmax(self, dim, returned):
    returned.copy_(_wide(self).softmax(dim))


@stands_for("aten::_log_softmax")
def log_softmax(self, dim, returned):
    returned.copy_(_wide(self).log_softmax(dim))


@stands_for(*(f"aten::_scaled_dot_product_{backend}_attention" for backend in ("flash", "efficient", "cudnn")))
def attention(query, key, value, is_causal, scale, returned, attn_bias=None):
    operands = query.float(), key.float(), value.float(), attn_bias if attn_bias is None else attn_bias.float()
    out, _ = torch._scaled_dot_product_attention_math(*operands, is_causal=is_causal, scale=scale, enable_gqa=True)
    returned[0].copy_(out)
