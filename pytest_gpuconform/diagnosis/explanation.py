"""What `gpuconform explain` makes of a log."""

from collections.abc import Iterable

from msgspec import Struct

from pytest_gpuconform.diagnosis import frames
from pytest_gpuconform.diagnosis.catalogue import Kind, cause_of, entries, fix_steps
from pytest_gpuconform.diagnosis.causes import Cause, causes_in
from pytest_gpuconform.diagnosis.facts import Facts
from pytest_gpuconform.diagnosis.scan import Scan, scan
from pytest_gpuconform.util.text import one_line

_QUOTE_LIMIT = 500
_DETECTED = ("gpu", "sm", "host_arch", "driver", "driver_cuda", "vllm", "torch", "torch_cuda", "triton")
_UNCHECKED_LAUNCH = (
    "The error probably belongs to an earlier launch. vLLM's small ops (norms, activations, cache writes) do not "
    "check their launch, so the next call takes the blame, and the traceback's last frame is likely innocent."
)
_ASYNCHRONOUS = (
    "The error may belong to an earlier launch: CUDA reports a fault at some later call, so the traceback may show "
    "an innocent one. Rerun with CUDA_LAUNCH_BLOCKING=1 and --enforce-eager to see the right one."
)


class Item(Struct, kw_only=True, omit_defaults=True):
    """A finding, or a note about something that is none."""

    code: str
    kind: Kind
    cause: str
    fix: str
    steps: list[str]  # The sentences of `fix`.
    evidence: list[str]
    line: int | None = None
    caution: str | None = None
    command: str | None = None


class Explanation(Struct, kw_only=True):
    findings: list[Item]  # Compatibility faults, the root cause first.
    notes: list[Item] = []  # Other errors, then harmless warnings.
    unrecognised: str | None = None  # The first error, where nothing in the catalogue accounts for one.
    detected: dict[str, str | int] = {}
    command: str | None = None


def explain_log(chunks: Iterable[str]) -> Explanation:
    found = scan(chunks)
    facts = found.clues.facts()
    items = [_item(cause, facts) for cause in causes_in(found, facts)]
    findings = [item for item in items if item.kind == "fault"]
    unrecognised = _unrecognised(found) if all(item.kind == "harmless" for item in items) else None
    return Explanation(
        findings=findings,
        notes=[item for item in items if item.kind != "fault"],
        unrecognised=unrecognised,
        detected={name: _shown(value) for name in _DETECTED if (value := getattr(facts, name))},
        command=findings[0].command if findings else unrecognised and "pytest --gpuconform",
    )


def explain_code(code: str) -> Item:
    """A whole entry of the catalogue, with the conditions of its fix in words."""
    steps = fix_steps(code, None)
    return Item(
        code=code,
        kind=entries()[code].kind,
        cause=cause_of(code, Facts()),
        fix=" ".join(steps),
        steps=steps,
        evidence=[],
        command=_command(code),
    )


def _item(cause: Cause, facts: Facts) -> Item:
    facts = facts.at(cause.hit.call)
    if cause.survived:
        words = f"Only a warning here; the program went on. As an error it would mean: {cause_of(cause.code, facts)}"
        steps = [f"Nothing, unless something fails later; then see `gpuconform explain {cause.code}`."]
    else:
        words, steps = cause_of(cause.code, facts), fix_steps(cause.code, facts)
    is_fault = cause.kind == "fault"
    return Item(
        code=cause.code,
        kind=cause.kind,
        cause=words,
        fix=" ".join(steps),
        steps=steps,
        evidence=[one_line(cause.hit.quote, _QUOTE_LIMIT)],
        line=cause.hit.line_number,
        caution=_caution(cause) if is_fault else None,
        command=_command(cause.code) if is_fault else None,
    )


def _caution(cause: Cause) -> str | None:
    if cause.code in ("no-kernel-image-extension", "ptx-newer-than-driver"):
        names_the_op = frames.is_extension(cause.hit.call) or frames.is_attention_binary(cause.hit.call)
        return None if names_the_op else _UNCHECKED_LAUNCH
    return _ASYNCHRONOUS if entries()[cause.code].delayed else None


def _command(code: str) -> str | None:
    entry = entries()[code]
    if entry.kind != "fault":
        return None
    level = [] if entry.level == "standard" else [f"--gpuconform-level {entry.level}"]
    return " ".join(["pytest --gpuconform", *level, *(f"--gpuconform-stage {stage}" for stage in entry.stages)])


def _unrecognised(found: Scan) -> str | None:
    if error := found.first_exception:
        return f"line {error.number}: {one_line(error.text, _QUOTE_LIMIT)}"
    if error := found.points_above:
        return f"line {error.number}: {one_line(error.text)} (the cause that it points to is not in this log)"
    return None


def _shown(value: str | int) -> str | int:
    return one_line(value) if isinstance(value, str) else value
