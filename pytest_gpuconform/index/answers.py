"""What one release lacks for one machine and one kind of model."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from pytest_gpuconform.audit.coverage import BoardCoverage, driver_text, least_driver
from pytest_gpuconform.audit.families import TORCH, Family
from pytest_gpuconform.audit.features import picks
from pytest_gpuconform.audit.result import Verdict, Word
from pytest_gpuconform.boards import Board, Version, version_text
from pytest_gpuconform.index.facts import Release, Run, Tally

TRITON = "triton"
EVERY_MODEL = "every model"
GapKind = Literal["code", "driver", "refused", "model", "run"]


class Machine(Struct, frozen=True):
    board: Board
    platform: str
    driver_cuda: Version | None = None


class Workload(Struct, frozen=True):
    """A plain 16-bit dense model, and whatever more is named here."""

    features: tuple[str, ...] = ()
    families: tuple[str, ...] = ()  # Asked for as they are, without fallbacks.
    architectures: tuple[str, ...] = ()  # Of a config.json; vLLM takes the first that it knows.
    method: str | None = None  # Its `quant_method`.


class Gap(Struct, kw_only=True):
    kind: GapKind  # "driver": a newer one would close it. "refused": vLLM offers nothing on this GPU.
    needed_by: str  # "every model", or features, as "moe + awq".
    reason: str
    family: str | None = None
    libraries: list[str] = []
    evidence: Literal["static", "simulated"] = "static"


class Answer(Struct, kw_only=True):
    vllm: str
    status: Literal["no-gap-found", "gaps"]
    evidence: Literal["static", "simulated"]
    min_cuda: str | None
    min_cuda_set_by: list[str]
    gaps: list[Gap]
    picked: list[str]  # The families that were looked at.
    uncertain: list[str]  # Those of them that only a real launch can settle.
    unread: list[str]
    not_judged: list[str]


class Coverage:
    """One release on one machine. `answer` is cheap, and can be asked about many workloads."""

    def __init__(self, release: Release, machine: Machine, families: tuple[Family, ...]) -> None:
        self.release, self.build, self._machine = release, release.builds[machine.platform], machine
        inventory = release.inventory(machine.platform)
        found = BoardCoverage(inventory, release.vllm, machine.board, machine.driver_cuda, families).verdicts()
        self.verdicts = {verdict.family: verdict for verdict in (*found, *self._ptxas())}
        self._unsupported = {verdict.family for verdict in found if verdict.verdict == "unsupported"}

    def answer(self, workload: Workload) -> Answer:
        needed = {name: EVERY_MODEL for name, verdict in self.verdicts.items() if verdict.default_path}
        gaps, uses = list(self._model_gaps(workload)), ["cuBLAS"]
        for step, route in picks(self._machine.board, self.release.choices, self._unsupported, workload.features):
            who = " + ".join(sorted(step.features)) or EVERY_MODEL
            if refusal := self._refusal(step.method) or (None if route else step.otherwise):
                gaps.append(Gap(kind="refused", needed_by=who, reason=refusal))
            elif route:
                needed |= {family: needed.get(family, who) for family in route.families}
                uses += route.uses
        needed |= {family: needed.get(family, family) for family in workload.families}
        picked = [self.verdicts[family] for family in needed if family in self.verdicts]
        gaps = [_gap(verdict, needed[verdict.family]) for verdict in picked if lacks(verdict)] + gaps

        tallies = [(run, each) for run in self._runs() for each in speaking_for(run, workload.features, list(needed))]
        gaps = _refined(gaps, tallies)
        launched = [each for _, each in tallies if each.launched]
        min_cuda, set_by = least_driver(picked)
        seen = (
            any(gap.evidence == "simulated" for gap in gaps)
            if gaps
            else is_covered(workload.features, launched, needed)
        )
        return Answer(
            vllm=self.release.vllm,
            status="gaps" if gaps else "no-gap-found",
            evidence="simulated" if seen else "static",
            min_cuda=min_cuda,
            min_cuda_set_by=set_by,
            gaps=gaps,
            picked=[verdict.family for verdict in picked],
            uncertain=[verdict.family for verdict in picked if verdict.verdict == "uncertain" and not verdict.gap],
            unread=[name for name in (TORCH.name, TRITON) if name not in self.verdicts],
            not_judged=list(dict.fromkeys(uses)),
        )

    def _ptxas(self) -> Iterator[Verdict]:
        """vLLM compiles every model with torch.compile, and so with the assembler in Triton's wheel."""
        board, driver = self._machine.board, self._machine.driver_cuda
        if not (ptxas := next((each for each in reversed(self.build.ptxas) if each.from_sm <= board.sm), None)):
            return
        target, runtime = f"sm_{board.sm}{'a' * (board.sm >= 90)}", (ptxas.cuda[0], 0)
        tool = f"the ptxas in Triton {self.build.triton} (CUDA {version_text(ptxas.cuda)})"
        known = target in ptxas.targets
        word: Word = "native" if known and not (driver and driver < runtime) else "missing"
        reason = f"{tool} knows {target}" if known else f"{tool} does not know {target}"
        yield Verdict(
            source=self.release.vllm,
            board=board.name,
            driver_cuda=version_text(driver) if driver else None,
            family=TRITON,
            verdict=word,
            reason=f"code from {tool} needs {driver_text(runtime)}" if known and word == "missing" else reason,
            effect="no Triton kernel compiles" * (word == "missing"),
            gap=word == "missing",
            default_path=True,
            min_cuda=version_text(runtime) if known else None,
            libraries=[f"triton/backends/nvidia/bin/{ptxas.name}"],
        )

    def _model_gaps(self, workload: Workload) -> Iterator[Gap]:
        if workload.architectures and not set(workload.architectures) & set(self.release.architectures):
            reason = f"this release does not register the architecture {workload.architectures[0]}"
            yield Gap(kind="model", needed_by="this model", reason=reason)
        if workload.method and workload.method not in self.release.quantization:
            reason = f"this release does not register the quantization method {workload.method}"
            yield Gap(kind="model", needed_by="this model", reason=reason)
        elif refusal := self._refusal(workload.method):
            yield Gap(kind="refused", needed_by="this model", reason=refusal)

    def _refusal(self, method: str | None) -> str | None:
        least = self.release.quantization.get(method or "") or 0
        return f"vLLM refuses {method} below sm_{least}" if self._machine.board.sm < least else None

    def _runs(self) -> list[Run]:
        """A run with a named driver says nothing of another driver."""
        sm, driver = self._machine.board.sm, self._machine.driver_cuda
        return [run for run in self.build.runs if run.sm == sm and run.driver_cuda in (None, driver)]


