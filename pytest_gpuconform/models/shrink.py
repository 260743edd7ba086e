"""Cuts a model's config down to its first layers, keeping one of each kind and every size."""

import copy
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_gpuconform.models import copy_code, trusted
from pytest_gpuconform.models.architecture import LAYER_COUNT, Architecture, describe
from pytest_gpuconform.models.config import CONFIG_NAME, Section, read_config
from pytest_gpuconform.models.quantization import GPTQ_MODULES, GPTQ_MODULES_KEY
from pytest_gpuconform.util.files import cache_dir, write_atomically

_FEWEST_LAYERS, _MOST_LAYERS = 2, 8
# Every so many layers, one is of another kind.
_PERIODS = (
    "attn_layer_period",
    "decoder_sparse_step",
    "expert_layer_period",
    "full_attention_interval",
    "interleave_moe_layer_step",
    "no_rope_layer_interval",
    "sliding_window_pattern",
)
_LAYER_NUMBERS = ("_layers", "_layer_ids", "_layer_indices", "_idxs")
_PATTERNS = ("hybrid_override_pattern",)  # One letter a layer.


@dataclass(frozen=True)
class SmallModel:
    folder: Path
    weight_bytes: int
    multimodal: bool
    quantized: bool
    notes: list[str]


def write(source: Path) -> SmallModel:
    """The folder depends only on the config, because vLLM keys its compile cache on the path."""
    config = read_config(source / CONFIG_NAME)
    model, small = describe(config), cut(config)
    folder = cache_dir("models", "cut-" + hashlib.sha256(os.fsencode(source) + small.dumps().encode()).hexdigest()[:16])
    write_atomically(folder / CONFIG_NAME, small.dumps())
    if trusted():
        copy_code(source, folder)
    kept = small.language_model().size(*LAYER_COUNT) or _FEWEST_LAYERS
    notes = [
        f"{model.name} ran with {kept} layers and dummy weights, which prove start-up and no numbers. A pass covers "
        "start-up and kernels, not the model's quality or whether it fits in memory."
    ]
    if model.multimodal:
        notes.append("The engine ran the language model only: media encoders need processor files.")
    if model.quantization and model.quantization.kind == "other":
        notes.append(f"No kernel check compares numbers for this form of {model.quantization.method} quantization.")
    return SmallModel(folder, _weight_bytes(model, kept), model.multimodal, model.quantization is not None, notes)


def cut(config: Section) -> Section:
    small = Section(copy.deepcopy(config.values))
    text = small.language_model()
    total = text.size(*LAYER_COUNT)
    # Of a run of dense layers before the experts begin, one is enough.
    if text.values.get("first_k_dense_replace"):
        text.values["first_k_dense_replace"] = 1
    kept = min(total or _MOST_LAYERS, _MOST_LAYERS, _layers_for_every_kind(text, total))
    # Some multimodal configs repeat the language model's keys at the top.
    for section in (text, small):
        if section is text or (total and total in map(section.values.get, LAYER_COUNT)):
            _cut_lists(section.values, total, kept)
            section.values[section.key_of(*LAYER_COUNT) or LAYER_COUNT[0]] = kept
    if text.values.get("num_kv_shared_layers"):
        text.values["num_kv_shared_layers"] = 0  # The last layers, which are gone, reuse the cache of earlier ones.
    for section in (small, text):
        quantization = section.values.get("quantization_config")
        if isinstance(quantization, dict) and str(quantization.get("quant_method")).lower() == "gptq":
            # Dummy weights leave the order of columns uninitialised, and a kernel would index with it.
            quantization["desc_act"] = False
            if not quantization.get(GPTQ_MODULES_KEY):
                quantization[GPTQ_MODULES_KEY] = GPTQ_MODULES
    return small


def _layers_for_every_kind(text: Section, total: int | None) -> int:
    needed = [_FEWEST_LAYERS, *(period for key in _PERIODS if type(period := text.values.get(key)) is int)]
    for key, value in text.values.items():
        if _is_per_layer(key, value, total):
            first_of_kind = {repr(entry): index for index, entry in reversed(list(enumerate(value)))}
            needed.append(max(first_of_kind.values()) + 1)
        elif _names_layers(key, value):
            needed.append(min(value) + 1)
    return max(count for count in needed if count <= _MOST_LAYERS)


def _cut_lists(values: dict[str, Any], total: int | None, kept: int) -> None:
    for key, value in values.items():
        if _is_per_layer(key, value, total):
            values[key] = value[:kept]
        elif _names_layers(key, value):
            values[key] = [layer for layer in value if layer < kept]


def _is_per_layer(key: str, value: Any, total: int | None) -> bool:
    listed = isinstance(value, list) and key != "architectures" and not key.endswith(("_token_id", "_token_ids"))
    return (listed or (key in _PATTERNS and isinstance(value, str))) and len(value) == total


def _names_layers(key: str, value: Any) -> bool:
    return key.endswith(_LAYER_NUMBERS) and isinstance(value, list) and {type(item) for item in value} == {int}


def _weight_bytes(model: Architecture, layers: int) -> int:
    """An estimate, with half again for the copies that repacking makes. Embeddings are as large as the LM head."""
    bits = model.quantization.bits if model.quantization else 16
    in_layers = layers * sum(linear.n * linear.k * linear.copies for linear in model.layer) * bits // 8
    return (in_layers + 2 * 2 * sum(linear.n * linear.k for linear in model.unquantized)) * 3 // 2
