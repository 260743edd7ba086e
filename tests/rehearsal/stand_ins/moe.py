"""Routing tokens to experts, and summing what they return."""

import torch

from tests.rehearsal.stand_ins import stands_for


def _route(scores, topk_weights, topk_indices, renormalize, bias, is_padding, factor=1.0):
    """The bias decides who is picked, and is no part of the weights."""
    ids = (scores if bias is None else scores + bias).sort(descending=True, stable=True).indices
    ids = ids[:, : topk_indices.shape[1]]
    weights = scores.gather(1, ids)
    topk_weights.copy_(factor * (weights / weights.sum(-1, keepdim=True) if renormalize else weights))
    topk_indices.copy_(ids if is_padding is None else ids.masked_fill(is_padding[: len(ids), None], -1))


@stands_for("_moe_C::topk_softmax", unread=["token_expert_indices"])
def topk_softmax(topk_weights, topk_indices, gating_output, renormalize, bias=None, is_padding=None):
    _route(gating_output.float().softmax(-1), topk_weights, topk_indices, renormalize, bias, is_padding)


@stands_for("_moe_C::topk_sigmoid", unread=["token_expert_indices"])
def topk_sigmoid(
    topk_weights, topk_indices, gating_output, renormalize, bias, routed_scaling_factor=1, is_padding=None
):
    scores = gating_output.float().sigmoid()
    _route(scores, topk_weights, topk_indices, renormalize, bias, is_padding, routed_scaling_factor)


@stands_for("_moe_C::grouped_topk")
def grouped_topk(
    scores, n_group, topk_group, renormalize, routed_scaling_factor, bias, scoring_func, returned, is_padding=None
):
    """Only the groups whose two best experts score highest take part."""
    scores = scores.float().sigmoid() if scoring_func else scores.float()
    ranks = (scores + bias).view(len(scores), n_group, -1).topk(2).values.sum(-1).argsort(descending=True).argsort()
    barred = (ranks >= topk_group).repeat_interleave(scores.shape[1] // n_group, 1)
    _route(scores, *returned, renormalize, torch.where(barred, -torch.inf, bias), is_padding, routed_scaling_factor)


@stands_for("_moe_C::moe_align_block_size")
def align(topk_ids, num_experts, block_size, sorted_token_ids, experts_ids, num_tokens_post_pad):
    """Each expert gets whole blocks of rows, filled up with an index past the last."""
    sorted_token_ids.fill_(topk_ids.numel())
    experts_ids.fill_(-1)
    block = 0
    for expert in range(num_experts):
        [rows] = torch.where(topk_ids.flatten() == expert)
        for part in rows.split(block_size) if len(rows) else ():
            sorted_token_ids[block * block_size :][: len(part)], experts_ids[block] = part, expert
            block += 1
    num_tokens_post_pad.fill_(block * block_size)


@stands_for("_moe_C::moe_sum")
def moe_sum(input, output, topk_ids=None):
    shares = input.float() if topk_ids is None else input.float().masked_fill(topk_ids[..., None] < 0, 0)
    output.copy_(shares.sum(1))
