"""The folders in which the stack keeps what it compiles and tunes. Virtual boards and trials never use the user's."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

TRITON, FLASHINFER = "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"
_FOLDERS = {
    TRITON: "triton",
    FLASHINFER: "flashinfer",
    "CUTE_DSL_CACHE_DIR": "cute",
    "DG_JIT_CACHE_DIR": "deep-gemm",
    "HUMMING_CACHE_DIR": "humming",
    "PYTORCH_KERNEL_CACHE_PATH": "torch-kernels",
    "TILELANG_CACHE_DIR": "tilelang",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "VLLM_CACHE_ROOT": "vllm",
}
VARIABLES = tuple(_FOLDERS)


def variables(root: Path, *, elsewhere: dict[str, Path]) -> dict[str, str]:
    """The variables that move every cache to a folder under `root`, or to the one that `elsewhere` names for it."""
    folders = {name: root / folder for name, folder in _FOLDERS.items()} | elsewhere
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    return {name: str(folder) for name, folder in folders.items()}


def by_assembler(env: Mapping[str, str]) -> dict[str, str]:
    """Inductor and vLLM do not key their caches on ptxas, so code that another one built would hide a fault."""
    chosen = sorted((name, value) for name, value in env.items() if "PTXAS" in name and value)
    digest = hashlib.sha256(repr(chosen).encode()).hexdigest()[:12]
    names = ("TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
    return {name: f"{env[name]}-{digest}" for name in names if chosen and name in env}
