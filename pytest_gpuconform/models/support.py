"""Refuses, before any long work, a model that the installed vLLM cannot know. Reads its sources; imports nothing."""

from importlib import metadata

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.models.architecture import Architecture
from pytest_gpuconform.models.config import Section
from pytest_gpuconform.util.packages import package_folder

_TRUST = "--gpuconform-trust-remote-code"


def require_support(config: Section, model: Architecture, trust_remote_code: bool) -> None:
    if config.values.get("is_encoder_decoder"):
        raise InputError(f"{model.name} is an encoder-decoder model, which cannot start from a config.json alone")
    registry = _sources("vllm", "model_executor/models/registry.py")
    if not registry or _has_plugins():
        return
    vllm = f"vLLM {metadata.version('vllm')}"
    methods = _sources("vllm", "model_executor/layers/quantization/__init__.py")
    if model.quantization and methods and f'"{model.quantization.method}"' not in methods:
        raise InputError(f"{vllm} does not know the quantization method {model.quantization.method!r}")
    has_code = "auto_map" in config.values
    if has_code and trust_remote_code:
        return
    classes = _sources("transformers", "models/auto/*.py")  # vLLM falls back to the models of transformers.
    advice = f"; it brings its own code, which {_TRUST} allows" if has_code else ""
    if not any(f'"{name}"' in registry + classes for name in config.values["architectures"]):
        raise InputError(f"{vllm} does not know the architecture {model.name!r}{advice}")
    model_type = config.word("model_type")
    if model_type is None:
        raise config.wrong("model_type", 'a name such as "llama"')
    config_classes = classes + _sources("vllm", "transformers_utils/config.py")
    if classes and f'"{model_type}"' not in config_classes and f" {model_type}=" not in config_classes:
        raise InputError(f"neither {vllm} nor its transformers knows the model_type {model_type!r}{advice}")


def _sources(package: str, pattern: str) -> str:
    folder = package_folder(package)
    return "".join(file.read_text(errors="replace") for file in folder.glob(pattern)) if folder else ""


def _has_plugins() -> bool:
    """Another package can register any architecture or quantization, so then only the engine can tell."""
    return any(not plugin.module.startswith("vllm.") for plugin in metadata.entry_points(group="vllm.general_plugins"))
