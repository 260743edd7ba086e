import os
import random
import struct
import sys
import tempfile
import zipfile

import pytest

from pytest_gpuconform.audit import describe_gap, folders, installed, installed_arch_lists
from pytest_gpuconform.audit import wheel as wheel_reader
from tests.audit import build
from tests.audit.build import library, module, tree, wheel

SITE = "usr/lib/python3/site-packages"
TORCH = library(module("sm_80"))


def stack(site=SITE, version="1.0", vllm=None):
    return {
        f"{site}/vllm/__init__.py": b"raise SystemExit('imported')",
        f"{site}/vllm/_C.abi3.so": vllm or build.ampere_build(),
        f"{site}/vllm-{version}.dist-info/METADATA": b"",
        f"{site}/torch/__init__.py": b"raise SystemExit('imported')",
        f"{site}/torch/lib/libtorch_cuda.so": TORCH,
    }


def paths(found):
    return [entry["path"] for entry in found.json["libraries"]]


@pytest.fixture
def install(tmp_path, monkeypatch, audit):
    """Makes a tree this interpreter's only torch and vLLM."""

    def forget():
        installed._installed_stack.cache_clear()
        installed._vllm_targets.cache_clear()

    def put(files):
        tree(tmp_path, files)
        monkeypatch.setattr(
            sys, "path", [str(tmp_path / SITE), *(entry for entry in sys.path if "-packages" not in entry)]
        )
        for name in ("torch", "vllm"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        forget()

    audit.run("--help")  # Imports the command while its dependencies can still be found.
    yield put
    forget()


def test_the_default_is_the_installed_environment(audit, install):
    install({**stack(), f"{SITE}/nvidia/cublas/lib/libcublas.so.12": library(module("sm_90"))})
    found = audit()
    assert [found.word(family, "a100") for family in ("torch", "rms_norm", "libcublas")] == [
        "native",
        "native",
        "missing",
    ]
    assert (found.status, found.json["sources"][0]["label"]) == (0, "vllm 1.0")


def test_an_environment_without_the_stack_is_one_line(audit, install):
    install({f"{SITE}/other/x.py": b""})
    assert "neither torch nor vLLM" in audit.error()
    assert (installed_arch_lists(), describe_gap(None, 80, None)) == ({}, [])


def test_a_run_is_told_the_library_the_family_and_the_code(install):
    install(stack(vllm=build.ampere_build(module("sm_52 compute_52", []), small_ops="sm_87 sm_90")))
    assert installed_arch_lists() == {"vllm": ["sm_80", "sm_87", "sm_90", "compute_80"]}
    (line,) = describe_gap("rms_norm", 80, (12, 9))
    assert line.startswith("static audit: rms_norm in vllm/_C.abi3.so has sm_87 sm_90; this board needs sm_80")
    assert len(describe_gap(None, 80, None)) == 4
    assert describe_gap("marlin", 80, None) == describe_gap("no-such-family", 80, None) == []
    assert "CUDA 12.9" in describe_gap("fa2_fwd", 120, (12, 8))[0]


def test_a_damaged_install_does_not_break_a_run(install):
    install(stack(vllm=b"\x7fELF"))
    assert installed_arch_lists() == {}
    assert "could not be read" in describe_gap("rms_norm", 80, None)[0]


def test_an_unpacked_image(audit, tmp_path):
    outside = tree(tmp_path / "host", {"libhost.so": TORCH})
    image = tree(
        tmp_path / "image", {**stack(), "usr/local/cuda/libnccl.so.2.1": TORCH, "usr/lib/libc.so": b"/* ld */"}
    )
    (image / "usr/local/cuda/libnccl.so.2").symlink_to("libnccl.so.2.1")
    (image / "usr/host").symlink_to(outside)
    (image / SITE / "loop").symlink_to(image / SITE)
    os.mkfifo(image / "usr/lib/libpipe.so")
    found = audit(image)
    assert paths(found) == ["torch/lib/libtorch_cuda.so", "usr/local/cuda/libnccl.so.2.1", "vllm/_C.abi3.so"]
    assert (found.word("libnccl", "a100"), found.status) == ("native", 0)


def test_two_environments_in_one_image_do_not_cover_for_each_other(audit, tmp_path):
    broken = stack("opt/venv/site-packages", "2.0", build.ampere_build(small_ops="sm_90"))
    found = audit(tree(tmp_path, stack() | broken))
    assert [found.word("rms_norm", "a100", source=f"vllm {each}") for each in ("1.0", "2.0")] == ["native", "missing"]


@pytest.mark.parametrize("part", [".", "app", "app/vllm", "app/vllm/_C.abi3.so"])
def test_any_level_of_an_unpacked_wheel(audit, tmp_path, part):
    found = audit(tree(tmp_path, stack("app")) / part)
    assert "vllm/_C.abi3.so" in paths(found)
    assert (found.word("rms_norm", "a100"), found.status) == ("native", 0)


def test_a_linked_package_is_followed(audit, tmp_path):
    tree(tmp_path / "store", stack("."))
    (tmp_path / "env").mkdir()
    (tmp_path / "env/vllm").symlink_to(tmp_path / "store/vllm")
    assert paths(audit(tmp_path / "env")) == ["vllm/_C.abi3.so"]


def test_a_folder_of_wheels(audit, tmp_path):
    for version in ("1.0", "2.0"):
        wheel(tmp_path, build.ampere_build(), version=version)
    assert [source["label"] for source in audit(tmp_path).json["sources"]] == ["vllm 1.0", "vllm 2.0"]


@pytest.mark.parametrize(
    ("members", "kind", "words"),
    [
        ({"vllm/_C.abi3.so": library()}, "cpu-only", "CPU-only"),
        ({"vllm/__init__.py": b""}, "cpu-only", "CPU-only"),
        ({"vllm/_C.abi3.so": build.elf([(b".hip_fatbin", 1, b"x", 0)])}, "rocm", "ROCm"),
    ],
)
def test_a_build_without_cuda_is_reported_as_that(audit, tmp_path, members, kind, words):
    path = wheel(tmp_path, members)
    status, out, _ = audit.run(path)
    assert (status, audit(path).json["sources"][0]["build"]) == (1, kind)
    assert words in out.splitlines()[-1]


@pytest.mark.parametrize("make", [wheel, tree])
@pytest.mark.parametrize("damaged", [b"", b"text", TORCH[:200], library(module("sm_80")[:-9])], ids=len)
def test_a_damaged_library_is_named_and_the_audit_is_incomplete(audit, tmp_path, make, damaged):
    found = audit(make(tmp_path, {"vllm/_C.abi3.so": build.ampere_build(), "vllm/_more_C.abi3.so": damaged}))
    assert list(found.skipped) == ["vllm/_more_C.abi3.so"]
    assert (found.status, found.json["status"], found.word("rms_norm", "a100")) == (1, "incomplete", "native")


def test_a_corrupt_wheel_is_an_error_or_incomplete_unless_the_damage_is_harmless(audit, tmp_path):
    path = wheel(tmp_path, {"vllm/_C.abi3.so": build.ampere_build(), "vllm/envs.py": b"A = 1\n" * 99})
    whole, expected, seeded = path.read_bytes(), audit(path).json, random.Random(0)
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        assert "not a readable wheel" in audit.error(path)
    for offset in seeded.sample(range(len(whole)), 150):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ seeded.randrange(1, 256)]) + whole[offset + 1 :])
        status, out, _ = audit.run(path, "--board", "a100", "--json")
        assert status or build.Audited(status, out).json["verdicts"] == expected["verdicts"]


