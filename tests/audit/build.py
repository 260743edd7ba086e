"""Tiny ELF files, fatbins and wheels, laid out as the toolchain lays out real ones."""

import json
import struct
import zipfile

import lz4.block
import zstandard

from pytest_gpuconform.cli import main

BODY, STUB = 4096, 256

RMS_NORM = "_ZN4vllm15rms_norm_kernelIfEEvPT_"
SMALL_OPS = [
    RMS_NORM,
    "_ZN4vllm18act_and_mul_kernelIfXadL_ZNS_11silu_kernelIfEEEEEvPT_",
    "_ZN4vllm23rotary_embedding_kernelIfLb1EEEvPKl",
    "_ZN4vllm30reshape_and_cache_flash_kernelIffEEvPKT_",
    "_ZN4vllm3moe10topkGatingILi8EEEvPKf",
]
FA2 = "_ZN5flash16flash_fwd_kernelI23Flash_fwd_kernel_traitsEEv"
MARLIN = "_ZN6marlin6MarlinILl1125899906910725ELl1ELl2ELl3ELi256ELi1ELi8ELi8ELb0ELi4ELi2ELb0EEEv"
MARLIN_MOE = MARLIN.replace("_ZN6marlin", "_ZN16marlin_moe_wna16")
INT8_SM80 = "_ZN7cutlass7Kernel2IN4vllm19enable_sm80_to_sm89IaEEEEv"
INT8_SM89 = "_ZN7cutlass7Kernel2IN4vllm19enable_sm89_to_sm90IaEEEEv"
FP8_SM89 = "_ZN7cutlass7Kernel2IN4vllm19enable_sm89_to_sm90INS_12float_e4m3_tEEEEEv"
BLOCKWISE_SM100 = "_ZN4vllm29cutlass_3x_gemm_fp8_blockwiseI41KernelTmaWarpSpecializedBlockwise1SmSm100E"
BLOCKWISE_SM120 = "_ZN4vllm29cutlass_3x_gemm_fp8_blockwiseI18KernelScheduleAutoE"

_TABLE_NAMES = b"\0.shstrtab\0.strtab\0.symtab\0"
_FLAGS = {"": 0, "a": 0x100000, "f": 0x200000, "none": 0, "lz4": 0x2000, "zstd": 0x8000}


def elf(sections, *, machine=62, more_names=b""):
    """`sections` are (name, type, contents, link). Section names come first, as section 1, and their table last."""
    names = _TABLE_NAMES + b"".join(name + b"\0" for name, *_ in sections if name not in _TABLE_NAMES) + more_names
    body, table = b"", bytes(64)
    for name, kind, contents, link in [(b".shstrtab", 3, names, 0), *sections]:
        body += bytes(-len(body) % 8 if kind != 3 else 0)
        table += struct.pack("<II16xQQI20x", names.index(name + b"\0"), kind, 64 + len(body), len(contents), link)
        body += contents
    header = struct.pack("<4sBB12xH20xQ10xHHH", b"\x7fELF", 2, 1, machine, 64 + len(body), 64, len(sections) + 2, 1)
    return header + body + table


def cubin(kernels, *, size=BODY, code=b"\xff"):
    strings, symbols = _TABLE_NAMES + b"helper\0", bytes(24)
    symbols += struct.pack("<IBBHQQ", len(_TABLE_NAMES), 0x12, 0, 4, 0, BODY)  # A function that is no kernel.
    for name in kernels:
        symbols += struct.pack("<IBBHQQ", len(strings), 0x12, 0x10, 4, 0, size)
        strings += name.encode() + b"\0"
    sections = [(b".strtab", 3, strings, 0), (b".symtab", 2, symbols, 2), (b".text", 1, code, 0)]
    return elf(sections, machine=190, more_names=b"".join(f".nv.constant0.{name}\0".encode() for name in kernels))


