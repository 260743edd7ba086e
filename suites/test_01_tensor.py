"""torch's own kernels, from the first launch to what vLLM's sampler is made of."""

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.device import Device
from pytest_gpuconform.marks import case, check, sweep
from pytest_gpuconform.oracles import tensor
from pytest_gpuconform.oracles.inputs import Seeded, dtype_of

pytestmark = check(stage="tensor", family="torch", features=("bf16",))

DTYPES = ("fp32", "fp16", "bf16")
VOCABULARY = 151_936  # Qwen's. Rows this long take other kernels than short ones.
ODD_SIZE = 100_003  # Leaves a tail after every vector width and block size.


@check(level="quick")
def test_zeros(device: Device) -> None:
    device.output(1, dtype=torch.float32)  # Freed at once, so that the next allocation is not zero by luck.
    device.expect(torch.zeros(1, device=device.name), tensor.equal_to("zeros", torch.zeros(1)))


@sweep([case("quick", size=ODD_SIZE), case(size=1), case(size=2**23 + 1)])
def test_copy(device: Device, size: int) -> None:
    data = Seeded("copy", size).bytes(size)
    device.expect(device.put(data).clone(), tensor.equal_to("copy", data))


@check(needs=("gpu",))
def test_pinned_copy_on_a_side_stream(device: Device) -> None:
    data = Seeded("pinned").bytes(2**20 + 1)
    source, back = data.pin_memory(), torch.zeros_like(data).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        back.copy_(source.to(device.name, non_blocking=True), non_blocking=True)
    device.expect(back, tensor.equal_to("pinned copy", data))


@sweep(case(dtype=dtype) for dtype in DTYPES)
def test_strided_copy(device: Device, dtype: str) -> None:
    x = tensor.values(dtype, 67, 5, 129)
    out = device.put(x).permute(2, 0, 1)[1::2].contiguous()
    device.expect(out, tensor.equal_to("strided copy", x.permute(2, 0, 1)[1::2]))


@sweep([case(dtype="fp16"), case(dtype="bf16"), case(dtype="fp8").where(needs=("fp8",), affects="FP8 models")])
def test_cast(device: Device, dtype: str) -> None:
    x = tensor.values("fp32", ODD_SIZE)
    narrow = device.put(x).to(dtype_of(dtype))
    rounded = tensor.equal_to("cast", x.to(dtype_of(dtype)))
    device.expect(narrow, rounded)
    device.expect(narrow.float(), rounded)


@sweep([case("quick", dtype="fp16"), *(case(dtype=dtype) for dtype in DTYPES)])
def test_elementwise(device: Device, dtype: str) -> None:
    problem = tensor.multiply_add(ODD_SIZE, dtype)
    x, y = device.put(problem.x), device.put(problem.y)
    device.expect(x * y + x, problem.compare)


@sweep(
    case(None if dtype == "fp32" else "full", name=name, dtype=dtype)
    for name in ("exp", "log", "rsqrt", "tanh", "cos", "sigmoid")
    for dtype in DTYPES
)
def test_function(device: Device, name: str, dtype: str) -> None:
    problem = tensor.function(name, ODD_SIZE, dtype)
    device.expect(getattr(torch, name)(device.put(problem.x)), problem.compare)


@sweep(
    [
        case("quick", name="sum", rows=33, columns=1025),
        *(
            case(name=name, rows=rows, columns=columns)
            for name in ("sum", "argmax", "cumsum")
            for rows, columns in ((33, 1025), (1, VOCABULARY), (1025, 33))
        ),
    ]
)
def test_reduction(device: Device, name: str, rows: int, columns: int) -> None:
    problem = tensor.reduction(name, rows, columns)
    device.expect(getattr(torch, name)(device.put(problem.x), dim=-1), problem.compare)


@sweep(
    case(rows=rows, columns=columns, dtype=dtype)
    for rows, columns, dtype in ((33, 257, "bf16"), (5, 4099, "fp16"), (2, VOCABULARY, "fp32"))
)
def test_softmax(device: Device, rows: int, columns: int, dtype: str) -> None:
    problem = tensor.softmax(rows, columns, dtype)
    device.expect(device.put(problem.x).softmax(dim=-1, dtype=torch.float32), problem.compare)


@sweep([case(rows=33, columns=100), case(rows=5, columns=4099), case(rows=2, columns=VOCABULARY)])
def test_sort_and_top_k(device: Device, rows: int, columns: int) -> None:
    x = tensor.shuffled(rows, columns)
    expected = x.sort(descending=True)
    on_device = device.put(x)
    ordered = on_device.sort(descending=True)
    device.expect(ordered.values, tensor.equal_to("sorted values", expected.values))
    device.expect(ordered.indices, tensor.equal_to("sorted indices", expected.indices))
    device.expect(on_device.topk(20).indices, tensor.equal_to("top-k indices", expected.indices[:, :20]))


def test_gather_and_scatter(device: Device) -> None:
    table, order = tensor.values("fp16", 1031, 129), Seeded("rows").permutation(1031)
    rows = device.put(order)
    gathered = torch.nn.functional.embedding(rows, device.put(table))
    device.expect(gathered, tensor.equal_to("embedding", table[order]))
    restored = device.output(*table.shape, dtype=table.dtype)
    restored[rows] = gathered
    device.expect(restored, tensor.equal_to("scatter", table))


@sweep(case(distribution=name) for name in ("uniform", "normal", "exponential"))
def test_random_numbers(device: Device, distribution: str) -> None:
    count, seed = 2**18, int(Seeded("generator").integers(0, 2**31, 1))
    generator = torch.Generator(device.name)

    def draw() -> "torch.Tensor":
        return getattr(device.output(count, dtype=torch.float32), f"{distribution}_")(generator=generator)

    generator.manual_seed(seed)
    first, second = draw(), draw()
    device.expect(torch.cat([first, second]), tensor.drawn_from(distribution, 2 * count))
    generator.manual_seed(seed)
    device.expect(draw(), tensor.equal_to("the same seed again", first.cpu()))