def lacks(verdict: Verdict) -> bool:
    """For one who needs the family: a kernel that vLLM declines with a clear message is still not there."""
    return verdict.gap or verdict.verdict in ("missing", "unsupported")


def speaking_for(run: Run, features: tuple[str, ...], picked: list[str]) -> Iterator[Tally]:
    """A check of a kernel that vLLM would not pick, or of a feature that was not asked for, does not count."""
    for tally in run.tallies:
        if tally.family in picked if tally.family else set(tally.features) <= set(features):
            yield tally


def is_covered(features: tuple[str, ...], launched: list[Tally], needed: dict[str, str]) -> bool:
    """Whether something ran for the default path, and for each feature."""
    seen = {feature for tally in launched for feature in tally.features}
    seen |= {who for tally in launched for who in needed.get(tally.family or "", "").split(" + ")}
    return seen >= {EVERY_MODEL, *features}


def _gap(verdict: Verdict, needed_by: str) -> Gap:
    by_driver = verdict.verdict == "missing" and verdict.min_cuda is not None
    code = f" (it has {' '.join(verdict.has) or 'only stubs'}; needed: {verdict.needs})"
    return Gap(
        kind="driver" if by_driver else "refused" if verdict.verdict == "unsupported" else "code",
        needed_by=needed_by,
        reason=verdict.reason + code * bool(verdict.needs and not by_driver),
        family=verdict.family,
        libraries=verdict.libraries,
    )


def _refined(gaps: list[Gap], tallies: list[tuple[Run, Tally]]) -> list[Gap]:
    """A failure confirms a gap or adds one. A family that launched is no gap, unless the run had a newer driver."""
    failures = {each.family: each for _, each in reversed(tallies) if each.failure}
    launched = {each.family for _, each in tallies if each.launched and each.family not in failures}
    kept = [gap for gap in gaps if not (gap.kind == "code" and gap.family in launched)]
    for gap in kept:
        if gap.family and failures.pop(gap.family, None):
            gap.evidence = "simulated"
    for family, tally in failures.items():
        who = " + ".join(tally.features) or family or EVERY_MODEL
        kept.append(Gap(kind="run", needed_by=who, reason=tally.failure, family=family, evidence="simulated"))
    return kept
