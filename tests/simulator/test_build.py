"""Finding what the library is built from, and building it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_gpuconform.errors import InputError
from pytest_gpuconform.simulator.build import build_library
from pytest_gpuconform.simulator.toolkit import find_compiler, find_toolkit, torch_cuda_major


@pytest.fixture
def site(tmp_path, monkeypatch, own_cache):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    return tmp_path


def install_torch(site, cuda):
    (site / "torch").mkdir()
    (site / "torch" / "__init__.py").write_text("raise SystemExit('must not be imported')")
    (site / "torch" / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {cuda!r}\nhip = '6.2'\n")


def install_headers(folder, version):
    folder.mkdir(parents=True)
    for name in ("cuda.h", "cudaTypedefs.h", "cuda_runtime_api.h", "driver_types.h"):
        (folder / name).write_text(f"#define CUDART_VERSION  {version}\n")
    return folder


def use_compiler(site, monkeypatch, script):
    compiler = site / "cc"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))


def test_the_cuda_release_is_read_without_importing_torch(site):
    install_torch(site, "12.8")
    assert torch_cuda_major() == 12


@pytest.mark.parametrize(("cuda", "cause"), [("", "not installed"), (None, "has no CUDA"), ("11.8", "not CUDA 11")])
def test_an_unsuitable_torch(site, cuda, cause):
    if cuda != "":
        install_torch(site, cuda)
    with pytest.raises(InputError, match=cause):
        torch_cuda_major()


def test_headers_come_from_the_matching_wheel_or_else_the_system(site, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(site / "toolkit"))
    system = install_headers(site / "toolkit" / "include", 41000)
    install_headers(site / "nvidia" / "cu40" / "include", 40000)
    assert find_toolkit(41).include == system
    assert install_headers(site / "nvidia" / "cu41" / "include", 41020) == find_toolkit(41).include
    with pytest.raises(InputError, match="headers of CUDA 42"):
        find_toolkit(42)


def test_no_compiler(site, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(site))
    with pytest.raises(InputError, match="needs a C compiler"):
        find_compiler()


def test_a_failed_build_gives_one_line_and_leaves_no_library(site, monkeypatch):
    install_headers(site / "nvidia" / "cu40" / "include", 40000)
    use_compiler(site, monkeypatch, "printf 'In file x\\nx.c:1: error: no stdio.h\\nmore\\n' >&2; exit 1")
    with pytest.raises(InputError, match=r"^the C compiler .*: x\.c:1: error: no stdio\.h \(see .*\.log\)$"):
        build_library(find_toolkit(40))
    assert not [path for path in (site / "cache" / "simulator").iterdir() if path.is_dir()]


def test_one_build_serves_all_callers_until_a_header_changes(site, monkeypatch):
    include, calls = install_headers(site / "nvidia" / "cu40" / "include", 40000), site / "calls"
    use_compiler(site, monkeypatch, f'echo "$@" >> {calls}; touch stubs.o libcuda.so.1')
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(build_library, [find_toolkit(40)] * 4))
    assert calls.read_text().count("-shared") == 1
    assert "-Werror" not in calls.read_text()
    (include / "cuda.h").write_text("/* a newer release */")
    assert build_library(find_toolkit(40)) != library
