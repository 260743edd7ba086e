"""A virtual board's memory is the host's, so a CPU tensor can stand at the address of a CUDA one."""

import torch

CPU = torch.device("cpu")


def on_host(value):
    """`value` for a CPU kernel. Like a node of a CUDA graph, the result keeps addresses and no device memory alive."""
    match value:
        case torch.Tensor(is_cuda=True):
            held = value.untyped_storage()
            storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), CPU, held.nbytes())
            view = torch.empty(0, dtype=value.dtype, device=CPU)
            return view.set_(storage, value.storage_offset(), value.shape, value.stride())
        case list() | tuple():
            return [on_host(each) for each in value]
        case dict():
            return {name: on_host(each) for name, each in value.items()}
        case torch.device():
            return CPU
        case torch.Generator() if value.device.type == "cuda":
            # Each launch advances the offset, so the CPU's numbers repeat exactly when the board's would.
            return torch.Generator().manual_seed(hash((value.initial_seed(), value.get_offset())) % 2**32)
    return value


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []
