"""Triton and Inductor compile and launch on the board as usual. Then the kernel's source is interpreted."""

import copy
import importlib

from tests.rehearsal import launches
from tests.rehearsal.hooks import around

# Every timing on a virtual board is the same, so Inductor keeps its smallest block, and each program costs the same.
_LEAST_XBLOCK = 256


def compute_triton(triton):
    @around(triton.runtime.JITFunction, "run")
    def _(run, kernel, *args, grid, warmup, **kwargs):
        def plan(_):
            bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & kernel.arg_names})
            bound.apply_defaults()
            return _step(kernel, bound.arguments, grid(dict(bound.arguments)) if callable(grid) else grid)

        def launch():
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

        return _only_timed(launch) if warmup else launches.launched(kernel.__name__, launch, plan)

    around(triton.runtime.Autotuner, "_bench")(_only_timed)


def compute_inductor(heuristics):
    @around(heuristics.CachingAutotuner, "run")
    def _(run, tuner, *args, stream, **kwargs):
        def plan(_):
            if tuner.fn.fn is None:  # The cache keeps no source.
                tuner.fn = tuner._reload_kernel().fn
            config = copy.deepcopy(tuner.launchers[0].config)
            for name, size in config.kwargs.items():
                config.kwargs[name] = max(size, _LEAST_XBLOCK) if name.startswith("XBLOCK") else size
            values, grid = tuner._interpret_args_grid(args, config)
            passed = [param.name for param in tuner.fn.params if not param.is_constexpr]
            given = tuner.triton_meta["constants"] | dict(zip(passed, values, strict=False)) | config.kwargs
            return _step(tuner.fn, {name: given[name] for name in tuner.fn.arg_names}, grid)

        name = tuner.inductor_meta.get("kernel_name")
        return launches.launched(name, lambda: run(tuner, *args, stream=stream, **kwargs), plan)

    around(heuristics.CachingAutotuner, "bench")(_only_timed)


def discard_inductor_timing(benchmarking):
    for benchmarker in (benchmarking.TritonBenchmarker, benchmarking.InductorBenchmarker):
        around(benchmarker, "benchmark_gpu")(_only_timed)


def _only_timed(function, *args, **kwargs):
    """For what compiles or tunes a kernel. Nobody reads the results of its launches."""
    with launches.claim():
        return function(*args, **kwargs)


def _step(kernel, arguments, grid):
    return importlib.import_module(f"{__package__}.interpreter").step(kernel, arguments, grid)
