"""Small configs, each with what brings one kind of failure about."""

import json

DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 2048,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
EXPERTS = DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 640,
}
LATENT = {name: value for name, value in DENSE.items() if name != "head_dim"} | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "q_lora_rank": 256,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
CONFIGS = {
    "dense": DENSE,
    "deep": DENSE | {"num_hidden_layers": 80, "max_position_embeddings": 131072},
    "experts": EXPERTS,
    "mla": LATENT,
    "block-fp8": DENSE | {"quantization_config": BLOCKS},
    "block-fp8-experts": EXPERTS | {"quantization_config": BLOCKS},
    "sparse-mla": LATENT
    | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
    "own-code": DENSE | {"model_type": "own", "auto_map": {"AutoConfig": "configuration_own.OwnConfig"}},
    "modelopt-fp8": DENSE,
}
MODELOPT = {
    "producer": {"name": "modelopt", "version": "0"},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
}


def saved(folder, name):
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "config.json").write_text(json.dumps(CONFIGS[name]))
    if name.startswith("modelopt"):
        (folder / name / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    return folder / name
