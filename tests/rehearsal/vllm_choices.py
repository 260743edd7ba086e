"""Steers vLLM around kernels that it launches past torch's dispatcher, where nothing could compute them."""

ENVIRONMENT = {
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    "VLLM_DISABLED_KERNELS": "FlashInferCutlassNvFp4LinearKernel,FlashInferB12xNvFp4LinearKernel",
    "VLLM_DISABLE_PYNCCL": "1",  # It opens the real NCCL. torch's own calls reach the board.
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def without_flashinfer_moe(probes):
    for name in dir(probes):
        if name.startswith("has_flashinfer") and "moe" in name:
            setattr(probes, name, lambda: False)


def without_custom_all_reduce(module):
    """It maps one process's memory into another. Without its library, vLLM falls back to NCCL."""
    module.custom_ar = False


def top_p_in_one_slice(sampler):
    """Not needed to be right: 32 slices a row would take the interpreter seconds for each token."""
    sampler._SPLIT_MAX_SPLITS = 1
