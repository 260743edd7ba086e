import subprocess
import sys

import pytest

from tests.stacks import ROOT

pytest.importorskip("torch")

# The stand-ins patch their process for good, so this runs in another. A harmless fault shows that a miss is reported.
SCRIPT = """
from benchmarks.detection.faults import by_name
from benchmarks.detection.faults.parts import Fault, after
from benchmarks.detection.survey import Survey

def work(survey):
    survey.cases = {name: cases[:1] for name, cases in survey.cases.items()}
    print(survey.healthy_pass())
    harmless = Fault("rms_norm", "none", after(lambda out: out))
    names = "rms_norm: 0.5% too large", "fused norm: residual not updated", "graph: replay does nothing"
    for fault in (*map(by_name, names), harmless):
        found = survey.detect(fault)
        print(found.stage, found.by_tolerance)

Survey(work).run()
"""


def test_the_benchmark_tells_caught_from_missed():
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[]", "ops False", "ops True", "graph None", "None False"], done.stderr
