"""The speed and memory aims of a run, as ratios taken side by side.

Usage: python -m benchmarks.run_speed [--old-python PYTHON] [--against CHECKOUT] [--only NAME] [--rounds N]

Run it in an environment with vLLM. PYTHON holds vLLM 0.16.0, which has no code for a Thor. CHECKOUT holds another
version of this project, whose levels are timed in the same environment.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

ROUNDS = 3
EMPTY_CHECKS = 2000
KERNEL_STAGES = "environment,tensor,gemm,triton,ops,scaled_mm,attention,graph"
BOARD_ENVIRONMENT = """
import json, sys
from pytest_gpuconform import boards, simulator
print(json.dumps(simulator.board_environment(*boards.parse_board(sys.argv[1]))))
"""
ENGINE_START = """
import json, pathlib
from vllm import LLM
if __name__ == "__main__":
    config = dict(architectures=["Qwen3ForCausalLM"], model_type="qwen3", hidden_size=256, intermediate_size=512,
                  num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=64, vocab_size=1024)
    pathlib.Path("config.json").write_text(json.dumps(config))
    LLM(".", load_format="dummy", skip_tokenizer_init=True, max_model_len=128)
"""
EMPTY_SUITE = f"""
from pytest_gpuconform.marks import case, check, sweep
@check(stage="environment")
@sweep([case("quick", n=0), *(case(n=n) for n in range({EMPTY_CHECKS + 1}))])
def test_empty(device, n):
    device.confirm(True, "unrecognised", "")
"""
# Appends each process's own peak to a file; children load it too, through -p.
PEAK_PLUGIN = """
import os, resource
def pytest_runtest_logreport():
    with open(os.environ["PEAKS"], "a") as peaks:
        print(os.getpid(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=peaks)
"""


def seconds_until(command: Sequence[str], folder: Path, env: Mapping[str, str], sign: str | None = None) -> float:
    """Until the command ends, which it must do with status 0, or until it first prints `sign`."""
    began, reached = time.perf_counter(), None
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env={**os.environ, **env}, text=True, **pipes) as process:
        for line in process.stdout or ():
            if sign and reached is None and sign in line:
                reached = time.perf_counter()
    if reached is None if sign else process.returncode:
        raise SystemExit(f"{' '.join(command)} did not behave as the benchmark expects")
    return (reached or time.perf_counter()) - began


def medians(*runs: Callable[[], float]) -> list[float]:
    """Interleaved, after one round that warms the caches."""
    rounds = [[run() for run in runs] for _ in range(ROUNDS + 1)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def conform(python: str, *arguments: str) -> list[str]:
    return [python, "-m", "pytest", "--gpuconform", *arguments]


def on_board(python: str, board: str) -> dict[str, str]:
    variables: dict[str, str] = json.loads(subprocess.check_output([python, "-c", BOARD_ENVIRONMENT, board]))
    return variables


def quick_against_import(folder: Path) -> str:
    board = on_board(sys.executable, "h100")
    quick, imports = medians(
        lambda: seconds_until(
            conform(sys.executable, "--gpuconform-target=sim:h100", "--gpuconform-level=quick"), folder, {}
        ),
        lambda: seconds_until([sys.executable, "-c", "import torch, vllm._custom_ops"], folder, board),
    )
    return f"quick on sim:h100 {quick:.1f} s, imports alone {imports:.1f} s: {quick / imports:.2f} times (aim: 2.5)"


def first_finding(folder: Path, python: str) -> str:
    (folder / "start.py").write_text(ENGINE_START)
    board = on_board(python, "thor")
    ours, engine = medians(
        lambda: seconds_until(conform(python, "--gpuconform-target=sim:thor"), folder, {}, "no-kernel-image-torch"),
        lambda: seconds_until([python, "start.py"], folder, board, "no kernel image"),
    )
    return f"first finding on sim:thor {ours:.1f} s, vllm.LLM {engine:.1f} s: {engine / ours:.2f} times sooner (aim: 3)"


def entry_module(folder: Path) -> str:
    timing = (
        "import time, pytest; from _pytest.config.argparsing import Parser; parser = Parser(_ispytest=True);"
        "began = time.perf_counter(); from pytest_gpuconform import plugin; plugin.pytest_addoption(parser);"
        "print(time.perf_counter() - began)"
    )
    (seconds,) = medians(lambda: float(subprocess.check_output([sys.executable, "-c", timing], cwd=folder)))
    return f"the entry module adds {seconds * 1000:.1f} ms to an unrelated run (aim: under 20)"


def isolation(folder: Path) -> str:
    for name, text in {
        "empty/__init__.py": "",
        "empty/test_empty.py": EMPTY_SUITE,
        "empty-1.dist-info/METADATA": "Name: empty\nVersion: 1\n",
        "empty-1.dist-info/entry_points.txt": "[gpuconform.suites]\nempty = empty\n",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    command, env = conform(sys.executable, "--gpuconform-target=cpu", "empty"), {"PYTHONPATH": str(folder)}
    many, one = medians(
        lambda: seconds_until(command, folder, env),
        lambda: seconds_until([*command, "--gpuconform-level=quick"], folder, env),
    )
    return f"an empty check costs {(many - one) / EMPTY_CHECKS * 1000:.2f} ms, isolation and reports included (aim: 5)"


def peak_memory(folder: Path) -> str:
    (folder / "peaks.py").write_text(PEAK_PLUGIN)
    command = conform(sys.executable, "--gpuconform-target=sim:h100", f"--gpuconform-stage={KERNEL_STAGES}", "-ppeaks")
    seconds_until(command, folder, {"PEAKS": str(folder / "peaks.txt"), "PYTHONPATH": str(folder)})
    peaks = {pid: int(kib) for pid, kib in map(str.split, (folder / "peaks.txt").read_text().splitlines())}
    parent, *children = peaks.values()
    return f"standard without the engine peaks at {(parent + max(children)) / 2**20:.2f} GB on sim:h100 (aim: under 3)"


def against_checkout(folder: Path, checkout: Path, level: str, aim: float) -> str:
    command = conform(sys.executable, "--gpuconform-target=sim:h100", f"--gpuconform-level={level}")
    ours, other = medians(
        lambda: seconds_until(command, folder, {}),
        lambda: seconds_until(command, folder, {"PYTHONPATH": str(checkout.absolute())}),
    )
    return f"{level} on sim:h100 {ours:.1f} s, that of {checkout} {other:.1f} s: {ours / other:.2f} times (aim: {aim})"


def main() -> None:
    global ROUNDS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--old-python")
    parser.add_argument("--against", type=Path)
    parser.add_argument("--only", action="append")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    given = parser.parse_args()
    ROUNDS = given.rounds
    measures: dict[str, Callable[[Path], str]] = {
        "imports": quick_against_import,
        "entry": entry_module,
        "isolation": isolation,
        "memory": peak_memory,
    }
    if given.old_python:
        measures["finding"] = lambda folder: first_finding(folder, given.old_python)
    if given.against:
        measures["quick"] = lambda folder: against_checkout(folder, given.against, "quick", 1.1)
        measures["standard"] = lambda folder: against_checkout(folder, given.against, "standard", 1.5)
    for name in given.only or measures:
        with tempfile.TemporaryDirectory() as folder:
            print(measures[name](Path(folder)), flush=True)


if __name__ == "__main__":
    main()
