"""The architectures of the tiny models: what their config.json says, and the shape of each of their tensors."""

from collections.abc import Iterator
from typing import Any

VOCABULARY, HIDDEN, EXPERTS = 1024, 256, 8
_INTERMEDIATE, _EXPERT_INTERMEDIATE, _LAYERS = 512, 256, 2
_HEADS, _KV_HEADS, _HEAD_SIZE = 4, 2, 128
_MLA_HEADS, _QUERY_RANK, _LATENT_RANK, _ROPE = 16, 256, 512, 64  # MLA's kernels are built for these widths.
_TAPS = 4

Shapes = Iterator[tuple[str, tuple[int, ...]]]

QWEN3: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": HIDDEN,
    "intermediate_size": _INTERMEDIATE,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "head_dim": _HEAD_SIZE,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_ROUTED = {"norm_topk_prob": True, "num_experts_per_tok": 2, "moe_intermediate_size": _EXPERT_INTERMEDIATE}
# What each variant with experts changes in QWEN3.
WITH_EXPERTS: dict[str, dict[str, Any]] = {
    "moe": {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": EXPERTS, **_ROUTED},
    "mla": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_attention_heads": _MLA_HEADS,
        "num_key_value_heads": _MLA_HEADS,
        "head_dim": _ROPE,
        "q_lora_rank": _QUERY_RANK,
        "kv_lora_rank": _LATENT_RANK,
        "qk_nope_head_dim": _HEAD_SIZE,
        "qk_rope_head_dim": _ROPE,
        "v_head_dim": _HEAD_SIZE,
        "first_k_dense_replace": 0,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 1.5,
        "num_nextn_predict_layers": 0,
        **_ROUTED,
    },
    "hybrid": {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": _KV_HEADS,
        "linear_num_value_heads": _HEADS,
        "linear_key_head_dim": _HEAD_SIZE,
        "linear_value_head_dim": _HEAD_SIZE,
        "linear_conv_kernel_dim": _TAPS,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 2.0**-10,  # A smaller one lets the norm blow up the rounding of a head that gives nearly zero.
        "num_experts": EXPERTS,
        "shared_expert_intermediate_size": _EXPERT_INTERMEDIATE,
        **_ROUTED,
    },
}
_SHARED_EXPERT = {"mla": "shared_experts", "hybrid": "shared_expert"}


def weights(variant: str) -> Shapes:
    """By the name of the module whose `weight` each is."""
    yield "model.embed_tokens", (VOCABULARY, HIDDEN)
    for index in range(_LAYERS):
        parts = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        for part, shape in (*parts.items(), *_mixer(variant, index), *_mlp(variant)):
            yield f"model.layers.{index}.{part}", shape
    yield "model.norm", (HIDDEN,)
    yield "lm_head", (VOCABULARY, HIDDEN)


def small_vectors(variant: str) -> dict[str, list[float]]:
    """The tensors that are no module's `weight`."""
    if variant == "hybrid":
        layer = "model.layers.0.linear_attn"
        return {f"{layer}.A_log": [-3.0, -2.0, -1.0, 0.0], f"{layer}.dt_bias": [-1.0, -0.5, -1.5, -0.75]}
    bias = [expert / 256 for expert in range(EXPERTS)]  # Far below the margin by which experts are chosen.
    routers = range(_LAYERS if variant == "mla" else 0)
    return {f"model.layers.{index}.mlp.gate.e_score_correction_bias": bias for index in routers}


def _mixer(variant: str, index: int) -> Shapes:
    keys, values = _KV_HEADS * _HEAD_SIZE, _HEADS * _HEAD_SIZE
    if variant == "mla":
        yield "self_attn.q_a_proj", (_QUERY_RANK, HIDDEN)
        yield "self_attn.q_a_layernorm", (_QUERY_RANK,)
        yield "self_attn.q_b_proj", (_MLA_HEADS * (_HEAD_SIZE + _ROPE), _QUERY_RANK)
        yield "self_attn.kv_a_proj_with_mqa", (_LATENT_RANK + _ROPE, HIDDEN)
        yield "self_attn.kv_a_layernorm", (_LATENT_RANK,)
        yield "self_attn.kv_b_proj", (_MLA_HEADS * 2 * _HEAD_SIZE, _LATENT_RANK)
        yield "self_attn.o_proj", (HIDDEN, _MLA_HEADS * _HEAD_SIZE)
    elif variant == "hybrid" and index == 0:
        yield "linear_attn.in_proj_qkvz", (2 * keys + 2 * values, HIDDEN)
        yield "linear_attn.in_proj_ba", (2 * _HEADS, HIDDEN)
        yield "linear_attn.conv1d", (2 * keys + values, 1, _TAPS)
        yield "linear_attn.norm", (_HEAD_SIZE,)
        yield "linear_attn.out_proj", (HIDDEN, values)
    else:
        yield "self_attn.q_proj", (2 * values if variant == "hybrid" else values, HIDDEN)  # With the output's gate.
        yield "self_attn.k_proj", (keys, HIDDEN)
        yield "self_attn.v_proj", (keys, HIDDEN)
        yield "self_attn.q_norm", (_HEAD_SIZE,)
        yield "self_attn.k_norm", (_HEAD_SIZE,)
        yield "self_attn.o_proj", (HIDDEN, values)


def _mlp(variant: str) -> Shapes:
    mlps = {"mlp": _INTERMEDIATE}
    if variant in WITH_EXPERTS:
        yield "mlp.gate", (EXPERTS, HIDDEN)
        mlps = {f"mlp.experts.{expert}": _EXPERT_INTERMEDIATE for expert in range(EXPERTS)}
    if variant in _SHARED_EXPERT:
        mlps[f"mlp.{_SHARED_EXPERT[variant]}"] = _EXPERT_INTERMEDIATE
    if variant == "hybrid":
        yield "mlp.shared_expert_gate", (1, HIDDEN)
    for mlp, width in mlps.items():
        yield f"{mlp}.gate_proj", (width, HIDDEN)
        yield f"{mlp}.up_proj", (width, HIDDEN)
        yield f"{mlp}.down_proj", (HIDDEN, width)
