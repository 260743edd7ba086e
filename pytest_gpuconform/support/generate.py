"""Brings the index up to date from the published wheels, one release at a time."""

import re
from collections.abc import Callable, Iterable
from datetime import date
from pathlib import Path

from packaging.version import Version

from pytest_gpuconform.audit.families import Family, vllm_families
from pytest_gpuconform.audit.features import read_choices
from pytest_gpuconform.audit.fetch import published_versions
from pytest_gpuconform.audit.library import kernel_groups
from pytest_gpuconform.boards import parse_version
from pytest_gpuconform.errors import InputError
from pytest_gpuconform.index.facts import MACHINES, Binary, Build, Header, Index, Kernels, Ptxas, Release, read_index
from pytest_gpuconform.support import registries
from pytest_gpuconform.support.extracts import Extract, extract_of
from pytest_gpuconform.util.files import write_atomically

OLDEST = Version("0.11.0")
_SECOND_PTXAS = re.compile(r"\.(ptxas_\w+) if arch >= (\d+)")
_OLDEST_TARGET = {12: 50, 13: 75}  # By CUDA major. A ptxas still holds the names of the targets that it has dropped.

Progress = Callable[[str], None]


def update(path: Path, progress: Progress, *, only: Iterable[str] = (), redo: bool = False) -> Index:
    """Reads the releases that the file lacks, newest first, and saves after each. Those that fail are left unread."""
    published = {machine: published_versions("vllm", machine) for machine in MACHINES}
    versions = {each for listed in published.values() for each in listed if Version(each) >= OLDEST}
    if unknown := sorted(set(only) - versions):
        raise InputError(f"{unknown[0]}: not a published release of vLLM from {OLDEST} on")
    header = Header(generated=date.today(), published=sorted(versions, key=Version)[::-1], families=vllm_families())
    old = read_index(path) if path.exists() else Index(header, [])
    is_current = not redo and _sorting(old.header.families) == _sorting(header.families)
    releases = {release.vllm: release for release in old.releases if is_current}
    index = Index(header, list(releases.values()))
    for version in header.published:
        machines = [machine for machine in MACHINES if version in published[machine]]
        if (only and version not in only) or (version in releases and list(releases[version].builds) == machines):
            continue
        try:
            releases[version] = _with_runs(read_release(version, machines, progress), old.release(version))
        except InputError as error:
            progress(f"left out vllm {version}: {error}")
            continue
        index.releases = sorted(releases.values(), key=lambda release: Version(release.vllm), reverse=True)
        if is_current:
            write_atomically(path, index.encode())
    # An index that is made anew replaces the old one only here. Its extracts are what survives an interruption.
    if lost := [release.vllm for release in old.releases if release.vllm in index.unread]:
        raise InputError(f"{path} is unchanged, because it would lose {', '.join(lost)}")
    write_atomically(path, index.encode())
    return index


def read_release(version: str, machines: list[str], progress: Progress) -> Release:
    builds = {}
    for machine in machines:
        vllm = extract_of("vllm", version, machine, progress)
        builds[machine] = _build(vllm, machine, progress)
    return Release(
        vllm=version,
        built=vllm.built,
        requires_python=vllm.requires_python,
        architectures=registries.architectures(vllm.sources),
        quantization=registries.quantization_methods(vllm.sources),
        choices=read_choices(lambda path: vllm.sources.get(path, "")),
        builds=builds,
    )


def _build(vllm: Extract, machine: str, progress: Progress) -> Build:
    binaries = {
        path: Binary(vllm.code[path].cuda_major, [Kernels.of(group) for group in groups])
        for path, named in vllm.kernels.items()
        if (groups := [group for group in kernel_groups(named) if group.membership])
    }
    triton_version, ptxas = None, []
    if torch_version := vllm.pinned("torch", machine):
        torch = extract_of("torch", torch_version, machine, progress)
        binaries |= {
            path: Binary(code.cuda_major, list(map(Kernels.of, code.groups))) for path, code in torch.code.items()
        }
        if triton_version := torch.pinned("triton", machine) or _triton_of_cuda_build(torch, machine):
            ptxas = _assemblers(extract_of("triton", triton_version, machine, progress))
    return Build(wheel=vllm.file, torch=torch_version, triton=triton_version, binaries=binaries, ptxas=ptxas)


def _triton_of_cuda_build(torch: Extract, machine: str) -> str | None:
    """A CPU-only torch installs no Triton. Its CUDA build takes the one that it pins for x86_64."""
    version = torch.pinned("triton", MACHINES[0])
    return version if version in published_versions("triton", machine) else None


def _assemblers(triton: Extract) -> list[Ptxas]:
    chosen = _SECOND_PTXAS.findall("".join(triton.sources.values()))
    starts = {"ptxas": 0} | {knob.replace("_", "-"): int(sm) for knob, sm in chosen}
    assemblers = []
    for name, from_sm in starts.items():
        texts = triton.ptxas.get(name, [])
        if cuda := max(filter(None, (parse_version(text.partition("release ")[2]) for text in texts)), default=None):
            oldest = _OLDEST_TARGET.get(cuda[0], max(_OLDEST_TARGET.values()))
            targets = [text for text in texts if text.startswith("sm_") and int(text[3:].rstrip("af")) >= oldest]
            assemblers.append(Ptxas(name, from_sm, cuda, targets))
    return assemblers


def _with_runs(release: Release, before: Release | None) -> Release:
    for machine, build in before.builds.items() if before else ():
        if machine in release.builds:
            release.builds[machine].runs = build.runs
    return release


def _sorting(families: tuple[Family, ...]) -> list[object]:
    """All that decides which family and variant a kernel belongs to."""
    return [(family.name, [(each.contains, each.lacks, each.regex) for each in family.variants]) for family in families]
