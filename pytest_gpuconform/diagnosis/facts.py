"""What is known about the board, the stack and the failing call. None always means "not known"."""

import re

from msgspec import Struct
from msgspec.structs import replace

from pytest_gpuconform.diagnosis.frames import is_mla, is_vision, kernel_in, missing_in, quantization_in
from pytest_gpuconform.results.record import Check, Target

_KERNEL_OF_FAMILY = {
    "rms_norm": "small op",
    "silu_and_mul": "small op",
    "rotary_embedding": "small op",
    "reshape_and_cache_flash": "attention",  # Triton attention brings its own cache write.
    "fa2_fwd": "attention",
    "fa3_fwd": "attention",
    "torch": "torch",
}
_KERNEL_OF_STAGE = {"tensor": "torch", "gemm": "torch", "triton": "Triton", "attention": "attention"}
_QUANTIZATION_OF_FAMILY = {
    "cutlass_fp8_per_tensor": "FP8",
    "cutlass_fp8_blockwise": "block FP8",
    "cutlass_int8": "INT8",
    "nvfp4": "NVFP4",
    "nvfp4_quant": "NVFP4",
    "marlin": "weight-only",
}
_QUANTIZATION_OF_VARIANT = {"fp8": "FP8", "fp8_block": "block FP8"}
_RELEASE = re.compile(r"\d{1,4}(?:\.\d{1,4}){1,2}")


class Facts(Struct, frozen=True, kw_only=True):
    gpu: str | None = None
    sm: int | None = None
    integrated: bool | None = None
    host_arch: str | None = None
    driver: str | None = None
    driver_cuda: str | None = None
    torch_cuda: str | None = None
    vllm: str | None = None
    torch: str | None = None
    triton: str | None = None
    ptxas: str | None = None  # The path of the system toolkit's.
    library_path: bool | None = None  # Whether LD_LIBRARY_PATH is set.
    stage: str | None = None
    family: str | None = None
    # "attention", "encoder attention", "MoE", "GDN", "all-reduce", "linear", "DeepGEMM", "sampler", "small op",
    # "Triton" or "torch".
    kernel: str | None = None
    quantization: str | None = None  # "FP8", "block FP8", "INT8", "NVFP4" or "weight-only".
    vision: bool | None = None
    mla: bool | None = None
    missing: str | None = None  # What a compile or a download at first use did not find, in words.
    torch_works: bool | None = None

    @classmethod
    def of(cls, target: Target, check: Check | None = None, torch_works: bool | None = None) -> "Facts":
        stack = target.stack
        facts = cls(
            gpu=target.name or None,
            sm=target.sm,
            integrated=target.integrated,
            host_arch=stack.host_arch or None,
            driver=target.driver,
            driver_cuda=target.driver_cuda,
            torch_cuda=stack.torch_cuda,
            vllm=stack.versions.get("vllm"),
            torch=stack.versions.get("torch"),
            triton=stack.versions.get("triton"),
            ptxas=stack.tools.get("system_ptxas_path"),
            library_path=bool(stack.env.get("LD_LIBRARY_PATH")),
            torch_works=torch_works,
        )
        return facts._about(check) if check else facts

    def at(self, call: str) -> "Facts":
        """Adds what the innermost frames of a failure say about the kernel, where that is not known yet."""
        quantization = quantization_in(call)
        sharper = quantization == "block FP8" and self.quantization == "FP8" and not self.family
        return replace(
            self,
            kernel=self.kernel or kernel_in(call),
            quantization=quantization if sharper else self.quantization or quantization,
            vision=self.vision or is_vision(call) or None,
            mla=is_mla(call) or self.mla,
            missing=self.missing or missing_in(call),
        )

    def _about(self, check: Check) -> "Facts":
        family = check.family or ""
        quantization = _QUANTIZATION_OF_FAMILY.get(family)
        facts = replace(
            self,
            stage=check.stage,
            family=check.family,
            kernel=_KERNEL_OF_FAMILY.get(family) or _KERNEL_OF_STAGE.get(check.stage),
            quantization=quantization or _QUANTIZATION_OF_VARIANT.get(str(check.params.get("variant"))),
        )
        # Lines of the audit list every gap of the build, and not only the one that was met.
        evidence = [line for line in (check.finding.evidence if check.finding else ()) if not line.startswith("static")]
        return facts.at("\n".join([check.id, *evidence]))


def release_of(version: str | None) -> str | None:
    """ "0.21.1" from "0.21.1rc1.dev5+gabc". A build without git tags calls itself 0.1.dev, which says nothing."""
    match = _RELEASE.match(version or "")
    return match[0] if match and not match.string.startswith(("0.1.dev", "0.0.0")) else None
