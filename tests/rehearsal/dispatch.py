"""Takes over the CUDA key of each op: the real kernel is launched on the board, then the CPU writes its results."""

import functools
import re
import warnings

import torch

from tests.rehearsal import launches, stand_ins
from tests.rehearsal.hooks import around
from tests.rehearsal.host_views import on_host, tensors_in

# These launch nothing, and some take or return what Python cannot.
_LEFT_ALONE = re.compile(
    r"aten::(empty\w*|resize_|set_|as_strided|view\w*|unfold|_reshape_alias|record_stream|is_set_to|_pin_memory"
    r"|is_pinned|_local_scalar_dense|_fused_sdp_choice|_efficientzerotensor)(\.|$)"
    r"|_C::(weak_ref_tensor|get_cuda_view_from_cpu_tensor)"
)
# Their host code reads what their kernel found, such as the size of the result, so they are not launched at all.
# pow.Scalar hands its base on as a number on the device, which a Python kernel cannot receive.
_CPU_ONLY = re.compile(r"aten::(nonzero|_unique2?|unique_\w+|repeat_interleave\.Tensor|bincount|equal|pow\.Scalar)$")
_OVERWRITES = re.compile(r"aten::(copy|fill|zero|uniform|normal|random|exponential)_(\.|$)")
_VLLM_NAMESPACES = re.compile(r"_(C|moe_C|vllm_|flash|qutlass)")

_libraries = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))
_taken = set()


def compute_torch(_):
    _take_over(name for name in _cuda_ops() if name.startswith("aten::"))
    _take_over(["aten::copy_"])  # It launches, and has one kernel for every device.

    @around(torch._C, "_cuda_synchronize")
    def _(synchronize):
        launches.report_strays()
        synchronize()


def compute_vllm(_):
    _take_over(filter(_VLLM_NAMESPACES.match, _cuda_ops()))


def _cuda_ops():
    return torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")


def _take_over(names):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        for name in names:
            if name not in _taken and not _LEFT_ALONE.match(name):
                _taken.add(name)
                namespace, _, op = name.partition("::")
                _libraries(namespace).impl(op, _Kernel(name).run, "CUDA", with_keyset=True, allow_override=True)


class _Kernel:
    def __init__(self, name):
        self.name = name
        self.real = torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, torch._C.DispatchKey.CUDA)

    @functools.cached_property
    def op(self):
        namespace, packet, overload = re.match(r"(\w+)::(\w+)\.?(\w*)", self.name).groups()
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")

    @functools.cached_property
    def formals(self):
        return self.op._schema.arguments

    @functools.cached_property
    def tensor_positions(self):
        return [position for position, formal in enumerate(self.formals) if str(formal.type) == "Tensor"]

    @functools.cached_property
    def written(self):
        return [formal.name for formal in self.formals if formal.alias_info and formal.alias_info.is_write]

    def run(self, keys, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            if _CPU_ONLY.match(self.name) and not launches.is_capturing():
                return self._without_launch(args, kwargs)
            boxed = self._boxed(args)
            return launches.launched(
                self.name,
                lambda: self._launch(keys, boxed, kwargs),
                lambda result: self._plan(args, boxed, kwargs, result),
            )

    def _without_launch(self, args, kwargs):
        launches.report_strays()
        result, device = self.op(*on_host(args), **on_host(kwargs)), tensors_in(args)[0].device
        if isinstance(result, tuple):
            return tuple(each.contiguous().to(device) for each in result)
        return result.contiguous().to(device) if isinstance(result, torch.Tensor) else result

    def _boxed(self, args):
        """The 2 of `x * 2` arrives here as a number, and the real kernel wants it back as a tensor."""
        boxed = list(args)
        for position in self.tensor_positions:
            if position < len(args) and isinstance(number := args[position], int | float):
                wide = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
                boxed[position] = wide.to(torch.result_type(tensors_in(args)[0], number))
        return boxed

    def _by_name(self, args, kwargs):
        defaults = {formal.name: formal.default_value for formal in self.formals}
        return defaults | dict(zip(defaults, args, strict=False)) | kwargs

    def _launch(self, keys, args, kwargs):
        """An op that works on a temporary copies it back, uncomputed, over the input that the CPU is about to read."""
        updated = []
        if self.name.startswith("aten::") and self.written and not _OVERWRITES.match(self.name):
            first = [] if launches.is_capturing() or not args else tensors_in(args[0])
            outputs = tensors_in([self._by_name(args, kwargs)[name] for name in self.written])
            updated = on_host([each for each in first if any(each is output for output in outputs)])
        kept = [each.clone() for each in updated]
        result = self.real.call_boxed(keys, *args, **kwargs)
        if launches.has_launched():
            for tensor, before in zip(updated, kept, strict=True):
                tensor.copy_(before)
        if isinstance(result, list):  # An undefined tensor comes out as None, and cannot go back as one.
            return [tensors_in(args)[0].new_empty(0) if each is None else each for each in result]
        return result

    def _plan(self, args, boxed, kwargs, result):
        returned = on_host(result)
        if stand_in := stand_ins.of(self.name):
            return functools.partial(stand_in, on_host(self._by_name(boxed, kwargs)), returned)
        if not self.name.startswith("aten::"):
            raise NotImplementedError("it has no stand-in")
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.op._opname)
        args, kwargs = on_host(args if takes_numbers else boxed), on_host(kwargs)

        def step():
            values = self.op(*args, **kwargs)
            if not self.written:
                for out, value in zip(tensors_in(returned), tensors_in(values), strict=False):
                    if out.numel():
                        out.copy_(value)

        return step
