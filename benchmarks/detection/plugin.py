"""`pytest --gpuconform --gpuconform-target cpu -p benchmarks.detection.plugin` runs checks on the stand-ins.

DETECTION_FAULTS names the faults to inject, one to a line. The runner's children inherit both.
"""

import functools
import os

import pytest

from pytest_gpuconform.session.collection import parameters

FAULTS_VARIABLE = "DETECTION_FAULTS"
LARGEST_WEIGHT = 2**20
# One stand-in plays every FlashAttention, so one version is enough. This one has every feature.
FLASH_VERSION = 3


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(_is_affordable, items)


def pytest_runtest_setup() -> None:
    """Only a process that runs checks gets here, so only that imports torch."""
    injector()


@functools.cache
def injector():
    from benchmarks.detection.faults import by_name
    from benchmarks.detection.injector import Injector

    patched = Injector()
    patched.inject(map(by_name, os.environ.get(FAULTS_VARIABLE, "").splitlines()))
    return patched


def _is_affordable(item: pytest.Item) -> bool:
    given = parameters(item)
    return given.get("n", 1) * given.get("k", 1) <= LARGEST_WEIGHT and given.get("fa", FLASH_VERSION) == FLASH_VERSION
