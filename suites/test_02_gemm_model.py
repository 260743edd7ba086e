"""The unquantized layers of `--gpuconform-model`, at their own shapes and in its dtype."""

from collections.abc import Iterator

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.device import Device
from pytest_gpuconform.marks import Case, case, check
from pytest_gpuconform.models import Architecture
from pytest_gpuconform.models.cases import ROWS, affordable_rows, dense_layers, model_sweep, working_dtype
from pytest_gpuconform.oracles import gemm

pytestmark = check(stage="gemm", for_model=True)


def layers(model: Architecture) -> Iterator[Case]:
    for linear in (*([] if model.quantization else dense_layers(model)), *model.unquantized):
        for m in ROWS:
            yield case(layer=linear.name, m=m, n=linear.n, k=linear.k, stored=model.dtype)


@model_sweep(layers)
def test_model_linear(device: Device, layer: str, m: int, n: int, k: int, stored: str) -> None:
    n = affordable_rows(device, n, k)
    device.need_memory(2 * (m * k + n * k + m * n))
    product = gemm.exact(m, n, k, working_dtype(device, stored))
    device.expect(torch.nn.functional.linear(device.put(product.a), device.put(product.w)), product.compare)
