"""`vllm.LLM(enforce_eager=True)` on the tiny seeded model: no compilation and no graphs."""

from pytest_gpuconform.device import Device
from pytest_gpuconform.marks import case, check, engine_check, sweep
from pytest_gpuconform.models.cases import tiny_variants
from pytest_gpuconform.stack.engine import llm, server

pytestmark = check(stage="eager", needs=("vllm",), features=("bf16",))


@sweep(tiny_variants())
def test_generates(device: Device, variant: str) -> None:
    llm.expect_reference(device, llm.run_tiny(device, variant, "eager"))


@check(level="full", gpus=2, seconds=600, after=engine_check(), affects="models split over several GPUs", features=())
@sweep([case(ranks=2)])
def test_tensor_parallel(device: Device, ranks: int) -> None:
    llm.expect_reference(device, llm.run_tiny(device, "dense", "eager", gpus=ranks))


@check(level="full", after=engine_check(), required=False, features=())
def test_memory_returned(device: Device) -> None:
    server.confirm_memory_returns(device)
