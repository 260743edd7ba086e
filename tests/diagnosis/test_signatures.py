"""Each kind of fault is found, and what only looks like one is not."""

import pytest

from tests.diagnosis.logs import NO_IMAGE, SEE_ABOVE, STARTED, codes, explain, logged, traceback

FAULTS = """\
no-kernel-image-torch | PyTorch no longer supports this GPU because it is too old.
no-kernel-image-extension | RuntimeError: flashinfer sampling failed with error code no kernel image is available
no-kernel-image-attention | CUDA error (hopper/flash_fwd_launch_template.h:9): no kernel image is available
cutlass-error-internal | RuntimeError: [FP4 gemm Runner] Failed to run cutlass FP4 gemm on sm120. Error: Error Internal
cutlass-error-internal | RuntimeError: cutlass_gemm_caller, /src/gemm.cuh:52, Invalid status
wrong-arch-kernel | RuntimeError: Assertion error (csrc/apis/gemm.hpp:99): Unsupported architecture
wrong-arch-kernel | RuntimeError: CUDA driver error (csrc/jit/handle.hpp:9): 200 (device kernel image is invalid)
out-of-shared-memory | OutOfResources: Required 131072 B > Hardware limit 65536 B
wrong-arch-kernel | NotImplementedError: This fusion requires an SM100-class GPU.
wrong-arch-kernel | RuntimeError: Expected a.dtype() == torch::kInt8 to be true, but got false.
no-compiled-scaled-mm | NotImplementedError: No compiled nvfp4 quantization kernel for SM 110
no-compiled-scaled-mm | RuntimeError: Int8 not supported on SM121. Use FP8 quantization instead
ptxas-unknown-gpu | ptxas fatal   : Value 'sm_103a' is not defined for option 'gpu-name'
ptx-newer-than-driver | Search for `cudaErrorUnsupportedPtxVersion' in the documentation
driver-too-old | nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.9
driver-too-old | cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version
driver-mismatch | RuntimeError: Error 804: forward compatibility was attempted on non supported HW
fabric-not-ready | RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized
no-driver | RuntimeError: Found no NVIDIA driver on your system.
gpu-not-visible | RuntimeError: No CUDA GPUs are available
libcudart-mismatch | ImportError: libcudart.so.11.0: cannot open shared object file: No such file or directory
mixed-cuda-libraries | ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4
cublas-failure | RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmul`
cpu-only-torch | ImportError: libtorch_cuda.so: cannot open shared object file: No such file or directory
torch-abi-mismatch | ImportError: /env/vllm/_C.abi3.so: undefined symbol: _ZNK3c106SymInt6sym_neERKS0_
extension-import-failed | ModuleNotFoundError: No module named 'vllm._C'
out-of-shared-memory | OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.
unsupported-dtype | ptxas /tmp/a.ptx, line 7; error   : Feature '.bf16' requires .target sm_80 or higher
unsupported-dtype | ValueError: NVFP4 KV cache requires an SM100-family GPU
unsupported-attention-backend | ValueError: No valid attention backend found. Reasons: compute capability not supported
unsupported-attention-backend | RuntimeError: Sparse Attention Forward Kernel is only supported on SM90a
flashinfer-jit-toolchain | RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist
flashinfer-jit-toolchain | /env/flashinfer/sampling.cuh:9: fatal error: curand.h: No such file or directory
no-c-compiler | /tmp/main.c:5:10: fatal error: Python.h: No such file or directory
cuda-graph-capture | RuntimeError: CUDA error: operation failed due to a previous error during capture
nvml-not-supported | vllm.third_party.pynvml.NVMLError_NoPermission: Insufficient Permissions
uuid-visible-devices | ValueError: invalid literal for int() with base 10: 'GPU-0a1b2c3d'
nccl-p2p-hang | [E ProcessGroupNCCL.cpp:474] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)
fatal-signal | Worker VllmWorkerProcess pid 12 died, exit code: -11
fatal-signal | Fatal Python error: Segmentation fault
illegal-memory-access | torch.AcceleratorError: CUDA error: an illegal instruction was encountered
no-kernel-image-torch | nvrtc: error: invalid value for --gpu-architecture (-arch)
no-kernel-image-extension | RuntimeError: RMSNorm failed with error code no kernel image is available
no-kernel-image-extension | Error no kernel image is available at line 7 in file /src/csrc/ops.cu
no-kernel-image-attention | kernel `fmha_cutlassF_f16_sm80` is for sm80-sm100, but was built for sm50
cutlass-error-internal | RuntimeError: GEMM initialization failed
cutlass-error-internal | RuntimeError: Worker failed with error 'Error Internal', please check the stack trace
wrong-arch-kernel | tvm.error.InternalError: Assertion error (deepgemm/a.hpp:5): Unsupported architecture
ptx-newer-than-driver | RuntimeError: CUDA driver error: a PTX JIT compilation failed
driver-mismatch | kernel version 570.1.0 does not match DSO version 580.2.0
libcudart-mismatch | The detected CUDA version (12.8) mismatches the version that was used to compile PyTorch (13.0).
cublas-failure | Invalid handle. Cannot load symbol cublasLtCreate
cpu-only-torch | ImportError: libc10_cuda.so: cannot open sha
torch-abi-mismatch | ImportError: vllm/_C.abi3.so: undefined symbol _ZN3c104cuda9SetDeviceEi
out-of-shared-memory | No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 147456
unsupported-dtype | RuntimeError: cutlassF: no kernel found to launch!
unsupported-attention-backend | NotImplementedError: TritonMLA V1 with FP8 KV cache not yet supported
flashinfer-jit-toolchain | RuntimeError: Ninja build failed. Ninja output:
cuda-graph-capture | RuntimeError: CUDA graph capturing detected at an inappropriate time.
nvml-not-supported | Could not get GPU memory info. Not Supported
fatal-signal | RuntimeError: Engine core initialization failed. Failed core proc(s): {'EngineCore_0': -11}
wrong-arch-kernel | RuntimeError: Failed to open: /env/deep_gemm/include/impls/sm121_logits.cuh
wrong-arch-kernel | RuntimeError: Error occurred when running GEMM! (Kernel: bmm_Bfloat16_t128x8_sm100f)
wrong-arch-kernel | Attempting to use SM80_16x8x16_F16 without CUTE_ARCH_MMA_SM80_ENABLED
wrong-arch-kernel | ValueError: fused_norm supports compute capability 10.0 only, got 12.0
unsupported-dtype | ValueError: This GPU does not support bfloat16
unsupported-dtype | error   : Feature 'f16 arithmetic and compare instructions' requires .target sm_53 or higher
unsupported-attention-backend | RuntimeError: flashinfer/decode.cuh:40: Unsupported group_size: 7
flashinfer-jit-toolchain | RuntimeError: No supported CUDA architectures found for major versions [12].
ecc-errors | RuntimeError: CUDA error: uncorrectable ECC error encountered
cpu-only-torch | RuntimeError: PyTorch was compiled without CUDA support
gpu-not-visible | RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.
uuid-visible-devices | ValueError: Non-integer device ID 'MIG-0a1b' is not supported by cuda.
nvml-not-supported | RuntimeError: r.nvmlInit_v2_ INTERNAL ASSERT FAILED at "driver_api.cpp":70
flashinfer-jit-toolchain | RuntimeError: No runnable CUDA toolkit was found.
flashinfer-jit-toolchain | ValueError: b12x fused MoE requires CUDA 13 or later. Current CUDA version: 12.9.
out-of-shared-memory | RuntimeError: GPU lacks the shared memory resources to run fused_moe kernel
out-of-shared-memory | RuntimeError: MoE grouped GEMM requires 131072 bytes shared memory but device supports 101376
out-of-shared-memory | RuntimeError: Failed to set max dynamic shared memory size, error: invalid argument
no-kernel-image-extension | RuntimeError: flashinfer: Failed to set smem: no kernel image is available
no-compiled-scaled-mm | NotImplementedError: No compiled silu_and_mul nvfp4 quantization kernel for SM 110
cutlass-error-internal | RuntimeError: Failed to run MXFP4 GEMM
cuda-graph-capture | RuntimeError: plan() must be called outside CUDA Graph capture
unsupported-moe-backend | ValueError: No MXFP8 MoE backends available.
unsupported-dtype | Failed to find a kernel that can implement the WNA16 linear layer. Marlin requires capability 80
unsupported-attention-backend | AssertionError('Only FlashInfer backend is supported')
unsupported-attention-backend | AssertionError: SM120 forward does not support paged KV or block sparsity
unsupported-attention-backend | NotImplementedError: FP8 Triton MLA not yet supported
unsupported-attention-backend | RuntimeError: cudnn SDPA operation requires Ampere and above
wrong-arch-kernel | AssertionError: Only SM 9.x is supported
wrong-arch-kernel | RuntimeError: These kernels require compute capability 10.0 or 10.3 (got 12.1)
wrong-arch-kernel | RuntimeError: Arch unsupported for MoE GEMM
out-of-shared-memory | InternalError: BatchDecodeWithPagedKVCache failed with error invalid argument
wsl-no-pinned-memory | RuntimeError: UVA is not available
cute-dsl-mismatch | ImportError: cannot import name 'ceil' from 'cutlass.cute.core'
flashinfer-version-mismatch | RuntimeError: flashinfer-jit-cache version (1.0) does not match flashinfer version (1.1).
flashinfer-workspace | RuntimeError: Buffer overflow when allocating memory for batch_prefill_tmp_s
flashinfer-jit-toolchain | RuntimeError: Assertion error (csrc/apis/../jit/kernel_runtime.hpp:4): exit_code == 0
missing-kernel-package | RuntimeError: DeepGEMM backend is unavailable in the current vLLM environment
custom-all-reduce-ipc | Failed: Cuda error /src/custom_all_reduce.cuh:4 'invalid argument'
nvlink-multicast | Failed to bind NVLink SHARP (NVLS) Multicast memory
nvlink-multicast | RuntimeError: [SymmDeviceMemory] Device does not support multicasting.
nccl-failure | Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000
driver-fault | RuntimeError: CUDA driver error: device not ready
compile-failure | RuntimeError: vLLM failed to compile the model.
"""
OTHER_ERRORS = """\
out-of-memory | RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`
kv-cache-too-small | ValueError: No available memory for the cache blocks.
model-access | OSError: You are trying to access a gated repo.
model-config | ValueError: Model architectures ['NewForCausalLM'] are not supported for now.
too-few-gpus | RuntimeError: CUDA error: invalid device ordinal
gpu-busy | torch.AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable
out-of-memory | RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/c10/cuda/CUDACachingAllocator.cpp":1154
too-few-gpus | ValueError: World size (4) is larger than the number of available GPUs (2) in this node.
bad-serve-flag | vllm: error: unrecognized arguments: --swap-space 4
ranks-cannot-connect | RuntimeError: Gloo connectFullMesh failed with no error
port-in-use | OSError: [Errno 98] Address already in use
device-side-assert | RuntimeError: CUDA error: device-side assert triggered
"""
GB10_RANGE = """UserWarning:
    Found GPU0 {} which is of cuda capability {}.
    Minimum and Maximum cuda capability supported by this version of PyTorch is
    ({}) - ({})"""
