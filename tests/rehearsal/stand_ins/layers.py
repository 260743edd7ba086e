"""Norms, embeddings and the repetition penalty."""

import torch
from torch.nn import functional

from tests.rehearsal.stand_ins import stands_for


@stands_for("_C::rms_norm")
def rms_norm(result, input, weight, epsilon):
    normal = functional.rms_norm(input.float(), input.shape[-1:], eps=epsilon).to(input.dtype)
    result.copy_(normal if weight is None else normal * weight)


@stands_for("_C::fused_add_rms_norm")
def fused_add_rms_norm(input, residual, weight, epsilon):
    rms_norm(input, residual.add_(input), weight, epsilon)


@stands_for("_C::rotary_embedding")
def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset=0, inverse=False):
    cos, sin = cos_sin_cache[positions.flatten(), None].float().chunk(2, -1)
    sin = -sin if inverse else sin
    for heads in (query,) if key is None else (query, key):
        turned = heads.view(positions.numel(), -1, head_size).narrow(2, rope_dim_offset, cos_sin_cache.shape[1])
        x, y = turned.chunk(2, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
        x[:], y[:] = x * cos - y * sin, y * cos + x * sin


@stands_for("_C::vocab_parallel_embedding")
def embedding(out, input_ids, weight, org_vocab_start_index, org_vocab_end_index):
    """Tokens of another rank's part of the vocabulary give zeros."""
    own = (input_ids >= org_vocab_start_index) & (input_ids < org_vocab_end_index)
    out.copy_(weight[(input_ids - org_vocab_start_index) * own].masked_fill(~own[..., None], 0))


@stands_for("_C::fused_qk_norm_rope")
def norm_and_rotate(
    qkv, num_heads_q, num_heads_k, head_dim, eps, q_weight, k_weight, cos_sin_cache, is_neox, position_ids
):
    heads = qkv.view(len(qkv), -1, head_dim)
    for part, weight in ((heads[:, :num_heads_q], q_weight), (heads[:, num_heads_q:][:, :num_heads_k], k_weight)):
        wide = part.float()
        rms_norm(wide, wide, weight, eps)
        rotary_embedding(position_ids, wide, None, head_dim, cos_sin_cache, is_neox)
        part.copy_(wide)


@stands_for("_C::apply_repetition_penalties_")
def penalize_repeats(logits, prompt_mask, output_mask, repetition_penalties):
    penalties = torch.where(prompt_mask | output_mask, repetition_penalties[:, None], 1)
    logits.copy_(torch.where(logits > 0, logits / penalties, logits * penalties))
