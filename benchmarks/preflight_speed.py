"""What a preflight costs on a virtual board: time against a bare eager start, starts in a search, and memory.

Usage: python -m benchmarks.preflight_speed [--rounds N] [--largest FOLDER [FLAGS OF vllm serve]...]

Run it from a checkout, in an environment with vLLM 0.35.0.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import run_speed
from tests.preflight.models import saved

BARE_START = """
from vllm import LLM
LLM("dense", load_format="dummy", skip_tokenizer_init=True, enforce_eager=True, max_model_len=256,
    hf_overrides={"num_hidden_layers": 2})
"""


def preflight(board: str, *serve: object) -> list[str]:
    options = ["--json", "--level=quick", f"--target=sim:{board}"]
    return [sys.executable, "-m", "pytest_gpuconform", "preflight", *options, "--", "vllm", "serve", *map(str, serve)]


def against_a_bare_start(folder: Path) -> str:
    board = run_speed.on_board(sys.executable, "h100") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    ours, bare = run_speed.medians(
        lambda: run_speed.seconds_until(preflight("h100", "dense"), folder, {}),
        lambda: run_speed.seconds_until([sys.executable, "-c", BARE_START], folder, board),
    )
    return f"a warm quick preflight {ours:.1f} s, a bare eager start {bare:.1f} s: {ours / bare:.2f} times (aim: 1.5)"


def starts_of_a_search(folder: Path) -> str:
    done = subprocess.run(preflight("rtx5090@580", "dense"), cwd=folder, capture_output=True)
    [answer] = json.loads(done.stdout)["answers"]
    return f"{answer['working_command']} after {len(answer['trials'])} more starts (aim: 3)"


def peak_memory(folder: Path, model: str, *flags: str) -> str:
    with subprocess.Popen(preflight("h100", os.path.abspath(model), *flags), cwd=folder) as process:
        largest = os.wait4(process.pid, 0)[2].ru_maxrss
    return f"the largest process of a preflight of {model} peaks at {largest / 2**20:.1f} GB (aim: under 12)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=run_speed.ROUNDS)
    parser.add_argument("--largest", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    run_speed.ROUNDS = given.rounds
    with tempfile.TemporaryDirectory() as name:
        folder = saved(Path(name), "dense").parent
        print(against_a_bare_start(folder), flush=True)
        print(starts_of_a_search(folder), flush=True)
        if given.largest:
            print(peak_memory(folder, *given.largest))


if __name__ == "__main__":
    main()