@pytest.mark.parametrize(("declared", "words"), [(0xF0000000, "times its compressed size"), (100, "corrupt")])
def test_a_member_that_lies_about_its_size_is_skipped(audit, tmp_path, declared, words):
    path = wheel(tmp_path, build.ampere_build())
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, declared)
    path.write_bytes(data)
    assert words in audit(path).skipped["vllm/_C.abi3.so"]


def test_a_compression_method_without_a_bound_is_refused(audit, tmp_path):
    path = wheel(tmp_path, build.ampere_build())
    with zipfile.ZipFile(path, "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("vllm/more.so", TORCH)
    assert "other than deflate" in audit(path).skipped["vllm/more.so"]


def test_member_names_never_reach_the_disk(audit, tmp_path, monkeypatch):
    scratch = tree(tmp_path / "scratch/inner", {"kept": b""})
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    path = wheel(tmp_path, {"../up.so": TORCH, f"{tmp_path}/absolute.so": TORCH})
    before = set(tmp_path.rglob("*"))
    assert len(paths(audit(path))) == 2
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.whl"], "absent.whl: No such file"),
        (["vllm>=0.16"], "name one release"),
        (["empty"], "no shared library and no wheel"),
        (["notes.txt"], "not a readable wheel"),
        (["pipe"], "not a regular file"),
        (["empty", "--board", "z80"], "unknown board"),
        (["empty", "--board", "a100@new"], "expected a CUDA version"),
        (["empty", "--platform", "riscv"], "unknown platform"),
        (["empty", "--out", "notes.txt"], "not a directory"),
    ],
)
def test_bad_input_is_one_line(audit, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tree(tmp_path, {"notes.txt": b"text", "empty/x": b""}))
    os.mkfifo("pipe")
    assert words in audit.error(*arguments)


