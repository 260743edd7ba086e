"""Trouble of the suite or of its surroundings is never a fault of the stack."""

import subprocess
import sys

import pytest

from pytest_gpuconform.boards import parse_board
from pytest_gpuconform.simulator import board_environment
from tests.runner.vendor import by_name, run_suite
from tests.stacks import conform, user_environment


def on_a_mount(folder, options, script, env=None):
    """Runs a shell script with `folder/mount` mounted for it alone."""
    (folder / "mount").mkdir()
    start = ["unshare", "-rm", "sh", "-c"]
    mount = f"mount -t tmpfs -o {options} none mount"
    if subprocess.run([*start, mount], cwd=folder, capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system in a namespace")
    env = user_environment(PYTHON=sys.executable, **env or {})
    together = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([*start, f"{mount} && {script}"], cwd=folder, env=env, text=True, **together)


@pytest.mark.wheels
def test_a_cache_that_cannot_execute_is_a_usage_error_that_names_the_mount(tmp_path):
    script = 'GPUCONFORM_CACHE=mount/cache "$PYTHON" -m pytest --gpuconform --gpuconform-target sim:l4'
    done = on_a_mount(tmp_path, "noexec", script)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert f"is on {tmp_path / 'mount'}, which is mounted noexec" in done.stdout


@pytest.mark.wheels
def test_a_virtual_board_that_does_not_load_is_a_usage_error(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    env = {"GPUCONFORM_SIMULATOR": tmp_path / "libcuda.so.1"}
    run = conform(sys.executable, tmp_path, "--gpuconform-target=sim:l4", env=env)
    assert (run.status, "does not load" in run.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_relative_paths_in_variables_mean_what_they_do_in_the_users_shell(tmp_path):
    (tmp_path / "log.json").write_text("theirs")
    source = """
        def test_reads(device):
            device.note(open(os.environ["VLLM_LOGGING_CONFIG_PATH"]).read())
            fine(device)
    """
    run = run_suite(tmp_path, source, env={"VLLM_LOGGING_CONFIG_PATH": "log.json"})
    assert by_name(run)["reads"]["notes"] == ["theirs"]


def test_a_kill_is_shown_and_counts_only_if_it_recurs(tmp_path):
    source = """
        def test_once(device):
            if first_time("once"): os.kill(os.getpid(), signal.SIGKILL)
            fine(device)
        def test_engine_process(device):
            if first_time("core"): raise RuntimeError("Failed core proc(s): {'a': -9}")
            fine(device)
        def test_always(device): os.kill(os.getpid(), signal.SIGKILL)
    """
    checks = by_name(run_suite(tmp_path, source))
    for check in (checks["once"], checks["engine_process"]):
        assert (check["outcome"], check["warnings"][0]["code"]) == ("passed", "killed-from-outside")
    assert (checks["always"]["outcome"], checks["always"]["finding"]["code"]) == ("crashed", "process-exit")


def test_the_drivers_compiling_is_no_hang_but_spinning_after_it_is(tmp_path):
    source = """
        import mmap
        def load_the_drivers_compiler():
            (HERE / "libnvidia-ptxjitcompiler.so.1").write_bytes(bytes(4096))
            with (HERE / "libnvidia-ptxjitcompiler.so.1").open("r+b") as library:
                return mmap.mmap(library.fileno(), 0)
        @check(seconds=2)
        def test_compiles(device):
            held = [load_the_drivers_compiler()]
            for _ in range(80):
                held.append(b"x" * (1 << 20))
                time.sleep(0.05)
            device.note(os.environ.get("CUDA_CACHE_DISABLE", "cached"))
            fine(device)
        @check(seconds=1)
        def test_spins(device):
            held = load_the_drivers_compiler()
            while held: pass
    """
    checks = by_name(run_suite(tmp_path, source, env={"CUDA_CACHE_DISABLE": "1"}))
    assert [checks["compiles"][key] for key in ("outcome", "attempts", "notes")] == ["passed", [], ["cached"]]
    assert checks["spins"]["outcome"] == "timeout"


@pytest.mark.wheels
def test_a_gpu_that_another_process_holds_is_called_busy(tmp_path):
    machine = board_environment(*parse_board("h100"), taken=True)
    run = conform(sys.executable, tmp_path, "--gpuconform-level=quick", "--gpuconform-stage=tensor", env=machine)
    assert run.outcomes() == {"unavailable"}
    assert {check["finding"]["code"] for check in run.checks()} == {"gpu-busy"}
    assert "the GPU is busy" in run.output


@pytest.mark.wheels
def test_an_error_after_reading_what_was_not_computed_is_unavailable_and_any_other_is_a_failure(tmp_path):
    source = """
        @check(stage="ops")
        def test_reads(device):
            import torch
            assert torch.ones(1, device="cuda") > 0
        @check(stage="ops")
        def test_sizes(device):
            import torch
            torch.empty((1 << 50) + torch.ones(1, device="cuda").bool().item(), device="cuda")
        @check(stage="ops")
        def test_breaks(device):
            import torch
            torch.ones(1, device="cuda")
            raise ValueError("sizes do not match")
    """
    checks = by_name(run_suite(tmp_path, source, target="sim:h100"))
    assert (checks["reads"]["outcome"], checks["breaks"]["outcome"]) == ("unavailable", "failed")
    assert "host code read a value" in checks["sizes"]["reason"]
