"""Pairs each launch on the board with its computation on the CPU, and reports those that have none.

The board writes this process's ledger into memory. What it holds outside `launched` was launched by nobody who will
compute it. The runner's own ledger gets only the gaps: on a real GPU it would not hear of refusals either.
"""

import contextlib
import os
import sys
import threading
import traceback

import torch

from pytest_gpuconform.simulator import LEDGER_VARIABLE
from pytest_gpuconform.util.text import one_line
from tests.rehearsal.suite import UNCOMPUTED

_RUNNERS_LEDGER_VARIABLE = "GPUCONFORM_REHEARSAL_LEDGER"
_OWN_LEDGER = "/proc/self/fd/"
_WORK = ("launch", "unjudged")  # A kernel, and a call of cuBLAS, cuDNN or NCCL.


class _Process:
    """A fork gets a new one."""

    def __init__(self):
        inherited = os.environ.get(LEDGER_VARIABLE, _OWN_LEDGER)
        if not inherited.startswith(_OWN_LEDGER):
            os.environ[_RUNNERS_LEDGER_VARIABLE] = inherited
        self.ledger = os.memfd_create("ledger")
        os.environ[LEDGER_VARIABLE] = f"{_OWN_LEDGER}{self.ledger}"
        self.lock = threading.RLock()  # Also for Triton's interpreter, which changes the language for all threads.
        self.claimed = False
        self.captured = None  # The steps of the graph under capture.


process = _Process()
os.register_at_fork(after_in_child=process.__init__)


def launched(name, launch, plan):
    """Returns `launch()`. `plan(result)` gives the step that computes it: now, or at each replay of a graph.

    Only the outermost of nested launches is computed.
    """
    with process.lock:
        if process.claimed:
            return launch()
        with claim():
            result = launch()
            entries = _take_entries()
            # Without a launch the board has done it all: it copies and fills memory by itself.
            # A kernel that is an empty stub is launched, and then refused.
            if (entries and entries[-1].startswith(_WORK)) or is_capturing():
                with _computing(name):
                    step = plan(result)
                    if is_capturing():
                        process.captured.append((name, step))
                    else:
                        step()
        return result


def replay(steps):
    for name, step in steps:
        with _computing(name):
            step()


def has_launched():
    """Since the claim began."""
    return any(entry.startswith(_WORK) for entry in _entries())


def is_capturing():
    return process.captured is not None and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def claim():
    """Launches in here are accounted for: they are computed, or only timed."""
    with process.lock:
        report_strays()
        before, process.claimed = process.claimed, True
        try:
            yield
        finally:
            process.claimed = before
            if not before:
                _take_entries()


def report_strays():
    with process.lock:
        if not process.claimed and (strays := [entry for entry in _take_entries() if entry.startswith(_WORK)]):
            what = strays[0].partition("\t")[2] or "a kernel"
            _report_uncomputed(f"{what} that was launched past torch's dispatcher and Triton, before {_caller()}")


@contextlib.contextmanager
def _computing(name):
    """Trouble in here is the rehearsal's own. The stack goes on, so that one run shows all that is missing."""
    try:
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            yield
    except NotImplementedError as error:
        _report_uncomputed(f"{name} ({one_line(str(error), 200)})")
    except Exception as error:
        places = [_place(frame) for frame in traceback.extract_tb(error.__traceback__)[-3:]]
        _report_uncomputed(f"{name} ({one_line(repr(error), 200)} at {', '.join(places)})")


def _entries():
    return os.pread(process.ledger, os.fstat(process.ledger).st_size, 0).decode(errors="replace").splitlines()


def _take_entries():
    if entries := _entries():
        os.ftruncate(process.ledger, 0)
    for entry in entries:
        if entry.startswith("gap"):
            _tell_runner(entry)
    return [entry for entry in entries if entry.startswith((*_WORK, "refusal"))]


def _caller():
    ours = os.path.dirname(__file__), os.path.dirname(torch.__file__), contextlib.__file__
    return next(_place(frame) for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(ours))


def _place(frame):
    return f"{os.path.basename(frame.filename)}:{frame.lineno}"


def _report_uncomputed(what):
    print(f"rehearsal: nothing computed {what}", file=sys.stderr)
    _tell_runner(f"gap\t{UNCOMPUTED}{what}")


def _tell_runner(entry):
    if path := os.environ.get(_RUNNERS_LEDGER_VARIABLE):
        with open(path, "a") as ledger:
            ledger.write(f"{entry}\n")