@pytest.mark.parametrize(("make", "reader"), [(wheel, wheel_reader), (tree, folders)])
def test_the_cache_serves_a_repeat_and_notices_a_change(audit, tmp_path, monkeypatch, make, reader):
    source = make(tmp_path, {"vllm/_C.abi3.so": build.ampere_build()})
    first = audit(source).json
    with monkeypatch.context() as patch:
        patch.delattr(reader, "read_code")
        assert audit(source).json == first
    make(tmp_path, {"vllm/_C.abi3.so": build.ampere_build(small_ops="sm_90 sm_100")})
    assert audit(source).word("rms_norm", "a100") == "missing"


def test_a_damaged_or_unusable_cache_changes_nothing(audit, tmp_path, monkeypatch):
    path, cache = wheel(tmp_path, build.ampere_build()), tmp_path / "cache"
    monkeypatch.setenv("GPUCONFORM_CACHE", str(cache))
    first = audit(path).json
    (entry,) = (cache / "audit").iterdir()
    entry.write_bytes(entry.read_bytes()[:60])
    assert audit(path).json == first
    monkeypatch.setenv("GPUCONFORM_CACHE", str(entry))
    assert audit(path).json == first


@pytest.fixture
def local_index(tmp_path, monkeypatch):
    """pip settings that allow nothing but one folder."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    settings = {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(tmp_path)}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    return tmp_path


def test_a_release_is_fetched_through_pip_settings_once(audit, local_index):
    published = wheel(local_index, build.ampere_build(machine=183))
    published = published.rename(str(published).replace("x86_64", "aarch64"))
    status, out, err = audit.run("vllm==1.0", "--platform", "aarch64", "--board", "a100", "--json")
    assert (status, build.Audited(status, out).json["sources"][0]["machine"]) == (0, "aarch64")
    assert "fetching vllm==1.0 for aarch64" in err
    published.unlink()
    assert audit.run("vllm==1.0", "--platform", "linux/arm64", "--board", "a100", "--json") == (0, out, "")


def test_a_release_that_does_not_exist_is_one_line(audit, local_index):
    assert "cannot fetch vllm==9.9 for x86_64: No matching" in audit.error("vllm==9.9", "--platform", "x86_64")