BUILT_FOR = """UserWarning: Found GPU0 X which is of compute capability (CC) {}.
The following list shows the CCs this version of PyTorch was built for and the hardware CCs it supports:
- 8.0 which supports hardware CC >=8.0,<9.0 except {{8.7}}
- 12.0 which supports hardware CC >=12.0,<13.0"""


def rows(table):
    return [row.split(" | ") for row in table.splitlines()]


@pytest.mark.parametrize(("code", "message"), rows(FAULTS))
def test_fault_is_found_once_and_quoted(code, message):
    (finding,) = explain(logged("ERROR", message), message, SEE_ABOVE).findings
    assert (finding.code, finding.line, finding.evidence) == (code, 1, [" ".join(message.split())])


@pytest.mark.parametrize(("code", "message"), rows(OTHER_ERRORS))
def test_other_error_is_named_and_explains_the_crash_after_it(code, message):
    explanation = explain(message, "CUDA error: operation failed due to a previous error during capture", "SIGSEGV")
    assert [note.code for note in explanation.notes] == [code]
    assert explanation.unrecognised is None
    assert bool(explanation.findings) == code.startswith(("model-", "too-few", "bad-serve"))  # A server outlives these.


@pytest.mark.parametrize(
    "log",
    [
        "\n".join(traceback("KeyError: 'x'", 'a.py:f:check(ok, "Torch not compiled with CUDA enabled")')),
        'raise AssertionError("Torch not compiled with CUDA enabled")',
        'raise ValueError(\n    "Bfloat16 is only supported on GPUs with compute capability "',
        '│ ❱ 293 │   │   raise AssertionError("Torch not compiled with CUDA enabled") │',
        '    if "no kernel image is available" in str(error):',
        "# Works around CUBLAS_STATUS_EXECUTION_FAILED on old drivers",
        "me@box:~$ grep 'illegal memory access' server.log",
        logged("INFO", f"Received request c-1: prompt: 'Why?\\nERROR 01-02 03:04:05 {NO_IMAGE}'"),
        logged("INFO", "non-default args: {'served_model_name': 'segmentation fault'}"),
        logged("DEBUG", "Reasons: FlashMLA is only supported on Hopper"),
        logged("ERROR", "Cannot use FA version 2 is not supported due to FA2 is only supported on devices with sm_80"),
        logged("WARNING", *traceback("ImportError: deep_gemm.so: undefined symbol: _ZN3c104cuda9SetDeviceEi")),
        "a.py:7: RuntimeWarning: Failed to read commit hash:\nNo module named 'vllm._version'",
        "host:1:1 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file",
        "ValueError: Unsupported architecture LlamaForCausalLM for this GPU runner",
        "HTTP 500 Internal Server Error\nInternal details follow",
        "Worker pid 12 died, exit code: -15",
        "ModuleNotFoundError: No module named 'torch'",
        "ValueError: NewForCausalLM does not support fp8 weights",
        "ValueError: Unsupported group_size = 7 for this checkpoint",
        "Free memory before CUDA graph capture: 11 GiB",
        "TypeError: Model.forward does not support kwargs",
        "OSError: Not enough shared memory in /dev/shm",
        "ValueError: Failed to find a kernel that can implement the WNA16 linear layer. Reasons: bad group size",
        GB10_RANGE.format("NVIDIA GB10", "12.1", "8.0", "12.0"),
        BUILT_FOR.format("12.1"),
        BUILT_FOR.format("8.7"),
    ],
)
def test_no_alarm(log):
    assert codes(log) == []


