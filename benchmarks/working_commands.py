"""Whether the commands that a preflight finds also start as a plain `vllm serve`, on the same virtual board.

Usage: python -m benchmarks.working_commands [TEXT]...

Run it from a checkout, in an environment with vLLM 0.35.0. With TEXT, only the cases that hold one.
Exits 1 if a case does not fail, or if its working command does not start.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import preflight_speed, run_speed
from tests.preflight.models import saved

CASES = (
    "rtx5090@580 dense",
    "rtx5090@580 dense --attention-backend FLASH_ATTN --max-num-seqs 64",
    "a100 dense --kv-cache-dtype fp8 --attention-backend FLASH_ATTN",
    "a100 block-fp8-experts --moe-backend deep_gemm",
    "a100 dense --max-model-len 8192",
    "t4 dense --dtype bfloat16",
    "t4 dense --attention-backend FLASH_ATTN",
    "l4 deep",
    "l4 block-fp8 --linear-backend deep_gemm",
    "l4 dense --disable-log-requests --attention-backend FLASHMLA",
    "h100 dense --block-size 24",
)
# The configs have no weights or tokenizer, and the preflight is of the quick level.
PLAIN = "--load-format dummy --skip-tokenizer-init --enforce-eager --uds server.sock"
READY = "Application startup complete"
LIMIT_SECONDS = 900


def starts(command: str, board: str, folder: Path) -> bool:
    variables = os.environ | run_speed.on_board(sys.executable, board)
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
    (folder / "server.sock").unlink(missing_ok=True)
    line = ["timeout", str(LIMIT_SECONDS), "env", *shlex.split(f"{command} {PLAIN}")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    log = []
    with subprocess.Popen(line, cwd=folder, env=variables, text=True, start_new_session=True, **pipes) as server:
        try:
            for said in server.stdout or ():
                if READY in said:
                    return True
                log.append(said)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    sys.stderr.writelines(log)
    return False


def holds(case: str, folder: Path) -> bool:
    board, model, *flags = case.split()
    saved(folder, model)
    done = subprocess.run(preflight_speed.preflight(board, model, *flags), cwd=folder, stdout=subprocess.PIPE)
    [answer] = json.loads(done.stdout)["answers"]
    if answer["answer"] != "fails":
        print(f"{case}: NOT A FAILURE: {answer['summary']}", flush=True)
        return False
    command = answer["working_command"]
    sound = not command or starts(command, board, folder)
    outcome = f"`{command}` {'starts' if sound else 'DOES NOT START'}" if command else "nothing worked"
    print(f"{case}: {answer['finding']['code']}; after {len(answer['trials'])} trials, {outcome}", flush=True)
    return sound


def main() -> int:
    chosen = [case for case in CASES if any(text in case for text in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [holds(case, Path(folder)) for case in chosen]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
