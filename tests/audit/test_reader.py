import contextlib
import random
import struct
import tempfile
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpuconform.audit import fatbin
from pytest_gpuconform.audit.kernels import KernelReader
from pytest_gpuconform.audit.library import read_code
from pytest_gpuconform.audit.region import Malformed, Region
from tests.audit import build

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
COMPRESSIONS = ("none", "lz4", "zstd")
SAMPLE = build.library(*(build.module("sm_80 sm_90a compute_75", compression=each) for each in COMPRESSIONS))
LARGE_CODE = random.Random(0).randbytes(1 << 20)

targets = st.builds(
    "{}_{}{}".format, st.sampled_from(["sm", "compute"]), st.integers(50, 130), st.sampled_from(["", "a", "f"])
)
names = st.lists(st.text("abcXYZ_019", min_size=1, max_size=40), min_size=1, max_size=4, unique=True)
images = st.tuples(targets, names, st.sampled_from(COMPRESSIONS), st.sampled_from([build.STUB, build.BODY]))


def code_of(data, name_kernels=True):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        return read_code(file, name_kernels=name_kernels)


def kernels_of(*entries):
    (module,) = fatbin.modules(Region.of_bytes(build.fatbin(*entries)))
    return {str(image): kernels for image, kernels in KernelReader().read(module)}


@seeded
@given(st.lists(st.lists(targets, max_size=4), min_size=1, max_size=4), st.sampled_from([0, 8, 64]), st.booleans())
def test_every_image_is_counted_under_its_target(modules, padding, name_kernels):
    data = build.library(*(build.module(" ".join(module)) + bytes(padding) for module in modules))
    counted = {str(image): count for image, count in code_of(data, name_kernels).images}
    assert counted == Counter(target for module in modules for target in module)


@seeded
@given(images)
def test_kernels_and_stubs_are_read_back(image):
    target, kernels, compression, size = image
    found = kernels_of(build.image(target, kernels, size=size, compression=compression))
    assert found == {target: {name.encode(): size == build.BODY for name in kernels}}


def test_a_library_cut_anywhere_is_malformed():
    for length in range(0, len(SAMPLE), 7):
        with pytest.raises(Malformed):
            code_of(SAMPLE[:length])


def test_a_fatbin_cut_anywhere_is_malformed():
    whole = build.module("sm_80 compute_80")
    for length in range(1, len(whole), 5):
        with pytest.raises(Malformed):
            code_of(build.library(whole[:length]))


@settings(seeded, max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(SAMPLE) - 1), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4))
def test_corruption_is_malformed_or_invents_no_image(edits):
    data = bytearray(SAMPLE)
    for offset, patch in edits:
        data[offset : offset + len(patch)] = patch
    with contextlib.suppress(Malformed):
        assert sum(count for _, count in code_of(data).images) <= 9


@pytest.mark.parametrize("name_kernels", [True, False])
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (build.image("sm_80", declared=1 << 40), "over the limit"),
        (build.image("sm_80", compression="lz4", declared=100 << 20), "corrupt"),
        (build.image("sm_80", compression="none", payload=b"not a cubin"), "corrupt"),
        (build.image("sm_80", declared=50), "not of the size"),
        (build.image("sm_80")[:68] + bytes([255]) * (len(build.image("sm_80")) - 68), "does not decompress"),
        (build.image("compute_80", payload=b"\x01\x02"), "not PTX"),
        (struct.pack("<H62x", 2), "header"),
    ],
    ids=["huge", "impossible-ratio", "no-elf", "understated", "garbled", "no-ptx", "zero-sizes"],
)
def test_a_bad_image_is_named(entry, message, name_kernels):
    with pytest.raises(Malformed, match=message):
        code_of(build.library(build.fatbin(entry)), name_kernels)


@pytest.mark.parametrize("declared", [4096, 1 << 30])
def test_a_bomb_is_not_inflated(declared):
    data = build.library(build.fatbin(build.image("sm_80", payload=bytes(64 << 20), declared=declared)))
    tracemalloc.start()
    try:
        with pytest.raises(Malformed):
            code_of(data)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_large_cubin_is_named_from_its_front_alone():
    cubin = build.cubin(["first", "second"], code=LARGE_CODE)
    without_section_table = cubin[:-320] + bytes(320)
    assert kernels_of(build.image("sm_80", payload=without_section_table))["sm_80"] == {b"first": True, b"second": True}


def test_a_large_cubin_with_an_unknown_front_is_read_whole():
    cubin = build.cubin(["first", "second"], code=LARGE_CODE).replace(b".nv.constant0.", b".nv.elsewhere.")
    assert kernels_of(build.image("sm_80", payload=cubin))["sm_80"] == {b"first": True, b"second": True}


def test_large_ptx_takes_its_kernels_from_the_cubin_of_the_same_target_only():
    text = build.ptx(["in_ptx"]) + b" " * (1 << 17)
    found = kernels_of(
        *(build.image(f"compute_{arch}", payload=text) for arch in (80, 90)), build.image("sm_80", ["k"])
    )
    assert (found["compute_80"], found["compute_90"]) == ({b"k": True}, {b"in_ptx": True})


@pytest.mark.parametrize(
    "data", [b"/* GNU ld script */\nGROUP ( libc.so.6 )", b"INPUT(-lfoo)", b"\x7fELF\x01\x01" + bytes(60)]
)
def test_files_that_cannot_hold_cuda_code_are_not_faults(data):
    assert code_of(data).images == []


def test_the_runtime_and_the_host_come_from_the_elf_file():
    code = code_of(build.library(build.module("sm_80"), cuda=13, machine=183))
    assert (code.cuda_major, code.machine) == (13, "aarch64")
