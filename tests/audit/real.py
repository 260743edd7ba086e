"""Audits of real environments and wheels, shared between tests. Downloads are kept with the test environments."""

import functools
import subprocess
import sys

from tests import stacks
from tests.audit.build import Audited


def _audit(python, arguments):
    command = [python, "-m", "pytest_gpuconform", "audit", "--json", *arguments]
    environment = stacks.user_environment(GPUCONFORM_CACHE=stacks.HOME / "audit-cache")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return Audited(done.returncode, done.stdout)


@functools.cache
def audit_in(release, *arguments):
    return _audit(stacks.python_of(release), arguments)


@functools.cache
def audit_of(*arguments):
    return _audit(sys.executable, arguments)
