"""What a finding asks the index. A machine of None is the board's usual one. Unknown names are ignored."""

import re
from collections.abc import Iterable

from packaging.version import InvalidVersion
from packaging.version import Version as PackageVersion

from pytest_gpuconform.audit.coverage import driver_text
from pytest_gpuconform.audit.result import Verdict
from pytest_gpuconform.boards import Version, board_for, parse_version
from pytest_gpuconform.index.answers import Coverage, Machine, Workload, lacks
from pytest_gpuconform.index.facts import shipped_index
from pytest_gpuconform.index.recommendation import Choice, recommend, usual_platform


def newest_without_gap(
    sm: int,
    machine: str | None,
    driver_cuda: Version | None = None,
    *,
    features: Iterable[str] = (),
    families: Iterable[str] = (),
) -> Choice | None:
    workload = Workload(tuple(features), tuple(families))
    return recommend(shipped_index(), _machine(sm, machine, driver_cuda), workload).best


def sentence(
    sm: int,
    machine: str | None,
    driver_cuda: Version | None = None,
    *,
    features: Iterable[str] = (),
    families: Iterable[str] = (),
    installed: str | None = None,
) -> str | None:
    """The release to install, or else the driver that would be enough. None if that would be no news."""
    found = recommend(shipped_index(), _machine(sm, machine, driver_cuda), Workload(tuple(features), tuple(families)))
    choice = found.best or found.with_newer_driver
    if choice is None or (found.best and choice.vllm == installed):
        return None
    least = parse_version(choice.min_cuda)
    driver = f" with {driver_text(least)} or later" if least and not (found.best and driver_cuda) else ""
    install = "" if choice.vllm == installed else f": `{choice.install}`"
    return f"The {found.platform} wheel of vLLM {choice.vllm} shows no gap for this on sm_{sm}{driver}{install}."


def sentence_in(fix: str) -> str | None:
    """The part of a finding's fix that `sentence` wrote."""
    found = re.search(r"The \w+ wheel of vLLM \S+ shows no gap .*?\.(?= [A-Z]|$)", fix)
    return found[0] if found else None


def lacking(
    version: str,
    sm: int,
    machine: str | None,
    driver_cuda: Version | None = None,
    *,
    features: Iterable[str] = (),
    families: Iterable[str] = (),
) -> list[Verdict] | None:
    """What a release lacks with the torch and Triton that it installs. None for a build that is not in the index."""
    index, asked = shipped_index(), _machine(sm, machine, driver_cuda)
    try:
        release = index.release(str(PackageVersion(version)))
    except InvalidVersion:
        return None
    if release is None or asked.platform not in release.builds:
        return None
    coverage = Coverage(release, asked, index.header.families)
    _, needs = coverage.audit(Workload(tuple(features), tuple(families)))
    return list(filter(lacks, coverage.picked(needs)))


def _machine(sm: int, platform: str | None, driver_cuda: Version | None) -> Machine:
    board = board_for(sm)
    return Machine(board, platform or usual_platform(board), driver_cuda)
