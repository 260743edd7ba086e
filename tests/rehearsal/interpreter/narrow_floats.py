"""The interpreter keeps BF16 and FP8 as their bits, and would add those as integers. Here they are numbers."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.rehearsal.hooks import around

_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def numbers(handle):
    if handle.dtype.name not in _NARROW or handle.data.dtype == bool:
        return handle.data
    return torch.from_numpy(np.array(handle.data)).view(_NARROW[handle.dtype.name][0]).float().numpy()


def handle_of(values, dtype):
    """`values`, rounded to `dtype`. FP8 saturates, as in Triton's code for a GPU."""
    if dtype.name not in _NARROW:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)
    kind, bits = _NARROW[dtype.name]
    wide = torch.from_numpy(np.array(values, np.float32))
    if dtype.is_fp8():
        wide = wide.clamp(torch.finfo(kind).min, torch.finfo(kind).max)
    return TensorHandle(wide.to(kind).view(bits).numpy(), dtype)


def install():
    # Only for speed: the lookup builds its table anew on every call, and each integer sum is done twice.
    by_type, scalar_types = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda dtype: (
        scalar_types.get(dtype.scalar.name) or scalar_types.setdefault(dtype.scalar.name, by_type(dtype.scalar))
    )
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

    for name in ("unary_op", "binary_op"):
        around(InterpreterBuilder, name)(_elementwise)
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_fma = lambda _, x, y, z: handle_of(numbers(x) * numbers(y) + numbers(z), z.dtype.scalar)
    InterpreterBuilder.get_bf16 = lambda _, value: handle_of(np.array([value]), tl.bfloat16)


def _elementwise(real, builder, *operands_and_function):
    *operands, function = operands_and_function
    if operands[0].dtype.name not in _NARROW:
        return real(builder, *operands_and_function)
    values = function(*map(numbers, operands))
    return handle_of(values, tl.int1 if values.dtype == bool else operands[0].dtype)


def _cast(_, source, to, rounding=None):
    return handle_of(numbers(source), to.scalar)


def _dot(_, a, b, total, *options):
    wide = np.float32 if total.dtype.is_floating() else np.float64  # BLAS has no product of integers.
    return handle_of(numbers(a).astype(wide) @ numbers(b).astype(wide) + numbers(total), total.dtype.scalar)
