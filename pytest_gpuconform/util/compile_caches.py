"""The folders in which the stack keeps what it compiles and tunes. Virtual boards and trials never use the user's."""

from pathlib import Path

TRITON, FLASHINFER = "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"
_FOLDERS = {
    TRITON: "triton",
    FLASHINFER: "flashinfer",
    "CUTE_DSL_CACHE_DIR": "cute",
    "DG_JIT_CACHE_DIR": "deep-gemm",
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
