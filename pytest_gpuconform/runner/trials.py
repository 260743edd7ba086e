"""Tries the catalogue's workarounds for a target's failures, each in a new process."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from pytest_gpuconform import diagnosis
from pytest_gpuconform.diagnosis import Switch
from pytest_gpuconform.marks import Traits, engine_check
from pytest_gpuconform.results.record import ENGINE_STAGES, NO_FAULT, Check, Trial
from pytest_gpuconform.runner.deadlines import Deadline
from pytest_gpuconform.runner.executor import Executor
from pytest_gpuconform.runner.outcomes import conclude
from pytest_gpuconform.runner.scheduler import Scheduler
from pytest_gpuconform.util import compile_caches
from pytest_gpuconform.util.files import cache_dir


def try_workarounds(
    scheduler: Scheduler, executor: Executor, traits: Mapping[str, Traits], budget: float
) -> list[Trial]:
    """`traits` holds every collected check, since a workaround may be tried on one that was not selected."""
    if not budget or scheduler.target.kind == "cpu":
        return []
    ends = time.monotonic() + budget
    trials = []
    for failure, switch, path in _candidates(scheduler, traits):
        trial = Trial(
            switch=switch.id,
            description=switch.description,
            failure=failure.id,
            path=path,
            outcome="unavailable",
            reason=f"not tried: the budget of {budget:.0f} s was spent",
            env=dict(switch.env),
            serve_args=list(switch.serve_args),
        )
        if (left := ends - time.monotonic()) > 0:
            result = _run(scheduler, executor, switch, path, traits[path], left)
            trial.outcome, trial.reason = result.outcome, result.reason
            if result.outcome == "timeout":
                trial.outcome, trial.reason = "unavailable", f"not finished within the budget of {budget:.0f} s"
        trials.append(trial)
    return trials


def _candidates(scheduler: Scheduler, traits: Mapping[str, Traits]) -> Iterator[tuple[Check, Switch, str]]:
    tried = set()
    failures = [check for check in scheduler.checks.values() if check.failed and check.outcome != "flaky"]
    for failure in sorted(failures, key=lambda check: check.affects is not None):
        for switch in diagnosis.switches_for(failure.finding.code, scheduler.facts(failure)) if failure.finding else ():
            path = _path(failure, traits[failure.id], switch)
            # Where the path works as it is, a switch could only take credit for that.
            needless = path in scheduler.checks and scheduler.checks[path].outcome in NO_FAULT
            attempt = switch.id, path if switch.steers_engine else failure.stage
            if path is not None and path in traits and not needless and attempt not in tried:
                tried.add(attempt)
                yield failure, switch, path


def _path(failure: Check, traits: Traits, switch: Switch) -> str | None:
    """A kernel that is called directly fails whatever vLLM would pick, so such switches are tried on an engine."""
    if not switch.steers_engine or (failure.stage in ENGINE_STAGES and not failure.explained_by):
        return failure.id
    if failure.stage in ENGINE_STAGES:
        return failure.id if traits.for_model else None
    return traits.engine_path or (engine_check() if failure.affects is None else None)


def _run(scheduler: Scheduler, executor: Executor, switch: Switch, path: str, traits: Traits, seconds: float) -> Check:
    with tempfile.TemporaryDirectory(prefix="gpuconform-trial-") as folder:
        if scheduler.target.evidence == "measured":  # A virtual board has caches of its own already.
            # No switch changes what FlashInfer builds, and building it for each trial would spend the whole budget.
            kept = {compile_caches.FLASHINFER: cache_dir("trials", "flashinfer")}
            caches = compile_caches.variables(Path(folder), elsewhere=kept)
            switch = msgspec.structs.replace(switch, env=caches | dict(switch.env))
        execution = executor.run(path, traits, Deadline(seconds, seconds), switch)
    result = scheduler.blank(path, traits, {})
    conclude(result, execution, traits, scheduler.target, scheduler.torch_works)
    return result
