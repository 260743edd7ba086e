"""No switch is offered for a release that refuses it."""

import json
import subprocess
from pathlib import Path

import msgspec
import pytest
from packaging.specifiers import SpecifierSet

from pytest_gpuconform.diagnosis import Switch
from pytest_gpuconform.diagnosis.remedies import switches_in
from pytest_gpuconform.diagnosis.switches import switches
from tests.diagnosis.logs import WITH_NUMBERS
from tests.stacks import NEWEST, OLDER, python_on, user_environment

WRONG = [
    Switch(id="flag", description="", serve_args=["--no-such-flag"]),
    Switch(id="value", description="", serve_args=["--attention-backend", "NO_SUCH"]),
    Switch(id="field", description="", serve_args=["--attention-config", '{"no_such": 1}']),
    Switch(id="variable", description="", env={"VLLM_NO_SUCH": "1"}),
    Switch(id="kernel", description="", env={"VLLM_DISABLED_KERNELS": "NoSuchKernel"}),
]


def is_for(release, switch):
    ruled_out = (SpecifierSet(case.vllm).contains(release) for case in switch.unless if case.vllm)
    return SpecifierSet(switch.when.vllm or "").contains(release) and not any(ruled_out)


@pytest.mark.wheels
@pytest.mark.parametrize("release", [NEWEST, OLDER])
def test_the_release_takes_every_switch_that_is_offered_for_it(release):
    offered = [switch for switch in switches() if is_for(release, switch)]
    offered += [switch for message in WITH_NUMBERS for switch in switches_in(message)]
    done = subprocess.run(
        [*python_on("h100", release), Path(__file__).with_name("on_board.py")],
        input=msgspec.json.encode({switch.as_typed: switch for switch in (*offered, *WRONG)}),
        env=user_environment(),
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    refusals = json.loads(done.stdout.splitlines()[-1])
    assert list(refusals) == [switch.as_typed for switch in WRONG], refusals
