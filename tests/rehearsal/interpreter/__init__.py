"""Triton's own interpreter, made to run beside its compiler, in place, and on the types that models use.

All that this folder touches in Triton is private. It has run with Triton 3.5 and 3.8.
"""

import itertools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tests.rehearsal.interpreter import language, narrow_floats

narrow_floats.install()


def step(kernel, arguments, grid):
    """What runs every program of this launch. It holds addresses, and no tensor."""
    given = {
        param.name: arguments[param.name] if param.is_constexpr else _operand(arguments[param.name])
        for param in kernel.params
    }
    extents = (*map(int, grid), 1, 1)[:3]

    def run():
        with language.interpreted(), np.errstate(all="ignore"):
            interpreter.interpreter_builder.set_grid_dim(*extents)
            for z, y, x in itertools.product(*map(range, reversed(extents))):
                interpreter.interpreter_builder.set_grid_idx(x, y, z)
                kernel(**given)

    return run


def _operand(value):
    if isinstance(value, bool | float):
        kind, dtype = (np.bool_, tl.int1) if isinstance(value, bool) else (np.float32, tl.float32)
        return tl.tensor(interpreter.TensorHandle(np.array([value], kind), dtype), dtype)
    return interpreter._implicit_cvt(value)
