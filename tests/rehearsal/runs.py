"""For tests: commands on rehearsed GPUs."""

import json
import subprocess
import sys

from pytest_gpuconform.models import tiny
from tests.stacks import ROOT, Run, user_environment

SUITE = ["pytest", "--gpuconform", "--gpuconform-target=cuda:0", "--gpuconform-trial-budget=0"]


def rehearse(folder, *command, python=sys.executable, env=None, **options):
    """`options` are those of scripts/rehearse."""
    flags = [f"--{name}={value}" for name, value in options.items()]
    line = [ROOT / "scripts/rehearse", *flags, "--", *command]
    variables = user_environment(PYTHON=python, **(env or {}))
    done = subprocess.run(line, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return Run(done.returncode, done.stdout, folder)


def endings(run):
    """How each check ended, by its id. A pass is stored as `simulated`, and one that compared nothing cannot occur."""
    return {check["id"]: "passed" if check["outcome"] == "simulated" else check["outcome"] for check in run.checks()}


def troubles(run):
    return {check["id"]: check["reason"] for check in run.checks() if check["outcome"] != "simulated"}


def small_model(folder, variant="dense"):
    """A folder with only a config.json, as `--gpuconform-model` takes it."""
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(tiny.config(variant)))
    return model