def ptx(kernels, *, size=BODY):
    body = "st.global.f32 [%rd1], %f1;\n" if size > STUB else "trap;\n"
    return (".version 8.0\n" + "".join(f".visible .entry {name}()\n{{\n{body}}}\n" for name in kernels)).encode()


def image(target, kernels=(RMS_NORM,), *, size=BODY, isa=(8, 0), compression="zstd", payload=None, declared=None):
    """One fatbin entry for a target such as "sm_90a" or "compute_80"."""
    kind, _, arch = target.partition("_")
    if payload is None:
        payload = (cubin if kind == "sm" else ptx)(kernels, size=size)
    packed = {
        "none": payload,
        "lz4": lz4.block.compress(payload, store_size=False),
        "zstd": zstandard.compress(payload),
    }[compression]
    padded = packed + bytes(-len(packed) % 8)
    flags = _FLAGS[arch.lstrip("0123456789")] | _FLAGS[compression]
    sizes = (0, 0) if compression == "none" else (len(packed), declared or len(payload))
    fields = 1 + (kind == "sm"), 64, len(padded), sizes[0], isa[1], isa[0], int(arch.rstrip("af")), flags, sizes[1]
    return struct.pack("<H2xIQI4xHHI8xQ8xQ", *fields) + padded


def fatbin(*images):
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, sum(map(len, images))) + b"".join(images)


def module(targets, kernels=(RMS_NORM,), **options):
    return fatbin(*(image(target, kernels, **options) for target in targets.split()))


def library(*fatbins, cuda=12, machine=62):
    dynamic = [(b".dynstr", 3, b"\0libcudart.so.%d\0" % cuda, 0), (b".dynamic", 6, struct.pack("<qQ16x", 1, 1), 2)]
    return elf(dynamic + [(b".nv_fatbin", 1, b"".join(fatbins), 0)] * bool(fatbins), machine=machine)


def ampere_build(*more, small_ops="sm_80", **options):
    """A vLLM library with every family that an A100 can use."""
    return library(
        module(small_ops, SMALL_OPS),
        module("sm_80 compute_80", [FA2, MARLIN, MARLIN_MOE], isa=(8, 8)),
        module("sm_80", [INT8_SM80]),
        *more,
        **options,
    )


def wheel(folder, members, *, name="vllm", version="1.0"):
    """`members` maps paths to contents; plain bytes are vLLM's main library."""
    if isinstance(members, bytes):
        members = {"vllm/_C.abi3.so": members}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-manylinux_2_28_x86_64.whl"
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Dist: torch==2.9.1\n",
        "WHEEL": "Wheel-Version: 1.0\nTag: py3-none-manylinux_2_28_x86_64\n",
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, contents in members.items():
            archive.writestr(member, contents)
        for member, text in metadata.items():
            archive.writestr(f"{name}-{version}.dist-info/{member}", text)
    return path


def tree(root, files):
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents)
    return root


class Audited:
    """The JSON of one `gpuconform audit`, and its exit status."""

    def __init__(self, status, text):
        self.status, self.json = status, json.loads(text)

    def cell(self, family, board, **fields):
        wanted = {"family": family, "board": board, **fields}.items()
        (found,) = (verdict for verdict in self.json["verdicts"] if wanted <= verdict.items())
        return found

    def word(self, family, board, **fields):
        return self.cell(family, board, **fields)["verdict"]

    @property
    def skipped(self):
        return {entry["path"]: entry["reason"] for entry in self.json["skipped"]}


class Command:
    """`gpuconform audit` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *arguments):
        status = main(["audit", *map(str, arguments)])
        return status, *self._capsys.readouterr()

    def __call__(self, *sources, boards="a100"):
        status, out, _ = self.run(*sources, "--board", boards, "--json")
        return Audited(status, out)

    def error(self, *arguments):
        status, out, err = self.run(*arguments)
        assert (status, out) == (2, "")
        return err.splitlines()[-1]
