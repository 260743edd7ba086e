"""Two hosts through real ssh, on loopback."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runner.vendor import install, run_suite, wait_for
from tests.stacks import conform, user_environment

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
needs_sshd = pytest.mark.skipif(SSHD is None and not os.environ.get("CI"), reason="needs OpenSSH's server")

SUITE = """
    def test_first(device): fine(device)
    def test_middle(device):
        if "doomed" in str(HERE):
            (HERE / "writing").write_text(str(os.getppid()))
            (HERE / "writing").rename(HERE / "worker")
            time.sleep(600)
        fine(device)
    def test_last(device): fine(device)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """The arguments that reach a server of this test's own."""
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": folder / "key",
        "AuthorizedKeysFile": folder / "key.pub",
        "StrictModes": "no",
        "UsePAM": "yes" if os.geteuid() == 0 else "no",
        "PidFile": "none",
    }
    command = [SSHD, "-D", "-f", "/dev/null", *(f"-o{name}={value}" for name, value in settings.items())]
    with subprocess.Popen(command) as server:
        wait_for(lambda: listens(port))
        trust = "-oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oBatchMode=yes -oLogLevel=ERROR"
        yield f"-F /dev/null -p {port} -i {folder / 'key'} {trust} {getpass.getuser()}@127.0.0.1"
        server.terminate()


def host(ssh, folder, name, source):
    """A host with suites of its own."""
    site = install(folder / name, source)["PYTHONPATH"]
    python = folder / name / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={site} exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    return f"--tx=ssh={ssh}//python={python}//chdir={folder / name / 'work'}//id={name}"


@needs_sshd
def test_a_host_killed_midway_costs_only_its_own_column(ssh, tmp_path):
    hosts = [
        host(ssh, tmp_path, "steady", SUITE + "\n    def test_only_here(device): fine(device)"),
        host(ssh, tmp_path, "doomed", SUITE),
    ]
    (tmp_path / "out").mkdir()  # xdist refuses any argument that is a local path.
    command = [sys.executable, "-m", "pytest", "--gpuconform", "--gpuconform-target=cpu", "--gpuconform-out", "out"]
    worker = tmp_path / "doomed/site/acme_checks/worker"
    with subprocess.Popen([*command, "acme", *hosts], cwd=tmp_path, env=user_environment()) as run:
        wait_for(lambda: worker.exists() or run.poll() is not None)
        os.kill(int(worker.read_text()), signal.SIGKILL)
    results = json.loads((tmp_path / "out/results.json").read_text())
    scopes = {target["id"]: (target["scope"]["complete"], target["scope"]["stopped"]) for target in results["targets"]}
    assert scopes == {"steady/cpu": (True, ""), "doomed/cpu": (False, "host lost")}
    done = [(check["target"], check["outcome"]) for check in results["checks"]]
    assert done == [("steady/cpu", "passed")] * 4 + [("doomed/cpu", "passed")]
    assert run.returncode == 1


@needs_sshd
@pytest.mark.parametrize("moment", ["collection", "check"])
def test_a_lost_host_does_not_stop_one_that_is_behind(ssh, tmp_path, moment):
    dies = {
        "collection": "os.kill(os.getpid(), 9)",
        "check": "def test_fatal(device): os.kill(os.getppid(), 9)",
    }
    lags = {"collection": "time.sleep(2)", "check": "def test_slow(device): time.sleep(2), fine(device)"}
    hosts = [host(ssh, tmp_path, "steady", f"\n    {lags[moment]}{SUITE}"), host(ssh, tmp_path, "gone", dies[moment])]
    # With --maxfail a worker is handed its checks one by one.
    run = conform(sys.executable, tmp_path, "--gpuconform-target=cpu", "--maxfail=5", "acme", *hosts)
    assert [target["scope"]["stopped"] for target in run.results["targets"]] == ["", "host lost"]
    assert (run.status, run.outcomes("test_last", target="steady/cpu")) == (1, {"passed"})


@needs_sshd
def test_a_host_that_never_answers_costs_only_its_own_column(ssh, tmp_path):
    hosts = [host(ssh, tmp_path, "steady", SUITE), f"--tx=ssh={ssh}//python=/nonexistent/python"]
    run = conform(sys.executable, tmp_path, "--gpuconform-target=cpu", "acme", *hosts)
    assert [target["scope"]["complete"] for target in run.results["targets"]] == [True, False]
    assert (run.status, run.outcomes(target="steady/cpu")) == (1, {"passed"})


@pytest.mark.wheels
def test_n_auto_gives_each_target_one_worker(tmp_path):
    source = """
        @sweep(case(m=m) for m in range(4))
        def test_where(device, m):
            device.note(str(os.getppid()))
            fine(device)
    """
    run = run_suite(tmp_path, source, "-nauto", "--gpuconform-target=sim:t4", "--gpuconform-target=sim:b200")
    places = {(check["target"], check["notes"][0]) for check in run.results["checks"]}
    assert len(places) == len({worker for _, worker in places}) == 3
    assert (run.status, len(run.results["checks"])) == (0, 12)
