"""What a run asks the audit about the stack that it is testing."""

import contextlib
import functools

from pytest_gpuconform.audit.coverage import BoardCoverage
from pytest_gpuconform.audit.folders import installed_libraries, read_environment
from pytest_gpuconform.audit.inventory import Inventory
from pytest_gpuconform.audit.library import in_order, read_targets
from pytest_gpuconform.audit.region import Malformed
from pytest_gpuconform.audit.result import Verdict
from pytest_gpuconform.boards import Image, Version, board_for
from pytest_gpuconform.errors import InputError


def installed_arch_lists() -> dict[str, list[str]]:
    """The targets of the installed vLLM under "vllm", from image headers. Empty without a CUDA build of it."""
    targets = _vllm_targets()
    return {"vllm": list(targets)} if targets else {}


def describe_gap(family: str | None, sm: int, driver_cuda: Version | None) -> list[str]:
    """Evidence lines on the code that this family lacks for a board; with None, on all that every model needs.

    Empty when nothing is missing, and when the audit cannot tell: it must not hide the failure that it is to explain.
    """
    verdicts = _verdicts(sm, driver_cuda)
    asked = (verdict for verdict in verdicts if (verdict.family == family if family else verdict.default_path))
    lacking = (verdict for verdict in asked if verdict.verdict in ("missing", "uncertain") or verdict.gap)
    return [_evidence_line(verdict) for verdict in lacking if family or verdict.libraries]


def compiled_by_driver(family: str, sm: int, driver_cuda: Version | None) -> bool:
    """Whether the family reaches this board only as PTX that this driver takes. False when the audit cannot tell."""
    return any(verdict.family == family and verdict.verdict == "jit" for verdict in _verdicts(sm, driver_cuda))


def _verdicts(sm: int, driver_cuda: Version | None) -> list[Verdict]:
    try:
        return BoardCoverage(_installed_stack(), "installed", board_for(sm), driver_cuda).verdicts()
    except (OSError, ImportError, InputError):
        return []


def _evidence_line(verdict: Verdict) -> str:
    if not verdict.libraries:
        return f"static audit: {verdict.family}: {verdict.reason}"
    code = f"{verdict.family} in {', '.join(verdict.libraries)} has {' '.join(verdict.has) or 'only empty stubs'}"
    needs = f"; this board needs {verdict.needs}" if verdict.needs else ""
    return f"static audit: {code}{needs} ({verdict.reason})"


@functools.cache
def _installed_stack() -> Inventory:
    return read_environment(other_packages=False)


@functools.cache
def _vllm_targets() -> tuple[str, ...]:
    images: set[Image] = set()
    for path in installed_libraries("vllm"):
        with contextlib.suppress(OSError, Malformed), path.open("rb") as file:
            images |= read_targets(file)
    return tuple(dict.fromkeys(map(str, in_order(images))))
