"""Releases for either architecture, from a folder of tiny wheels in place of the package index."""

import json
import os
import shutil
import subprocess
import zipfile
from types import SimpleNamespace

import pytest

from pytest_gpuconform.cli import main
from pytest_gpuconform.environments import machines, store, venvs
from pytest_gpuconform.environments.releases import parse_releases
from tests.environments.builders import gpuconform, needs
from tests.stacks import NEWEST, python_of

on_x86 = pytest.mark.skipif(machines.HOST != "x86_64", reason="needs an x86_64 host")
UNDER_QEMU = """
import json, os, platform, subprocess, sys, vllm
def output(*command, **variables):
    return subprocess.check_output(command, env=os.environ | variables, stderr=subprocess.STDOUT, text=True)
open("a.c", "w").write("int answer(void) { return 42; }")
output("gcc", "-shared", "-o", "a.so", "a.c")
preloading = {"LD_PRELOAD": os.path.abspath("a.so")}
print(json.dumps([
    platform.machine(),
    os.environ["GPUCONFORM_EMULATED"],
    output(sys.executable, "-c", "import ctypes; print(ctypes.CDLL(None).answer())", **preloading),
    output("gcc", "-fsyntax-only", "a.c", **preloading),
    output(vllm.__path__[0] + "/tool", "two words"),
    "CPU implementer" in open("/proc/cpuinfo").read(),
]))
"""


@pytest.fixture
def publish(tmp_path, monkeypatch, own_cache):
    folder = tmp_path / "index"
    folder.mkdir()
    (tmp_path / "uv.toml").write_text(f'no-index = true\nfind-links = ["{folder}"]\n')
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.chdir(tmp_path)

    def add(name, version, machine, requires="", files=()):
        tag, info = f"py3-none-manylinux_2_28_{machine}", f"{name}-{version}.dist-info"
        with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
            requirement = f"Requires-Dist: {requires}\n" * bool(requires)
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirement}"
            )
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
            wheel.writestr(f"{info}/RECORD", "")
            for file in files:
                wheel.write(file, f"{name}/{file}")
        return wheel.filename

    return add


@on_x86
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --vllm 1.0 --platform arm64", "no CUDA build of torch 2.9 for aarch64, which vLLM 1.0 needs: read its"),
        (
            "run --vllm 2.0 --platform aarch64",
            "needs qemu-aarch64, which is not on PATH: install the package qemu-user",
        ),
        ("run --vllm 2.0 --platform aarch64 --target cuda:0", "cannot use this host's GPUs"),
        ("run --vllm index/vllm-2.0-py3-none-manylinux_2_28_aarch64.whl --platform amd64", "is for aarch64"),
        ("run --vllm 2.0", "vllm"),
        ("run --vllm 1.0..2.0 --platform aarch64", "is a range"),
        ("run --vllm 2.0 --target sim:gb11", "unknown board"),
        ("run --vllm 2.0 --image acme/vllm", "not both"),
        ("run --platform riscv", "unknown platform"),
        ("run --env =1", "not the name of a variable"),
        ("qualify --vllm 2.0 --platform aarch64", "only real GPUs can qualify"),
        ("track 1.0 --platform aarch64", "1.0 did not run: the package index has no CUDA build"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_installed(arguments, cause, publish, monkeypatch, capsys):
    publish("torch", "2.9", "aarch64")
    publish("vllm", "1.0", "aarch64", "torch")
    publish("vllm", "2.0", "aarch64")
    monkeypatch.setenv("PATH", "")
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert store.entries() == []


def test_disk_space_is_checked_before_a_release_is_fetched(publish, monkeypatch, capsys):
    publish("torch", "2.9+cu130", machines.HOST)
    publish("vllm", "1.0", machines.HOST, "torch")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    real = venvs.run_uv

    def without_cache(*arguments, **options):
        if "--offline" in arguments:
            raise venvs.InstallError("error: not found in the cache")
        return real(*arguments, **options)

    monkeypatch.setattr(venvs, "run_uv", without_cache)
    assert main(["run", "--vllm", "1.0"]) == 2
    assert "vLLM 1.0 needs about" in capsys.readouterr().err
    assert store.entries() == []


def test_a_release_whose_making_was_cut_off_is_made_again(publish):
    publish("vllm", "1.0", machines.HOST)
    (release,) = parse_releases(["1.0"])
    python = venvs.install(release, newest_dependencies=False, say=print)
    (python.parents[1] / ".finished").unlink()
    python.unlink()
    assert [entry.label for entry in store.entries()] == [None]
    assert venvs.install(release, newest_dependencies=False, say=print).exists()
    assert main(["stacks", "--remove", "1.0"]) == 0
    assert not python.parents[1].exists()


@pytest.mark.wheels
@on_x86
@needs("micromamba", "aarch64-linux-gnu-gcc", "qemu-aarch64-static")
def test_an_aarch64_wheel_gets_a_python_that_starts_itself_its_tools_and_a_compiler(publish, tmp_path):
    (tmp_path / "__init__.py").touch()
    source = "#include <stdio.h>\nint main(int n, char **words) { return !puts(words[1]); }"
    subprocess.run(["aarch64-linux-gnu-gcc", "-xc", "-", "-o", "tool"], input=source, text=True, check=True)
    (release,) = parse_releases([publish("vllm", "2.0", "aarch64", files=["__init__.py", "tool"])])
    python = venvs.install(release, newest_dependencies=False, say=print)
    printed = subprocess.check_output([python, "-c", UNDER_QEMU], env={"PATH": f"{python.parent}:{os.defpath}"})
    assert json.loads(printed) == ["aarch64", "1", "42\n", "", "two words\n", True]


@pytest.mark.wheels
def test_a_run_in_another_stack_keeps_the_users_folder_but_not_its_modules(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('shadowed')")
    options = "--target=sim:h100", "--out=here/report", "--env=CUDA_MODULE_LOADING=LAZY"
    run = gpuconform(tmp_path, "run", "--vllm", python_of(NEWEST), *options, "suites/test_01_tensor.py::test_zeros")
    assert run.status == 0, run.output
    (target,) = json.loads((tmp_path / "here/report/results.json").read_text())["targets"]
    assert (target["stack"]["versions"]["vllm"], target["stack"]["env"]["CUDA_MODULE_LOADING"]) == (NEWEST, "LAZY")
