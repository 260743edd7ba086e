"""The kernel that vLLM itself picks for each quantization, run through its own linear layer.

A board without FP8 or FP4 is not skipped: vLLM should pick a weight-only kernel there, and has picked wrongly before.
"""

from pytest_gpuconform.device import Device
from pytest_gpuconform.marks import case, check, engine_check, sweep
from pytest_gpuconform.models import checkpoint, formats
from pytest_gpuconform.models.cases import ROWS, working_dtype
from pytest_gpuconform.stack.engine import linear_layer

pytestmark = check(stage="scaled_mm", needs=("vllm",))

AFFECTS = {
    "fp8": "FP8 models",
    "fp8_static": "FP8 models",
    "fp8_channel": "FP8 models",
    "fp8_block": "block-FP8 models",
    "int8": "INT8 models",
    "awq": "AWQ models",
    "gptq": "GPTQ models",
    "w4a16": "W4A16 models",
    "nvfp4": "NVFP4 models",
}
# The engine variants that reach the same choice. A workaround for any other is tried on this check itself.
ENGINE_PATHS = {name: engine_check(name) for name in ("fp8", "fp8_block")}


@sweep(
    case("full" if name == "nvfp4" else None, quantization=name, m=m).where(
        affects=affects, engine_path=ENGINE_PATHS.get(name)
    )
    for name, affects in AFFECTS.items()
    for m in ROWS
)
def test_selected_linear(device: Device, quantization: str, m: int) -> None:
    scheme, dtype = formats.named(quantization), working_dtype(device, "bf16")
    problem = checkpoint.layer(scheme, m, 768, 1024, dtype)
    device.expect(linear_layer.run(device, scheme, problem, dtype, f"linear:{quantization}"), problem.compare)
