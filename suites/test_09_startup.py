"""The engine as people run it: `vllm.LLM()` with its default compilation and graphs, and `vllm serve`."""

from itertools import combinations

from pytest_gpuconform.device import Device
from pytest_gpuconform.marks import case, check, sweep
from pytest_gpuconform.models.cases import tiny_variants, working_dtype
from pytest_gpuconform.oracles.engine import reference
from pytest_gpuconform.stack.engine import llm, server

pytestmark = check(stage="startup", needs=("vllm",), features=("bf16",))


@sweep(tiny_variants())
def test_generates(device: Device, variant: str) -> None:
    llm.expect_reference(device, llm.run_tiny(device, variant, "compiled"))


@check(level="full", affects="runs with CUDA graphs and no compilation", features=())
def test_graphs_without_compilation(device: Device) -> None:
    llm.expect_reference(device, llm.run_tiny(device, "dense", "graph"))


# Compilation fuses the all-reduce with the norm after it, and the graphs capture vLLM's own all-reduce.
@check(level="full", gpus=2, affects="models split over several GPUs", features=())
@check(after="suites/test_08_eager.py::test_tensor_parallel[ranks2]")
@sweep([case(ranks=2)])
def test_tensor_parallel(device: Device, ranks: int) -> None:
    llm.expect_reference(device, llm.run_tiny(device, "dense", "compiled", gpus=ranks))


@check(level="full", seconds=1800, after="suites/test_09_startup.py::test_graphs_without_compilation")
def test_modes_agree(device: Device) -> None:
    runs = llm.run_in_every_mode(device, "dense")
    for (mode, run), (other_mode, other) in combinations(runs.items(), 2):
        for phase in ("prefill", "decode"):
            name = f"{phase} log-probabilities, {mode} against {other_mode}"
            oracle = reference("dense").agreement(name, getattr(other.scores, phase), run.dtype)
            device.expect(getattr(run.scores, phase), oracle)


@check(level="full")
def test_serves(device: Device) -> None:
    expected = reference("dense")
    scores = server.decode_scores(device, expected.sequences)
    device.expect(scores, expected.oracle("decode", working_dtype(device, "bf16")))
