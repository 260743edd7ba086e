"""A few cases of each check function. All cases would take the CPU hours, and would run no more of our code."""

import math
import re
import subprocess
import sys

from tests.stacks import user_environment

_MOST_CASES = 6
_SIZE = re.compile(r"(?!(?:fp|bf|int|fa|gptq|nvfp|mxfp)\d)[a-z_]+(\d+)")


def check_ids(folder, *options):
    """Those of the full level, by function."""
    command = [sys.executable, "-m", "pytest", "--gpuconform", "--gpuconform-target=cpu", "--gpuconform-level=full"]
    listing = subprocess.check_output([*command, "--collect-only", "-q", *options], cwd=folder, env=user_environment())
    functions = {}
    for function, case in re.findall(r"^(suites/\S+?)\[(\S*?)-?cpu\]$", listing.decode(), re.MULTILINE):
        functions.setdefault(function, []).append(f"{function}[{case}]" if case else function)
    return functions


def starts_an_engine(check):
    return check.startswith(("suites/test_08_", "suites/test_09_"))


def smallest_of_each_kind(cases):
    """The smallest case, and each next one that has a word, such as a dtype, which none before it had."""
    chosen, seen = [], set()
    for case in sorted(cases, key=_size):
        words = {word for word in _words(case) if not _SIZE.fullmatch(word)}
        if not chosen or not words <= seen:
            chosen.append(case)
            seen |= words
    return chosen[:_MOST_CASES]


def _words(case):
    return case.partition("[")[2].removesuffix("]").split("-")


def _size(case):
    return math.prod(max(int(found[1]), 1) for word in _words(case) if (found := _SIZE.fullmatch(word)))
