"""Data between GPUs. A PCIe switch or an IOMMU can stall or corrupt it while the driver offers the path."""

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.device import Device
from pytest_gpuconform.endurance import pair, require_computing
from pytest_gpuconform.marks import case, check, sweep
from pytest_gpuconform.models.cases import working_dtype
from pytest_gpuconform.oracles.inputs import Seeded, dtype_of

pytestmark = check(stage="tensor", level="full", gpus=2, affects="serving on several GPUs")

# NCCL picks another protocol for each of these. The sums of these integers are exact in FP32, over up to 64 ranks.
ELEMENTS = (1, 128, 65_537, 4_194_305)
LARGEST = 1 << 18
# From one token to a prefill. vLLM takes one-stage and two-stage kernels, symmetric memory or NCCL by the size.
ACTIVATIONS = ((1, 4096), (24, 4096), (160, 4096), (2048, 4096))
TENSOR_PARALLEL_SIZES = (2, 4, 8)
# In one report the first start worked and every later one stalled, so the all-reduce runs in two pairs of processes.
ROUNDS = 2
TWO_RANKS = check(seconds=ROUNDS * (pair.START_SECONDS + pair.COLLECTIVE_SECONDS) + 60)


def inputs_of(round_number: int, ranks: int = 2) -> "list[list[torch.Tensor]]":
    seeded = Seeded("two ranks", round_number)
    return [[seeded.integers(-LARGEST, LARGEST, count).float() for count in ELEMENTS] for _ in range(ranks)]


@check(needs=("gpu",))
@sweep(case(source=source, size=size) for source in (0, 1) for size in (1, 4099, (64 << 20) + 1))
def test_peer_copy(device: Device, source: int, size: int) -> None:
    require_computing(device)
    device.need_memory(size)
    destination = 1 - source
    if not torch.cuda.can_device_access_peer(source, destination):
        device.note("the driver offers no peer access between these GPUs, so copies go through the host")
    data = Seeded("peer copy", source, size).bytes(size)
    there = (~data).to(f"cuda:{destination}")  # A byte that never arrives is then wrong.
    there.copy_(data.to(f"cuda:{source}"))
    device.expect(there, pair.arrives_as(f"copy from GPU {source} to GPU {destination}", data))


@TWO_RANKS
def test_all_reduce(device: Device) -> None:
    rounds = [inputs_of(number) for number in range(ROUNDS)]
    results = [pair.run(device, "all_reduce", inputs) for inputs in rounds]
    for inputs, outputs in zip(rounds, results, strict=True):
        total = torch.cat(inputs[0]) + torch.cat(inputs[1])
        for rank, output in enumerate(outputs):
            device.expect(torch.cat(output), pair.arrives_as(f"sum on rank {rank}", total))


@TWO_RANKS
def test_send_recv(device: Device) -> None:
    inputs = inputs_of(0)
    for rank, output in enumerate(pair.run(device, "send_recv", inputs)):
        device.expect(torch.cat(output), pair.arrives_as(f"data sent to rank {rank}", torch.cat(inputs[1 - rank])))


@TWO_RANKS
@check(all_gpus=True)
@sweep(case(operation=operation) for operation in ("all_reduce", "all_gather"))
def test_over_all_gpus(device: Device, operation: str) -> None:
    require_computing(device)
    inputs = inputs_of(0, max(device.gpus, 2))
    combine = sum if operation == "all_reduce" else torch.cat
    expected = torch.cat([combine(parts) for parts in zip(*inputs, strict=True)])
    for rank, output in enumerate(pair.run(device, operation, inputs)):
        device.expect(torch.cat(output), pair.arrives_as(f"{operation} on rank {rank} of {len(inputs)}", expected))


@check(seconds=pair.START_SECONDS + pair.COLLECTIVE_SECONDS + pair.COMPILE_SECONDS + 60)
@check(stage="graph", needs=("vllm",), all_gpus=True)
def test_vllm_all_reduce(device: Device) -> None:
    require_computing(device)
    ranks, seeded = max(size for size in TENSOR_PARALLEL_SIZES if size <= max(device.gpus, 2)), Seeded("activations")
    dtype = dtype_of(working_dtype(device, "bf16"))
    # Every partial sum stays below 256, which BF16 holds exactly.
    inputs = [[seeded.integers(-31, 32, *size).to(dtype) for size in ACTIVATIONS] for _ in range(ranks)]
    total = torch.stack([torch.cat(tensors) for tensors in inputs]).sum(0)
    for rank, (eager, replayed) in enumerate(pair.run(device, "vllm_all_reduce", inputs, compiles=True)):
        device.expect(eager, pair.arrives_as(f"sum on rank {rank} of {ranks}", total))
        device.expect(replayed, pair.arrives_as(f"replayed sum on rank {rank} of {ranks}", -total))
