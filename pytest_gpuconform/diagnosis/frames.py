"""What the frames of a traceback, or a kernel's name, say about the call that failed."""

import re

# In each table the first entry that matches wins.
_KERNELS = {
    "all-reduce": r"all_?reduce|flashinfer/comm/|symm_mem",
    "GDN": r"(?<![a-z])gdn|gated_?delta|/fla/ops/",
    "MoE": r"fused_?moe|(?<![a-z])moe[_ /.]|_moe\b|grouped_?gemm|/experts/|of gate's and up's|of down's weight",
    "DeepGEMM": r"deep_?gemm",
    "encoder attention": r"mm_encoder_att|vit_attn_wrappers|vit attention",
    "sampler": r"sampling|topk_topp|top_k_top_p|sampler",
    "attention": r"_vllm_fa\d|flash_?attn_(?:interface|\w*cuda|gpu|varlen_func|func)|flash_(?:fwd|bwd)|flash-?attention"
    r"|flash_?mla|xformers|fmha|reshape_and_cache|(?:prefill|decode)with\w*kvcache|flashinfer/(?:prefill|decode)"
    r"|unified_attention\.py|triton_attn|prefix_prefill|decode_attention",
    "linear": r"scaled_mm|scaled_fp4|cutlass|marlin|machete",
    "small op": r"rms_?norm|_and_mul|rotary_embedding",
}
_QUANTIZATIONS = {
    "block FP8": r"blockwise|block_?scaled_?mm|block_?fp8|fp8_?block|w8a8_block|fp8_utils|deep_?gemm|weight_block_size",
    "NVFP4": r"nv_?fp4|scaled_fp4|modelopt_fp4",
    "INT8": r"int8(?:scaled| not supported)|w8a8_int8|_int8|scaled_mm_azp",
    "FP8": r"fp8scaledmm|w8a8_fp8|fp8linearop|per_?tensor_?fp8|fp8_per_t",
    "weight-only": r"gptq|awq|marlin_gemm",
}
_ATTENTION_BINARY = (
    r"_vllm_fa\d|flash_?attn_(?:interface|\w*cuda|gpu|varlen_func|func)|flash_(?:fwd|bwd|api)|flash[-_]?attention[/.]"
    r"|flash[-_]attn[-_/](?:src|csrc|hopper)|flash_?mla|xformers|fmha_cutlass|flashattention requires"
)
_EXTENSION = (
    r"_custom_ops|torch\.ops\.(?:_\w*c\b|vllm|sgl)|flashinfer|cutlass|marlin|sgl_kernel|bitsandbytes|/csrc/\S*\.cu"
    r"|vllm/_\w+\.abi3"
    r"|\b(?<!worker )failed with error (?:code )?no kernel"
)
# By the time these run, torch has launched kernels of its own.
_AFTER_MODEL_LOAD = (
    r"profile_run|_dummy_run|capture_model|execute_model|determine_(?:available_memory|num_available)"
    r"|vllm/(?:model_executor/layers/(?!vocab)|attention/|v1/attention/)\S*, line \d+, in (?:forward|apply)"
)
_NATIVE_FRAME = re.compile(r"^(?:frame #\d+: |[\dA-F]{16,32} \S+!).*", re.MULTILINE)
_VISION = r"vision|visual|_vl\.py|vit_|mm_encoder"
_MLA = r"(?<![a-z])mla(?![a-z=])|flashmla|mla(?:common|attention|backend|impl)|use_mla=true"
# What FlashInfer needs at first use.
_MISSING = {
    r"fatal error: (\S{1,60}?): no such file": "the header {}",
    r"cannot find -l(\w+)": "the library lib{}",
    r"directory: '[^']*ninja'|ninja is required|ninja: (?:command )?not found": "ninja",
    r"not find nvcc|nvcc(?::| was| is)? (?:command )?(?:not found|no such|required)|directory: '[^']*nvcc'": "nvcc",
    r"unsupported gpu architecture '(\w+)'": "an nvcc that knows {}",
    r"cubin|artifact not found": "the cubins, which are FlashInfer's prebuilt kernels",
}


def kernel_in(call: str) -> str | None:
    return _first(_KERNELS, call)


def quantization_in(call: str) -> str | None:
    return _first(_QUANTIZATIONS, call)


def native_frames(text: str) -> str:
    """The C++ frames that torch prints after an error, except those in its own libraries."""
    return "\n".join(frame for frame in _NATIVE_FRAME.findall(text) if "torch/lib/" not in frame)


def is_vision(call: str) -> bool:
    return _has(_VISION, call)


def is_mla(call: str) -> bool:
    return _has(_MLA, call) and "use_mla=false" not in call.lower()


def missing_in(text: str) -> str | None:
    found = ((re.search(pattern, text, re.IGNORECASE), words) for pattern, words in _MISSING.items())
    return next((words.format(*match.groups()) for match, words in found if match), None)


def is_attention_binary(call: str) -> bool:
    return _has(_ATTENTION_BINARY, call)


def is_extension(call: str) -> bool:
    return _has(_EXTENSION, call)


def is_after_model_load(traceback: str) -> bool:
    return _has(_AFTER_MODEL_LOAD, traceback)


def _first(table: dict[str, str], text: str) -> str | None:
    return next((name for name, pattern in table.items() if _has(pattern, text)), None)


def _has(pattern: str, text: str) -> bool:
    return re.search(pattern, text.lower()) is not None
