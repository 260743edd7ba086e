"""What the CPU computes for ops that have no CPU kernel of their own.

A stand-in names the op's arguments that it reads, and `returned` for the op's results. It serves vLLM's callers and
our checks alike, so a check that misreads an argument disagrees with an engine.
"""

import functools
import importlib
import inspect

from tests.rehearsal.host_views import tensors_in

_MODULES = ["activations", "attention", "layers", "moe", "packed_weights", "products", "quantization", "torch_ops"]
_registered = {}


def stands_for(*ops, unread=()):
    """`unread` are tensors that do not change the result. Any other that a stand-in does not name, it refuses."""

    def register(function):
        parameters = inspect.signature(function).parameters

        def compute(given, returned):
            if unknown := [name for name in given.keys() - {*parameters, *unread} if _holds_data(given[name])]:
                raise NotImplementedError(f"its stand-in does not read {', '.join(sorted(unknown))}")
            given = given | {"returned": returned}
            function(**{name: given[name] for name in given.keys() & parameters})

        _registered.update(dict.fromkeys(ops, compute))
        return function

    return register


def of(op):
    return _all().get(op)


def from_wheel(module, name):
    """Portable code of the vLLM under test, from a module of its quantization utilities."""
    return getattr(importlib.import_module(f"vllm.model_executor.layers.quantization.utils.{module}"), name)


def _holds_data(value):
    return any(tensor.numel() for tensor in tensors_in(value))


@functools.cache
def _all():
    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}")
    return _registered
