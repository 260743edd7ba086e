"""Swaps `triton.language` for its interpreted form and back: the compiler needs the original between launches."""

import contextlib
import functools
import math
import types

import numpy as np
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tests.rehearsal.interpreter import source
from tests.rehearsal.interpreter.narrow_floats import handle_of, numbers

_ABSENT = object()
_functions = {}
_OWNERS = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base
_AS_IN_NUMPY = ("ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log1p", "log2", "rint", "sin", "sqrt", "tanh")
_LIBDEVICE = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    "div_rn": np.divide,
    "erf": np.vectorize(math.erf),
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "nearbyint": np.rint,
    "pow": np.power,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "signbit": np.signbit,
}


@contextlib.contextmanager
def interpreted():
    _swap([(owner, name, new) for owner, name, _, new in _changes()])
    try:
        yield
    finally:
        _swap([(owner, name, old) for owner, name, old, _ in _changes()])


def _swap(settings):
    for owner, name, value in settings:
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


@functools.cache
def _changes():
    """Each attribute with its two values. Triton takes milliseconds to make its changes, and 3.5 cannot undo them."""
    before = {owner: dict(vars(owner)) for owner in (*_OWNERS, JITFunction, libdevice, cuda, cuda.libdevice)}
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    JITFunction.__call__ = lambda kernel, *args, **kwargs: _function(kernel)(*args, **kwargs)
    tl.reduce = tl.core.reduce = functools.partial(_reduce, tl.reduce)
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None  # Launches do not overlap here.
    for module in (libdevice, cuda.libdevice):
        vars(module).update({name: functools.partial(_apply, function) for name, function in _LIBDEVICE.items()})
    return [
        (owner, name, old.get(name, _ABSENT), new)
        for owner, old in before.items()
        for name, new in vars(owner).items()
        if new is not old.get(name, _ABSENT)
    ]


def _function(kernel):
    """Kept apart from the kernel, which Inductor pickles."""
    if id(kernel) not in _functions:
        _functions[id(kernel)] = kernel, source.function_of(kernel, {id(old): new for _, _, old, new in _changes()})
    return _functions[id(kernel)][1]


def _apply(function, *operands):
    tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
    values = function(*(numbers(tensor.handle) for tensor in tensors))
    shape = max((tensor.shape for tensor in tensors), key=len)
    dtype = tl.int1 if values.dtype == bool else tensors[0].dtype
    return tl.tensor(handle_of(values, dtype), tl.block_type(dtype, list(values.shape)) if shape else dtype)


def _reduce(real, input, axis, combine_fn, keep_dims=False, **_):
    """Neighbours are combined a whole level at a time. The interpreter takes them one by one, and as integers."""
    tensors = input if isinstance(input, tuple | tl.tuple) else (input,)
    known = combine_fn in (tl.standard._sum_combine, tl.standard._elementwise_max, tl.standard._elementwise_min)
    axis, dtype = getattr(axis, "value", axis), tensors[0].dtype
    if known and not (dtype.is_bf16() or dtype.is_fp8()):
        return real(input, axis, combine_fn, keep_dims)
    rank = len(tensors[0].shape)
    arrays = [each.handle.data.ravel() if axis is None else np.moveaxis(each.handle.data, axis, 0) for each in tensors]
    while len(arrays[0]) > 1:
        halves = [_tensor(data[side::2], each) for side in (0, 1) for data, each in zip(arrays, tensors, strict=True)]
        combined = combine_fn(*halves)
        arrays = [each.handle.data for each in (combined if isinstance(combined, tuple) else (combined,))]
    if keep_dims:
        arrays = [data.reshape([1] * rank) if axis is None else np.moveaxis(data, 0, axis) for data in arrays]
    else:
        arrays = [data[0, ...] for data in arrays]
    results = tuple(map(_tensor, arrays, tensors))
    return results if tensors is input else results[0]


def _tensor(data, like):
    kind = tl.block_type(like.dtype, list(data.shape)) if data.ndim else like.dtype
    return tl.tensor(interpreter.TensorHandle(np.atleast_1d(data), like.dtype), kind)
