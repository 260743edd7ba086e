"""The kind of an error whose words are in no signature, from the place that raised it."""

import re

from pytest_gpuconform.diagnosis.frames import features_in
from pytest_gpuconform.diagnosis.signatures import Hit

_AT_IMPORT = r"in <module>|in (?:load_library|import_module)\b|ctypes/__init__"
# Matched against the innermost frame and the message after it. The first wins.
_PLACES = {
    "kernel-cache": r"(?:permission denied|read-only file system).*(?:flashinfer|triton|deep_gemm|\.cache/vllm)"
    r"|(?:/jit/|/cache\.py|filelock/)[^\n]*\n.*(?:permission denied|read-only file system|timeout)"
    r"|failed to map segment|failed to load dynamic shared library|cache\S*\.so: (?:file too short|invalid elf)",
    "hang": r"shm_broadcast\.py[^\n]*\ntimeouterror",
    "triton-compile-failure": r"^triton/(?:compiler|backends/nvidia/compiler|language)"
    r"|passmanager::run failed|llvm error"
    r"|triton\.\S*(?:compilationerror|ptxaserror)|^triton/runtime/jit\.py, line \d+, in __init__",
    "compile-failure": r"^torch/(?:_dynamo|fx|_inductor/(?!output_code|utils|runtime))"
    r"|^vllm/compilation/(?:backends|caching|compiler_interface|decorators|passes/(?!fusion/allreduce))",
    "flashinfer-jit-toolchain": r"^(?:flashinfer/jit/(?:cpp_ext|core)|tilelang/(?:contrib|engine|jit)|humming/jit)"
    r"|nvrtc_error_compilation",
    "cute-dsl-mismatch": r"mlirerror|^nvidia_cutlass_dsl/|^cutlass/",
    "unsupported-attention-backend": r"no common block size|kernel blocks|not supported by attention backend",
    "launch-limits": r"invalid configuration argument|cluster misconfiguration",
    "wrong-start-method": r"cannot re-initialize cuda in forked|finished its bootstrapping phase",
    "silent-wrong-output": r"nans detected in logits|harmonyerror: unexpected token|not json compliant: nan"
    r"|probability tensor contains",
    "missing-kernel-package": r"(?=.*(?:flashinfer|deep_?gemm|deep_?ep|b12x|cute.?dsl|hpc)).*"
    r"(?:please install|install (?:it|a)\b|requires .{0,40}install|the installed \w+ does not)",
    "package-mismatch": r"please install|pip install|requires .{0,40}install|is not installed|(?:^|\n)importerror: "
    rf"|\.so[.\d]*: cannot open shared|^torchcodec/|(?:{_AT_IMPORT})[^\n]*\n(?:import|os)error",
    "kv-cache-too-small": r"cannot auto-fit max_model_len",
    "too-few-gpus": r"number of required \w+ exceeds|not enough total available nodes",
    "cuda-graph-capture": r"^vllm/(?:compilation/\w*cuda_?graph|v1/worker/\S*cudagraph)\w*\.py[^\n]*: (?:raise|assert)",
    "ranks-cannot-connect": r"distnetworkerror|diststoreerror|gloo/transport",
    "model-config": r"^vllm/(?:config/|engine/arg_utils|transformers_utils/config|v1/core/kv_cache_utils"
    r"|model_executor/(?:model_loader/|parameter\.py))|^safetensors/|safetensorerror"
    r"|^vllm/\S*, line \d+, in (?:load_weights|\w*weight_loader)|does not support (?:tensor|pipeline) parallel",
}
# A kernel's own error, whichever component it belongs to.
_OF_A_KERNEL = re.compile(
    r"(?:cuda (?:driver |runtime )?error|\[cuda\]): (?:invalid (?:argument|resource)|operation not supported)"
    r"|gpu driver error \d|cuda call failed|cudahostregister\b.*(?:failed|error)"
    r"|\.cuh?:\d|cudnn_status|cudnn frontend|cannot be accessed from triton|workspace is locked|no allocator was set"
    r"|^(?:flashinfer|tilelang|humming|b12x|quack|cudnn|tokenspeed_mla|triton|vllm/_custom_ops)\b"
    r"|^vllm/(?:models/\S*/(?:ops|kernels)/|model_executor/(?:kernels|warmup)/|\S*/quantization/utils/)"
)


def code_at(error: Hit) -> str | None:
    text = _text(error)
    return next((code for code, pattern in _PLACES.items() if re.search(pattern, text)), None)


def is_of_a_feature(error: Hit) -> bool:
    """Whether the message or the innermost frames belong to something that can be turned off."""
    return bool(features_in(error.call if error.frame else error.quote))


def is_of_the_model(error: Hit) -> bool:
    """Whether it was raised while the model was being built or its weights were read."""
    return re.search(r"in (?:initialize_model|load_weights)$", error.above, re.MULTILINE) is not None


def is_of_a_kernel(error: Hit) -> bool:
    return _OF_A_KERNEL.search(_text(error)) is not None


def _text(error: Hit) -> str:
    # In a source checkout, the path does not start at the package.
    frame = re.sub(r"^/\S*/(?=vllm/)", "", error.frame)
    return f"{frame}\n{error.quote}".lower()
