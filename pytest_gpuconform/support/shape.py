"""What `support.json` holds, and the pages draw: features by releases, for every board and host."""

from datetime import date
from typing import Literal

from msgspec import Struct

from pytest_gpuconform.boards import Board
from pytest_gpuconform.index.recommendation import ON_GRACE

Status = Literal["no-gap-found", "gaps", "not-offered"]  # The last: vLLM offers nothing for it on this GPU.


class Row(Struct):
    id: str  # Its features, joined by commas; "dense" for none.
    title: str
    keywords: str = ""


ROWS = (
    Row("dense", "16-bit dense", "plain default fp16 llama qwen"),
    Row("bf16", "BF16", "bfloat16"),
    Row("fp8", "FP8", "w8a8 per-tensor per-channel cutlass"),
    Row("fp8-block", "Block FP8", "blockwise deepseek deepgemm cutlass"),
    Row("int8", "INT8", "w8a8 cutlass"),
    Row("awq", "AWQ", "int4 w4a16 marlin machete"),
    Row("gptq", "GPTQ", "int4 w4a16 marlin machete compressed-tensors"),
    Row("nvfp4", "NVFP4", "modelopt w4a4"),
    Row("mxfp4", "MXFP4", "gpt-oss marlin"),
    Row("moe", "Experts (MoE)", "mixture mixtral"),
    Row("fp8-block,moe", "Block-FP8 experts", "moe deepseek"),
    Row("gptq,moe", "AWQ and GPTQ experts", "moe int4 w4a16 marlin"),
    Row("nvfp4,moe", "NVFP4 experts", "moe modelopt"),
    Row("mla", "Latent attention (MLA)", "deepseek kimi"),
    Row("hybrid", "Hybrids", "mamba gdn gated delta linear attention nemotron"),
    Row("fp8-kv", "FP8 KV cache", "kv-cache-dtype"),
    Row("vision", "Vision", "multimodal vit image"),
)


class Seen(Struct, kw_only=True):
    """What one run says of a cell."""

    evidence: Literal["simulated", "measured"]
    status: Status
    driver_cuda: str | None
    level: str
    checks: int  # That ran without a fault.
    failures: list[str]


class Cell(Struct, kw_only=True, omit_defaults=True):
    status: Status | None  # By the wheels, with a driver of `min_cuda` or later. None for a build outside the index.
    gaps: list[str] = []
    min_cuda: str | None = None
    min_cuda_set_by: list[str] = []
    picked: list[str] = []
    uncertain: list[str] = []  # On a Jetson whose driver is older than `Table.certain_from_cuda`.
    unread: list[str] = []
    not_judged: list[str] = []
    runs: list[Seen] = []


class Column(Struct, kw_only=True):
    vllm: str
    wheel: str | None = None
    torch: str | None = None
    triton: str | None = None
    install: str | None = None


class Sheet(Struct, kw_only=True):
    board: str
    platform: str
    cells: dict[str, list[int | None]]  # By row, then by release: an index into `Table.cells`.


class Table(Struct, kw_only=True):
    schema: int = 1
    index_date: date
    not_in_index: list[str]
    certain_from_cuda: str = "13.2"
    boards: list[Board]
    arm_aliases: tuple[str, ...] = ON_GRACE
    drivers: dict[str, int]  # The driver branch of each CUDA release.
    rows: tuple[Row, ...] = ROWS
    releases: list[str]  # Newest first.
    builds: dict[str, list[Column]]  # By platform, then by release.
    architectures: dict[str, str]  # One character for each release: "1" where it is registered, "?" where unknown.
    sheets: list[Sheet]
    cells: list[Cell]
