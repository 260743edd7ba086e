import re
import sys

import pytest

from tests.stacks import ROOT, conform, run_uv

EXAMPLE = ROOT / "docs/examples/acme"


def test_the_docs_show_the_example_as_it_is():
    files = [path.read_text() for path in EXAMPLE.rglob("*") if path.suffix in (".py", ".toml")]
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/reference/extending.md").read_text(), re.DOTALL)
    assert [any(block in text for text in files) for block in blocks] == [True] * 3


@pytest.mark.wheels
def test_a_vendors_board_and_check_run_without_a_fork(tmp_path):
    run_uv("pip", "install", "--python", sys.executable, "--target", tmp_path / "site", EXAMPLE)
    targets = ("--gpuconform-target=cpu", "--gpuconform-target=sim:acme1")
    run = conform(sys.executable, tmp_path, *targets, "-kround_trip", env={"PYTHONPATH": tmp_path / "site"})
    assert [target["sm"] for target in run.results["targets"]] == [None, 107]
    assert [(check["id"], check["outcome"]) for check in run.results["checks"]] == [
        (f"acme/test_copies.py::test_round_trip[n{n}]", outcome)
        for outcome in ("passed", "simulated")
        for n in (1024, 1 << 20)
    ]
