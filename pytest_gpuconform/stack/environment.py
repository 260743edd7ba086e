"""What the stack loads and how it reads its surroundings, before any kernel is launched."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import sys
from pathlib import Path

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.errors import Unavailable
from pytest_gpuconform.util.packages import package_folder

_CORE_EXTENSION = re.compile(r"vllm\._(?:moe_)?C(?:_stable_libtorch)?|vllm\.vllm_flash_attn\._vllm_fa2_C")
_CUBLAS = re.compile(r"/\S*/lib(cublas(?:Lt)?)\.so[.\d]*$", re.MULTILINE)


def import_stack(*, with_vllm: bool) -> None:
    """Pays for the imports before a check's deadline begins."""
    importlib.import_module("torch")
    if with_vllm:
        importlib.import_module("vllm._custom_ops")


def torch_is_loaded() -> bool:
    return hasattr(sys.modules.get("torch"), "cuda")


def torch_archs() -> list[str]:
    """`torch.cuda.get_arch_list` answers only where CUDA works, and matters most where it does not."""
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return str(flags or "").split()


def loaded_versions() -> dict[str, str]:
    version = next((version for name, version in loaded_cublas().values() if name == "cublas"), None)
    return {"cublas": version} if version else {}


def loaded_cublas() -> dict[str, tuple[str, str]]:
    """The name and version of each cuBLAS and cuBLASLt in this process, by path."""
    found = {match[0]: match[1] for match in _CUBLAS.finditer(Path("/proc/self/maps").read_text(errors="replace"))}
    return {path: (name, _version(path, name)) for path, name in found.items()}


def extensions(*, core: bool) -> list[str]:
    """The compiled modules that this vLLM ships: those that every engine loads, or the others."""
    folder = package_folder("vllm")
    if folder is None:
        raise Unavailable("vLLM's package folder was not found")
    files = [*folder.glob("_*_C*.so"), *folder.glob("_C*.so"), *folder.glob("vllm_flash_attn/_*_C*.so")]
    names = {".".join((*file.relative_to(folder.parent).parent.parts, file.name.partition(".")[0])) for file in files}
    return sorted(name for name in names if bool(_CORE_EXTENSION.fullmatch(name)) == core)


def import_error(module: str) -> str | None:
    """vLLM logs a warning for an extension that does not load, and later calls its kernels unsupported."""
    importlib.import_module("torch")
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def visible_devices_error(value: str | None) -> str | None:
    """What vLLM makes of the user's own CUDA_VISIBLE_DEVICES, which the runner has replaced to pin this process."""
    from unittest import mock

    from vllm.platforms import current_platform

    translate = getattr(current_platform, "device_id_to_physical_device_id", None)
    if translate is None:
        translate = importlib.import_module("vllm.platforms.cuda").device_id_to_physical_device_id
    with mock.patch.dict(os.environ, {} if value is None else {"CUDA_VISIBLE_DEVICES": value}):
        try:
            translate(0)
        except ValueError as error:
            return f"ValueError: {error}"
    return None


def _version(path: str, name: str) -> str:
    query, parts = getattr(ctypes.CDLL(path), f"{name}GetProperty"), []
    for major_minor_or_patch in range(3):
        value = ctypes.c_int()
        query(major_minor_or_patch, ctypes.byref(value))
        parts.append(str(value.value))
    return ".".join(parts)
