"""An attention layer of vLLM's own: it picks the back end, writes the KV cache in that one's layout, and reads it."""

from __future__ import annotations

import itertools
import math
from typing import Any

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.device import Device
from pytest_gpuconform.errors import Unavailable
from pytest_gpuconform.oracles.attention import problems
from pytest_gpuconform.oracles.attention_shapes import Operands, Shape
from pytest_gpuconform.stack.engine import choices, context
from pytest_gpuconform.stack.probing import call, find, find_optional

_NAME = "model.layers.0.self_attn.attn"
_LAYER = ("vllm.model_executor.layers.attention:Attention", "vllm.attention:Attention")
_VISION_LAYER = ("vllm.model_executor.layers.attention.mm_encoder_attention:MMEncoderAttention",)
_UTILS = "vllm.v1.attention.backends.utils"
_CACHE = "vllm.v1.kv_cache_interface"


class AttentionLayer:
    """Takes the operands of a "prefill" shape, whose sequences each get pages of their own."""

    def __init__(self, device: Device, config: Any, shape: Shape, layer: Any) -> None:
        self._device, self._config, self._layer = device, config, layer
        self._lengths = [keys for _, keys in shape.lengths]
        backend, spec = layer.get_attn_backend(), _cache_spec(config, shape, layer)
        self._page_size: int = spec.block_size
        # Interleaved, so that no sequence's pages are adjacent. As in an engine, page 0 holds nothing.
        pages = len(self._lengths) * math.ceil(context.MOST_TOKENS / self._page_size)
        self._table = torch.arange(1, pages + 1, dtype=torch.int32).reshape(-1, len(self._lengths)).T.contiguous()
        cache = device.put(_empty_cache(config, backend, spec, pages + 1))
        layer.kv_cache = [cache] if isinstance(layer.kv_cache, list) else cache
        self._builder = call(backend.get_builder_cls(), spec, [_NAME], config, cache.device)

    def prefill(self, operands: Operands) -> torch.Tensor:
        return self._step(operands.q, operands.k, operands.v, self._lengths)

    def decode(self, operands: Operands, prefilled: torch.Tensor) -> torch.Tensor:
        """`prefilled`, with each sequence's last token computed again as a decode step over the cache."""
        last = [end - 1 for end in itertools.accumulate(self._lengths)]
        decoded = self._step(operands.q[last], operands.k[last], operands.v[last], [1] * len(last))
        self._device.settle()
        return prefilled.cpu().index_copy(0, torch.tensor(last), decoded.cpu())

    def _step(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, new: list[int]) -> torch.Tensor:
        common = self._describe(new)
        metadata = {_NAME: self._builder.build(0, common)}
        forward = find("vllm.forward_context:set_forward_context")
        with call(forward, metadata, self._config, slot_mapping={_NAME: common.slot_mapping}), torch.inference_mode():
            return self._layer(*(self._device.put(part.flatten(1)) for part in (q, k, v))).view(q.shape)

    def _describe(self, new: list[int]) -> Any:
        """A batch in which the last `new` tokens of each sequence are the queries."""
        slots = []
        for row, length, count in zip(self._table, self._lengths, new, strict=True):
            positions = torch.arange(length - count, length)
            slots.append(row[positions // self._page_size].long() * self._page_size + positions % self._page_size)
        starts = torch.tensor([0, *itertools.accumulate(new)], dtype=torch.int32)
        lengths = torch.tensor(self._lengths, dtype=torch.int32)
        return call(
            find("vllm.v1.attention.backend:CommonAttentionMetadata", f"{_UTILS}:CommonAttentionMetadata"),
            query_start_loc=self._device.put(starts),
            query_start_loc_cpu=starts,
            seq_lens=self._device.put(lengths),
            seq_lens_cpu=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_computed_tokens_cpu=lengths - starts.diff(),
            num_reqs=len(new),
            num_actual_tokens=sum(new),
            max_query_len=max(new),
            max_seq_len=max(self._lengths),
            block_table_tensor=self._device.put(self._table),
            slot_mapping=self._device.put(torch.cat(slots)),
        )


def expect_attention(device: Device, shape: Shape, role: str) -> None:
    """Checks a prefill and a decode step of a decoder's layer. The back end is recorded under `role` first."""
    heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads, "head_dim": shape.head}
    with context.configured(device, shape.dtype, hidden_size=shape.heads * shape.head, **heads) as config:
        with context.loading(device, config):
            built = find(*_LAYER)(
                shape.heads, shape.head, shape.scale, shape.kv_heads, cache_config=config.cache_config, prefix=_NAME
            )
        backend = choices.attention_backend(built)
        context.record(device, role, backend)
        try:
            call(built.process_weights_after_loading, act_dtype=config.model_config.dtype)
            layer = AttentionLayer(device, config, shape, built)
        except (AttributeError, TypeError) as error:
            raise Unavailable(f"this vLLM sets up {backend} in a way that the suite does not know: {error}") from error
        for problem in problems(shape):
            prefilled = layer.prefill(problem.operands)
            device.expect(prefilled, problem.compare)
            device.expect(layer.decode(problem.operands, prefilled), problem.compare)


def expect_vision_attention(device: Device, shape: Shape, role: str) -> None:
    """Checks a vision encoder's layer, which has no cache and back ends of its own."""
    with context.configured(device, shape.dtype) as config:
        with context.loading(device, config):
            layer = find(*_VISION_LAYER)(shape.heads, shape.head, shape.scale)
        context.record(device, role, layer.attn_backend.name)
        for problem in problems(shape):
            operands = problem.operands.to(device.put)
            longest = torch.tensor(shape.most_keys)
            with torch.inference_mode():
                out = layer(operands.q[None], operands.k[None], operands.v[None], operands.query_starts, longest)
            device.expect(out.reshape(operands.q.shape), problem.compare)


def _cache_spec(config: Any, shape: Shape, layer: Any) -> Any:
    if settle_block_size := find_optional("vllm.platforms:current_platform.update_block_size_for_backend"):
        settle_block_size(config)
    spec = call(
        find(f"{_CACHE}:FullAttentionSpec", f"{_CACHE}:AttentionSpec"),
        block_size=config.cache_config.block_size,
        num_kv_heads=shape.kv_heads,
        head_size=shape.head,
        dtype=config.model_config.dtype,
        use_mla=False,
    )
    customize = getattr(layer.get_attn_backend(), "customize_spec", None)
    return customize(spec) if customize else spec


def _empty_cache(config: Any, backend: Any, spec: Any, pages: int) -> torch.Tensor:
    """On the CPU, with the strides that the engine would give it."""
    if hasattr(backend, "get_kv_cache_shape"):
        size = backend.get_kv_cache_shape(pages, spec.block_size, spec.num_kv_heads, spec.head_size)
        try:
            order = list(backend.get_kv_cache_stride_order())
        except (AttributeError, NotImplementedError):
            order = list(range(len(size)))
        stored = torch.zeros([size[axis] for axis in order], dtype=spec.dtype)
        return stored.permute([order.index(axis) for axis in range(len(order))])
    names = [layout.name for layout in find(f"{_UTILS}:get_supported_kv_cache_layouts")([backend])]
    layout = find(f"{_UTILS}:resolve_kv_cache_layout")(config, [names])
    size = find(f"{_CACHE}:compute_layer_kv_cache_shape_bytes")(spec, pages)
    _, *strides = find(f"{_CACHE}:compute_layout_strides")(spec, pages, 1, layout)
    return torch.zeros(math.prod(size), dtype=torch.int8).as_strided(size, strides).view(spec.dtype)
