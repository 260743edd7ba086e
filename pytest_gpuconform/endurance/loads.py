"""The work of a soak. Each step checks itself on the device, and goes to the CPU's oracle only to name a fault."""

from __future__ import annotations

from pytest_gpuconform.deferred import torch
from pytest_gpuconform.device import Device
from pytest_gpuconform.errors import Fault, Mismatch
from pytest_gpuconform.oracles import gemm
from pytest_gpuconform.oracles.compare import exactly
from pytest_gpuconform.oracles.inputs import Seeded

BLOCK_BYTES = 16 << 20
_SHIFTS = 4099  # A prime, and more than there are blocks: no two blocks, and no two passes, hold the same words.
_HEAT_PRODUCTS = 8


class ArithmeticLoad:
    """An exact product, run between dense ones: its sparse inputs alone would draw little power."""

    def __init__(self, device: Device, size: int, dtype: str) -> None:
        self._device = device
        self._product = gemm.exact(size // 2, size // 2, size // 2, dtype)
        self._a, self._w = device.put(self._product.a), device.put(self._product.w)
        self._dense = device.put(Seeded("heat", size).uniform(size, size).to(self._product.dtype))
        self._right = torch.nn.functional.linear(self._a, self._w)
        device.expect(self._right, self._product.compare)
        self.steps = 0

    def step(self) -> None:
        for _ in range(_HEAT_PRODUCTS):
            torch.mm(self._dense, self._dense)
        out = torch.nn.functional.linear(self._a, self._w)
        self.steps += 1
        if not torch.equal(out, self._right):
            try:
                self._product.compare(out.cpu())
            except Mismatch as mismatch:
                raise Fault("intermittent-failure", f"round {self.steps} of the soak: {mismatch}") from mismatch
            raise Fault("intermittent-failure", f"round {self.steps} of the soak: two reads of a product differ")
        out.fill_(float("nan"))  # The next round gets this memory.


class MemoryLoad:
    """Blocks that each hold a window of one random pattern. A step reads one back and writes it anew."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self._words = BLOCK_BYTES // 8
        self._pattern = Seeded("soak").bytes((self._words + _SHIFTS) * 8).view(torch.int64)
        self._source = device.put(self._pattern)
        self.blocks: list[torch.Tensor] = []
        for number in range(min(max(size // BLOCK_BYTES, 1), _SHIFTS - 1)):
            try:
                self.blocks.append(self._window(self._source, number).clone())
            except torch.cuda.OutOfMemoryError:  # Someone else was quicker.
                if not self.blocks:
                    raise
                del self.blocks[len(self.blocks) // 2 + 1 :]
                break
        self.steps = 0

    def step(self) -> None:
        block = self.blocks[self.steps % len(self.blocks)]
        if not torch.equal(block, self._window(self._source, self.steps)):
            self._compare(block)
            raise Mismatch("the pattern in device memory has changed since it was written")
        block.copy_(self._window(self._source, self.steps + len(self.blocks)))
        self.steps += 1

    def finish(self) -> None:
        """Reads every block once more, and holds the last against the CPU's copy of the pattern."""
        for _ in self.blocks:
            self.step()
        self._compare(self.blocks[self.steps % len(self.blocks)])

    def _compare(self, block: torch.Tensor) -> None:
        expected = self._window(self._pattern, self.steps).view(torch.uint8)
        name = f"bytes of memory block {self.steps % len(self.blocks)}"
        self._device.expect(block, lambda held: exactly(name, held.view(torch.uint8), expected))

    def _window(self, pattern: torch.Tensor, number: int) -> torch.Tensor:
        return pattern[number % _SHIFTS :][: self._words]
