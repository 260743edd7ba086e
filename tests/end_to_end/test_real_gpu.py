"""What only a real driver can show."""

import sys

import pytest

from tests.runner.vendor import by_name, run_suite
from tests.stacks import conform

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]


def test_a_healthy_gpu_passes_with_numbers(tmp_path):
    stages = "--gpuconform-stage=tensor,gemm,triton"
    run = conform(sys.executable, tmp_path, "--gpuconform-target=cuda:0", "--gpuconform-level=quick", stages)
    assert (run.status, run.results["targets"][0]["evidence"]) == (0, "measured"), run.output
    assert all(check["measurements"] for check in run.checks(outcome="passed"))
    assert run.outcomes("test_zeros") == {"passed"}


def test_a_sticky_error_costs_the_check_that_caused_it(tmp_path):
    source = """
        from pytest_gpuconform.oracles.tensor import equal_to
        @check(stage="ops")
        def test_poison(device):
            import torch
            stray = torch._C._construct_storage_from_data_pointer(1 << 20, torch.device("cuda:0"), 4096)
            torch.empty(0, device="cuda").set_(stray).add_(1)
            fine(device)
        @check(stage="ops")
        def test_next(device):
            import torch
            device.expect(torch.zeros(8, device="cuda"), equal_to("zeros", torch.zeros(8)))
    """
    checks = by_name(run_suite(tmp_path, source, "--gpuconform-trial-budget=0", target="cuda:0"))
    assert checks["poison"]["finding"]["code"] == "illegal-memory-access"
    assert checks["next"]["outcome"] == "passed"


def test_waiting_for_a_kernel_counts_against_the_deadline_after_the_driver_has_compiled(tmp_path):
    source = """
        PTX = b".version 7.0\\n.target sm_70\\n.address_size 64\\n.visible .entry nothing() { ret; }"
        @check(stage="ops", seconds=4)
        def test_spins(device):
            import torch
            torch.zeros(1, device="cuda")
            assert ctypes.CDLL("libcuda.so.1").cuModuleLoadData(ctypes.byref(ctypes.c_void_p()), PTX) == 0
            for _ in range(150):
                torch.cuda._sleep(200_000_000)
                torch.cuda.synchronize()
            fine(device)
    """
    check = by_name(run_suite(tmp_path, source, "--gpuconform-trial-budget=0", target="cuda:0"))["spins"]
    assert (check["outcome"], check["seconds"] < 60) == ("timeout", True)
