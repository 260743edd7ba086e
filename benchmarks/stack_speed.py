"""What a warm quick run costs under qemu and in an image, against the same run in this environment.

Usage: python -m benchmarks.stack_speed [--only qemu|image] [--image IMAGE] [--rounds N] [--warm]

Run it on x86_64, in an environment with vLLM. The first run under qemu installs that release for aarch64 (9 GB).
Without IMAGE the image is this machine's own root, so that both sides load the same files.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata

AIMS = {"qemu": 8.0, "image": 1.5}


def timed(options: list[str], folder: str) -> tuple[float, float]:
    """Seconds on the clock and of CPU. The second misses what ends with an image's process namespace."""
    command = [sys.executable, "-m", "pytest_gpuconform", "run", "--level=quick", "--target=sim:gb10", *options]
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr}{' '.join(command)} was not clean")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=AIMS)
    parser.add_argument("--image")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="the caches are warm already")
    given = parser.parse_args()
    own_root = ["--image=/", f"--env=PATH={os.path.dirname(sys.executable)}:{os.defpath}"]
    others = {
        "qemu": [f"--vllm={metadata.version('vllm')}", "--platform=aarch64"],
        "image": [f"--image={os.path.abspath(given.image) if os.path.exists(given.image) else given.image}"]
        if given.image
        else own_root,
    }
    stacks = {"native": [], **{name: options for name, options in others.items() if given.only in (None, name)}}
    with tempfile.TemporaryDirectory() as folder:
        count = given.rounds + (not given.warm)
        rounds = [{name: timed(options, folder) for name, options in stacks.items()} for _ in range(count)]
    kept = rounds[-given.rounds :]
    medians = {name: [statistics.median(each[name][n] for each in kept) for n in (0, 1)] for name in stacks}
    clock, cpu = medians.pop("native")
    print(f"native: {clock:.1f} s ({cpu:.1f} s of CPU)")
    for name, (seconds, used) in medians.items():
        print(f"{name}: {seconds:.1f} s ({used:.1f} s of CPU), {seconds / clock:.2f} times; the aim is {AIMS[name]}")
    return int(any(seconds / clock > AIMS[name] for name, (seconds, _) in medians.items()))


if __name__ == "__main__":
    sys.exit(main())
