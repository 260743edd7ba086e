"""The KV cache, and FlashAttention 2 and 3."""

import itertools

import torch

from tests.rehearsal.stand_ins import stands_for
from tests.rehearsal.stand_ins.quantization import to_fp8


def _write(cache, new, slot_mapping, kv_cache_dtype, scale):
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        new, cache = to_fp8(new, scale.reshape(-1, 1)).view(torch.uint8), cache.view(torch.uint8)
    elif cache.dtype != new.dtype:
        raise NotImplementedError(f"its stand-in writes no {kv_cache_dtype} cache")
    [tokens] = torch.where(slot_mapping >= 0)
    slots, block = slot_mapping[tokens], cache.shape[1]
    cache[slots // block, slots % block] = new[tokens]


@stands_for("_C_cache_ops::reshape_and_cache_flash")
def write_cache(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale):
    _write(key_cache, key, slot_mapping, kv_cache_dtype, k_scale)
    _write(value_cache, value, slot_mapping, kv_cache_dtype, v_scale)


@stands_for("_C_cache_ops::concat_and_cache_mla")
def write_latent_cache(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale):
    _write(kv_cache, torch.cat([kv_c, k_pe], -1), slot_mapping, kv_cache_dtype, scale)


@stands_for("_C_cache_ops::gather_and_maybe_dequant_cache", "_C_cache_ops::cp_gather_cache", unread=["token_to_seq"])
def gather_cache(src_cache, dst, block_table, cu_seq_lens, seq_starts, kv_cache_dtype="auto", scale=None):
    block = src_cache.shape[1]
    for row, (start, end) in enumerate(itertools.pairwise(cu_seq_lens.tolist())):
        at = torch.arange(end - start) + (0 if seq_starts is None else seq_starts[row])
        found = src_cache[block_table[row, at // block].long(), at % block]
        dst[start:end] = found.view(torch.float8_e4m3fn).float() * scale if "fp8" in kv_cache_dtype else found


@stands_for("_C::merge_attn_states")
def merge(output, output_lse, prefix_output, prefix_lse, suffix_output, suffix_lse, prefill_tokens_with_context=None):
    log_sums = torch.stack([prefix_lse, suffix_lse]).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    if prefill_tokens_with_context is not None:
        log_sums[0, :, prefill_tokens_with_context:] = -torch.inf
    shares = log_sums.softmax(0).mT[..., None]
    output.copy_(torch.where(shares > 0, torch.stack([prefix_output, suffix_output]) * shares, 0).sum(0))
    if output_lse is not None:
        output_lse.copy_(log_sums.logsumexp(0))


@stands_for("_vllm_fa3_C::get_scheduler_metadata", unread=["seqused_k", "cu_seqlens_q", "cu_seqlens_k"])
def schedule():
    """Only FlashAttention 3 reads it, to share out its work."""


@stands_for("_vllm_fa2_C::varlen_fwd", "_vllm_fa3_C::fwd", unread=["out", "scheduler_metadata"])
def flash(
    *,
    q,
    k,
    v,
    returned,
    cu_seqlens_q,
    cu_seqlens_k,
    seqused_k,
    softmax_scale,
    softcap,
    is_causal,
    window_size_left,
    window_size_right,
    block_table=None,  # FlashAttention 2's name for the next.
    page_table=None,
    q_v=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    s_aux=None,
):
    out, log_sums = returned[:2]
    table = block_table if page_table is None else page_table

    def operand(values, descale, row):
        """By head, with the keys' heads repeated for their group of queries."""
        values = values.float().transpose(0, 1)
        if q.dtype == torch.float8_e4m3fn and descale is not None:
            values = values * descale[row].repeat_interleave(len(values) // k.shape[-2])[:, None, None]
        return values.repeat_interleave(q.shape[1] // len(values), 0)

    for row, (start, end) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        if end <= start:
            continue
        count = int(cu_seqlens_k[row + 1] - cu_seqlens_k[row] if seqused_k is None else seqused_k[row])
        at = torch.arange(count)
        where = (cu_seqlens_k[row] + at,) if table is None else (table[row, at // k.shape[1]].long(), at % k.shape[1])
        values = operand(v[where], v_descale, row)
        scores = operand(q[start:end], q_descale, row) @ operand(k[where], k_descale, row).mT
        if q_v is not None:
            scores += operand(q_v[start:end], None, row) @ values.mT
        scores *= softmax_scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        age = torch.arange(count - (end - start), count)[:, None] - at
        ahead = 0 if is_causal else window_size_right
        hidden = ((age > window_size_left) & (window_size_left >= 0)) | ((-age > ahead) & (ahead >= 0))
        total = scores.masked_fill_(hidden, -torch.inf).logsumexp(-1)
        if s_aux is not None:
            total = total.logaddexp(s_aux.float()[:, None])
        weights = (scores - total[..., None]).exp().masked_fill(hidden, 0)
        out[start:end] = (weights @ values).transpose(0, 1)
        log_sums[:, start:end] = total


@stands_for("_C::top_k_per_row_prefill")
def top_k_prefill(logits, rowStarts, rowEnds, indices, topK):
    for row, (start, end) in enumerate(zip(rowStarts.tolist(), rowEnds.tolist(), strict=True)):
        indices[row] = logits[row, start:end].topk(topK).indices


@stands_for("_C::top_k_per_row_decode")
def top_k_decode(logits, seq_lens, indices, topK):
    top_k_prefill(logits, torch.zeros_like(seq_lens.flatten()), seq_lens.flatten(), indices, topK)
