"""Which of vLLM's compiled ops the full level launches on a virtual board, and how long that level takes.

Usage: python -m benchmarks.op_coverage [--board h100] [--out DIR] [OPTIONS OF gpuconform run]...

Run it from a checkout, in an environment with vLLM. The suite's children load this module as a pytest plugin. An op
counts if the board's ledger gains a launch during a call of it through `torch.ops`.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from pytest_gpuconform.simulator import LEDGER_VARIABLE, read_ledger

AIM_OPS, AIM_MINUTES = 65, 50
VARIABLE = "OP_COVERAGE_FOLDER"
NAMESPACE = re.compile(r"(?:_C|_moe_C|_vllm_|_flashmla|_qutlass)\w*::")
# The first pattern that an op's name holds says why no check calls it.
REASONS = {
    "_C_custom_ar::|all_?reduce|reduce_scatter|all_gather|_dcp|dcp_": "needs several GPUs that compute",
    "_C_cuda_utils::|support|get_device|meta_size|weak_ref|cuda_view|_size$": "launches no kernel",
    "fp4|mxfp|sm100|_qutlass|nvfp|sm120": "for Blackwell",
    "deepseek_v4|dsv4|minimax|kimi|kda|mhc|engram|qsa|hc_|glm": "for one family of models",
    "awq_|gptq_gemm|gptq_shuffle|allspark|ggml|w4a8|int4b|wna16|hadacore|permute_cols": "for another format",
    "swap_blocks|copy_blocks|convert_fp8|hisparse|offload": "moves caches between devices",
    "": "on no path that vLLM takes in these checks",
}


def pytest_runtest_setup() -> None:
    ops = importlib.import_module("torch._ops")
    for kind in (ops.OpOverloadPacket, ops.OpOverload):
        if kind.__call__.__module__ != __name__:
            kind.__call__ = _counting(kind.__call__)


def pytest_runtest_teardown() -> None:
    names = sys.modules["torch"]._C._dispatch_get_all_op_names()
    Path(os.environ[VARIABLE], f"{os.getpid()}.known").write_text("\n".join(filter(NAMESPACE.match, names)))


def _counting(call):
    counted = set()

    def __call__(op, /, *arguments, **keywords):
        name = vars(op).get("_qualified_op_name") or op._schema.name
        if name in counted or not NAMESPACE.match(name):
            return call(op, *arguments, **keywords)
        ledger = Path(os.environ[LEDGER_VARIABLE])
        before = ledger.stat().st_size if ledger.exists() else 0
        result = call(op, *arguments, **keywords)
        if read_ledger(ledger, before).launches:
            counted.add(name)
            with Path(os.environ[VARIABLE], f"{os.getpid()}.launched").open("a") as file:
                print(name, file=file)
        return result

    return __call__


def _names(folder: Path, suffix: str) -> set[str]:
    return {name.partition(".")[0] for file in folder.glob(f"*.{suffix}") for name in file.read_text().split()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--board", default="h100")
    parser.add_argument("--out", type=Path, default=Path("gpuconform-report/op-coverage"))
    given, options = parser.parse_known_args()
    notes = given.out.absolute() / "ops"
    notes.mkdir(parents=True, exist_ok=True)
    for stale in notes.iterdir():
        stale.unlink()
    run = ["run", "--level=full", f"--target=sim:{given.board}", f"--out={given.out}", "-p", __spec__.name]
    env = os.environ | {VARIABLE: str(notes), "PYTHONPATH": str(Path(__file__).parents[1])}
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pytest_gpuconform", *run, "--trial-budget=0", *options], env=env)
    minutes = (time.perf_counter() - began) / 60
    launched, left = _names(notes, "launched"), _names(notes, "known") - _names(notes, "launched")
    print(f"\nLaunched: {' '.join(sorted(launched))}")
    for pattern, reason in REASONS.items():
        named = {name for name in left if re.search(pattern, name)}
        left -= named
        print(f"\nNot launched, {reason} ({len(named)}): {' '.join(sorted(named))}")
    checks = len(json.loads((given.out / "results.json").read_bytes())["checks"])
    print(f"\n{len(launched)} ops launched (aim: {AIM_OPS}); {checks} checks in {minutes:.0f} min (aim: {AIM_MINUTES})")
    return int(len(launched) < AIM_OPS or minutes > AIM_MINUTES)


if __name__ == "__main__":
    sys.exit(main())
