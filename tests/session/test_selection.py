import shlex
import subprocess
import sys

import pytest

from tests.runner.vendor import by_name, install, run_suite
from tests.stacks import ROOT, conform, user_environment

SUITE = """
    @sweep([case("quick", m=1), case(m=2), case("full", m=3)])
    def test_sweep(device, m): fine(device)
    @sweep(case(m=m) for m in range(int(os.environ.get("BROKEN", 8))))
    def test_broken(device, m): raise RuntimeError("cutlass_gemm_caller.cuh:61, Error Internal")
    def test_last(device): fine(device)
"""


def rerun(folder, *arguments):
    return conform(sys.executable, folder, "--gpuconform-target=cpu", *arguments, env={"PYTHONPATH": folder / "site"})


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("broken"), SUITE)


def test_five_hundred_failures_with_one_cause_print_once(tmp_path):
    broken = run_suite(tmp_path, SUITE, env={"BROKEN": 500})
    assert len(broken.checks(outcome="failed")) == 500
    assert len(broken.output.splitlines()) < 90
    assert broken.output.count("pytest --gpuconform") == 1


def test_the_printed_command_reruns_one_of_them(broken):
    printed = next(line for line in broken.output.splitlines() if "pytest --gpuconform" in line)
    arguments = shlex.split(printed.partition("pytest --gpuconform")[2])
    assert [check["outcome"] for check in rerun(broken.folder, *arguments).results["checks"]] == ["failed"]


@pytest.mark.parametrize("extra", [[], ["-n2"]])
def test_lf_repeats_only_the_failures(broken, extra):
    assert {name.partition("[")[0] for name in by_name(rerun(broken.folder, "--lf", *extra))} == {"broken"}


@pytest.mark.parametrize("extra", [[], ["-n2"]])
def test_x_stops_and_marks_the_run_incomplete(broken, extra):
    run = rerun(broken.folder, "acme", "-x", *extra)
    assert (run.status, run.results["complete"], len(run.checks(outcome="failed"))) == (1, False, 1)


def test_a_baseline_lets_known_failures_pass_and_survives_being_overwritten(tmp_path):
    first = run_suite(tmp_path, SUITE, "-k", "m7")
    again = rerun(tmp_path, "acme", "-k", "m7", "--gpuconform-baseline=gpuconform-report/results.json")
    assert (first.status, again.status) == (1, 0)
    assert (tmp_path / "gpuconform-report/baseline.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cases"),
    [
        (["acme", "-ksweep", "--gpuconform-level=quick"], ["m1"]),
        (["acme/test_it.py::test_sweep"], ["m1", "m2"]),
        (["acme", "-ksweep", "--gpuconform-level=FULL"], ["m1", "m2", "m3"]),
        (["acme/test_it.py::test_sweep[m3]"], ["m3"]),
        (["acme/test_it.py::test_sweep[m3-cpu]"], ["m3"]),
        (["acme", "--gpuconform-stage=gemm"], []),
    ],
)
def test_levels_nest_and_an_id_runs_at_any_level(tmp_path, arguments, cases):
    install(tmp_path, SUITE)
    listed = [line for line in rerun(tmp_path, "--collect-only", "-q", *arguments).output.split() if "::" in line]
    assert listed == [f"acme/test_it.py::test_sweep[{name}-cpu]" for name in cases]


def test_another_projects_configuration_and_modules_stay_out(tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('their conftest ran')")
    (tmp_path / "test_theirs.py").write_text("def test_theirs(): assert False")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -k theirs --their-flag --gpuconform-out elsewhere\n")
    (tmp_path / "shadow.py").touch()
    source = """
        def test_alone(device):
            import importlib.util
            device.confirm(importlib.util.find_spec("shadow") is None, "unrecognised", "their folder is on sys.path")
    """
    run = run_suite(tmp_path, source)
    assert run.status == 0, run.output
    assert (tmp_path / "elsewhere/results.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpuconform-target=sim:h1000"], "unknown board 'h1000'"),
        (["--gpuconform-target=sim:h100@new"], "expected a CUDA version"),
        (["--gpuconform-target=gpu"], "unknown target 'gpu'"),
        (["--gpuconform-stage=gem"], "unknown stage 'gem'"),
        (["--gpuconform-level=fast"], "unknown level 'fast'"),
        (["--gpuconform-timeout=nan"], "takes a number of seconds"),
        (["--gpuconform-out=/proc/nowhere"], "cannot write to the output folder /proc/nowhere"),
        (["--gpuconform-baseline=missing.json"], "missing.json"),
        (["--gpuconform-waivers=missing.toml"], "missing.toml"),
        (["--gpuconform-target=cpu", "--gpuconform-model=./missing"], "no such file"),
        (["--gpuconform-target=cpu", "suites/test_nothing.py"], "no check has the id"),
    ],
)
def test_bad_usage_gives_one_line(tmp_path, arguments, cause):
    command = [sys.executable, "-m", "pytest_gpuconform", "run", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=user_environment(), capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.strip().splitlines())) == (2, 1), done.stderr
    assert cause in done.stderr


@pytest.mark.parametrize(("target", "evidence"), [("cpu", "CPU only"), ("cuda", "no GPU")])
def test_the_header_keeps_measured_for_a_gpu(tmp_path, target, evidence):
    arguments = (f"--gpuconform-target={target}", "-k", "test_torch_imports")
    run = conform(sys.executable, tmp_path, *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "no GPU is measured in this run" in run.output
    assert f"({evidence}); torch" in run.output


def test_collecting_every_check_imports_nothing_of_the_stack(tmp_path):
    (tmp_path / "watcher.py").write_text(
        "import sys\n"
        "def pytest_unconfigure():\n"
        "    print('loaded:', sorted({'numpy', 'torch', 'triton', 'vllm'} & set(sys.modules)))\n"
    )
    arguments = ("--gpuconform-target=cpu", "--gpuconform-level=full", "--collect-only", "-qq", "-pwatcher")
    run = conform(sys.executable, tmp_path, *arguments)
    assert (run.status, run.output.splitlines()[-1]) == (0, "loaded: []")


def test_without_the_option_the_plugin_imports_nothing(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        "    ours = {name for name in sys.modules if name.startswith(('pytest_gpuconform', 'torch', 'msgspec'))}\n"
        "    assert ours == {'pytest_gpuconform', 'pytest_gpuconform.plugin'}\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=user_environment(), capture_output=True)
    assert done.returncode == 0, done.stdout
    assert not (tmp_path / "gpuconform-report").exists()


@pytest.mark.wheels
def test_the_quick_level_runs_the_kernel_checks_of_a_model(tmp_path):
    model = f"--gpuconform-model={ROOT / 'tests/samples/v1/moe-model.json'}"
    run = conform(sys.executable, tmp_path, "--co", "-q", "--gpuconform-level=quick", "--gpuconform-target=cpu", model)
    assert ("test_model_linear" in run.output, "test_model_starts" in run.output) == (True, False)
