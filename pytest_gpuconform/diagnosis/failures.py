"""The finding of a check that failed in a run."""

from pytest_gpuconform.diagnosis.catalogue import UNRECOGNISED, finding
from pytest_gpuconform.diagnosis.causes import Cause, causes_in
from pytest_gpuconform.diagnosis.facts import Facts
from pytest_gpuconform.diagnosis.frames import kernel_in
from pytest_gpuconform.diagnosis.scan import scan
from pytest_gpuconform.results.record import Finding
from pytest_gpuconform.util.text import one_line

_EVIDENCE_LIMIT, _TAIL = 500, 2000


def diagnose(text: str, facts: Facts) -> Finding:
    """The root cause in a check's traceback and output. What is not recognised is called so."""
    found = scan([text])
    for cause in causes_in(found, facts):
        if cause.kind != "harmless":
            return _finding_of(cause, facts)
    error = found.first_exception or found.points_above
    last_words = error.text if error else text.strip().rpartition("\n")[2]
    return finding(UNRECOGNISED, facts, [one_line(last_words, _EVIDENCE_LIMIT)] if last_words else [])


def refusal(text: str, facts: Facts) -> Finding | None:
    """The finding, if the root cause is that the build declines on purpose."""
    root = next((cause for cause in causes_in(scan([text]), facts) if cause.kind != "harmless"), None)
    return _finding_of(root, facts) if root and root.hit.signature.deliberate else None


def component_of(text: str) -> str | None:
    """The part of the model in which a failure happened, as `Facts.kernel` names it."""
    root = next((cause for cause in causes_in(scan([text]), Facts()) if cause.kind != "harmless"), None)
    places = (root.hit.call, root.hit.below, root.hit.above) if root else (text[-_TAIL:],)
    return next(filter(None, map(kernel_in, places)), None)


def _finding_of(cause: Cause, facts: Facts) -> Finding:
    hit = cause.hit
    evidence = [hit.quote, f"raised in {hit.frame}"] if hit.frame else [hit.quote]
    # In a run, the lines below name the kernel that a virtual board refused.
    return finding(cause.code, facts.at(hit.call).at(hit.below), [one_line(line, _EVIDENCE_LIMIT) for line in evidence])