@pytest.mark.parametrize(
    "warning",
    [
        GB10_RANGE.format("Tesla V100", "7.0", "7.5", "12.0"),
        GB10_RANGE.format("NVIDIA B200", "10.0", "5.0", "9.0"),
        BUILT_FOR.format("11.0"),
    ],
)
def test_a_true_capability_warning_is_the_root_cause(warning):
    crash = traceback(NO_IMAGE, "vllm/_custom_ops.py:rms_norm:torch.ops._C.rms_norm(out)")
    assert codes(warning, *crash) == ["no-kernel-image-torch"]


def test_a_warning_is_the_cause_unless_the_server_then_starts():
    warning = logged("WARNING", "Failed to import from vllm._C with ImportError('libcudart.so.12: cannot open')")
    assert codes(warning, "AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'") == [
        "libcudart-mismatch"
    ]
    assert codes(warning, STARTED) == []


def test_faults_are_in_order_without_their_consequences():
    fault = "RuntimeError: CUDA error: an illegal memory access was encountered"
    after = ["CUBLAS_STATUS_EXECUTION_FAILED", "NCCL error: unhandled cuda error", "Segmentation fault (core dumped)"]
    assert codes(fault, *after, "nvcc: not found") == ["illegal-memory-access", "flashinfer-jit-toolchain"]


def test_an_unknown_error_is_quoted_and_not_guessed():
    explanation = explain(logged("ERROR", *traceback("KeyError: 'layers.0'")), SEE_ABOVE)
    assert (explanation.findings, explanation.unrecognised) == ([], "line 2: KeyError: 'layers.0'")
    assert "not in this log" in explain(SEE_ABOVE).unrecognised
