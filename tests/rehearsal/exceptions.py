"""The checks that the rehearsal leaves out, by a pattern for their ids, and why."""

import re

_PAST_THE_DISPATCHER = "is launched past torch's dispatcher, where nothing can compute it"

EXCEPTIONS = {
    r"(?i)flashinfer|test_(default_)?sampler": f"FlashInfer compiles for minutes, and {_PAST_THE_DISPATCHER}",
    r"fa4|cutedsl|b12x|TOKENSPEED": f"a kernel in CuTe DSL {_PAST_THE_DISPATCHER}",
    r"deep_gemm": f"DeepGEMM {_PAST_THE_DISPATCHER}",
    r"humming|_moe\S*(w4a16|awq|gptq)": f"Humming {_PAST_THE_DISPATCHER}",
    r"_moe\S*mxfp4": "Triton's interpreter cannot run the matmul of triton_kernels",
    r"_moe\S*nvfp4|selected_moe.fp8_channel|nvfp4-marlin": "CUTLASS's experts and Marlin's NVFP4 have no stand-in",
    r"FLASHMLA|_mla\S*fp8kv": "FlashMLA's kernels have no stand-in",
    r"test_gdn\S*(prefill|speculative)|hybrid": "vLLM's fused GDN kernels have no stand-in",
    r"cudnn": "a virtual board cannot run cuDNN's attention",
    r"batch_sizes|at_size|crowd|qwen3_next|TRITON_MLA|FLEX": "smaller cases run the same code, and these take minutes",
}


def why_left_out(check):
    return next((reason for pattern, reason in EXCEPTIONS.items() if re.search(pattern, check)), None)
