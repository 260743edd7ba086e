"""Launches one kernel of each family on virtual boards: `python launch_families.py FOLDER BOARD[@CUDA]...`.

Leaves FOLDER/BOARD/FAMILY, that launch's ledger, and FAMILY.returned if the op returned. The compiled ops are called
directly, so that vLLM's C++ picks the variant and no Python gate hides a launch. torch is imported once and each board
is a fork, which works because the simulator reads its settings at the first CUDA call.
"""

import ctypes
import importlib.util
import os
import sys
import traceback
from pathlib import Path

from pytest_gpuconform.boards import parse_board
from pytest_gpuconform.deferred import torch
from pytest_gpuconform.simulator import LEDGER_VARIABLE, board_environment, is_posing

M, N, K, HEADS, HEAD = 128, 256, 256, 2, 128
UINT4B8 = 1125899907892224  # vLLM's id of GPTQ's 4-bit type.
LIBRARIES = ("_C*.so", "_moe_C*.so", "vllm_flash_attn/_vllm_fa[23]_C*.so")


def empty(*shape, dtype="float16"):
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")


def call(name, *arguments, **offered):
    """Arguments that a release requires and that are not offered are None, False or 0."""
    namespace, _, name = name.partition(".")
    op = getattr(getattr(torch.ops, namespace), name).default
    rest = [each for each in op._schema.arguments[len(arguments) :] if not each.has_default_value()]
    neutral = {"bool": False, "int": 0, "float": 0.0}
    op(*arguments, **{each.name: offered.get(each.name, neutral.get(str(each.type))) for each in rest})


def scaled_mm(dtype, a_scales=(1,), b_scales=(1,)):
    scales = (empty(*reversed(shape), dtype="float32").t() for shape in (a_scales, b_scales))
    call("_C.cutlass_scaled_mm", empty(M, N), empty(M, K, dtype=dtype), empty(N, K, dtype=dtype).t(), *scales)


def blockwise():
    # Past this gate, sm_89 would launch the per-tensor kernel on the block scales.
    major, minor = torch.cuda.get_device_capability()
    if not torch.ops._C.cutlass_scaled_mm_supports_block_fp8(10 * major + minor):
        raise RuntimeError("not offered")
    scaled_mm("float8_e4m3fn", (M, K // 128), (K // 128, N // 128))


def cache_write():
    new, cached = ([empty(*leading, HEADS, HEAD) for _ in "kv"] for leading in ((M,), (8, 16)))
    scales = [empty(1, dtype="float32") for _ in "kv"]
    call("_C_cache_ops.reshape_and_cache_flash", *new, *cached, empty(M, dtype="int64"), "auto", *scales)


def nvfp4():
    packed = (empty(rows, K // 2, dtype="uint8") for rows in (M, N))
    scales = (empty(rows, K // 16, dtype="float8_e4m3fn") for rows in (M, N))
    call("_C.cutlass_scaled_fp4_mm", empty(M, N), *packed, *scales, empty(1, dtype="float32"))


def nvfp4_quant():
    outputs = {"output": empty(M, K // 2, dtype="uint8"), "output_scale": empty(M, K // 64, dtype="int32")}
    inputs = {"input": empty(M, K), "input_scale": empty(1, dtype="float32")}
    call("_C.scaled_fp4_quant", **inputs, **outputs, is_sf_swizzled_layout=True)


def marlin(op, *experts, **routing):
    weights = {"b_q_weight": empty(*experts, K // 16, 2 * N, dtype="int32"), "b_scales": empty(*experts, K // 128, N)}
    sizes = {"size_m": M, "size_n": N, "size_k": K, "is_k_full": True, "is_full_k": True}
    call(op, empty(M, K), workspace=empty(4096, dtype="int32"), b_type_id=UINT4B8, **weights, **sizes, **routing)


def marlin_moe():
    indices = {name: empty(M, dtype="int32") for name in ("sorted_token_ids", "expert_ids", "num_tokens_past_padded")}
    tiles = {"moe_block_size": 16, "thread_k": -1, "thread_n": -1, "blocks_per_sm": -1}
    marlin("_moe_C.moe_wna16_marlin_gemm", 4, topk_weights=empty(M, 1, dtype="float32"), top_k=1, **indices, **tiles)


def top_k():
    indices = (empty(M, 2, dtype="int32") for _ in range(2))
    call("_moe_C.topk_softmax", empty(M, 2, dtype="float32"), *indices, empty(M, 8, dtype="float32"))


def attention(op):
    starts = torch.tensor([0, M], dtype=torch.int32).cuda()
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": M, "max_seqlen_k": M}
    plain = {"window_size_left": -1, "window_size_right": -1, "num_splits": 1, "cp_world_size": 1}
    call(op, *(empty(M, HEADS, HEAD) for _ in "qkv"), softmax_scale=1.0, **lengths, **plain)


LAUNCHES = {
    "torch": lambda: torch.ones(M, device="cuda"),
    "rms_norm": lambda: call("_C.rms_norm", empty(M, K), empty(M, K), empty(K), 1e-6),
    "silu_and_mul": lambda: call("_C.silu_and_mul", empty(M, K), empty(M, 2 * K)),
    "rotary_embedding": lambda: call(
        "_C.rotary_embedding", empty(M, dtype="int64"), empty(M, K), empty(M, K), HEAD, empty(M, HEAD), True
    ),
    "reshape_and_cache_flash": cache_write,
    "cutlass_fp8_per_tensor": lambda: scaled_mm("float8_e4m3fn"),
    "cutlass_fp8_blockwise": blockwise,
    "cutlass_int8": lambda: scaled_mm("int8"),
    "nvfp4": nvfp4,
    "nvfp4_quant": nvfp4_quant,
    "marlin": lambda: marlin("_C.marlin_gemm"),
    "marlin_moe": marlin_moe,
    "moe_topk_softmax": top_k,
    "fa2_fwd": lambda: attention("_vllm_fa2_C.varlen_fwd"),
    "fa3_fwd": lambda: attention("_vllm_fa3_C.fwd"),  # Last, because it calls exit() when a launch fails.
}


def launch_all(spec, folder):
    board, driver_cuda = parse_board(spec)
    os.environ.update(board_environment(board, driver_cuda))
    assert torch.cuda.get_device_capability() == divmod(board.sm, 10)
    folder.mkdir()
    for family, launch in LAUNCHES.items():
        os.environ[LEDGER_VARIABLE] = str(folder / family)
        try:
            launch()
            (folder / f"{family}.returned").touch()
        except RuntimeError as error:
            print(spec, family, str(error).partition("\n")[0], flush=True)
        ctypes.CDLL(None).cudaGetLastError()


def main(folder, *specs):
    if not is_posing():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | board_environment(*parse_board(specs[0])))
    vllm = Path(importlib.util.find_spec("vllm").origin).parent
    for library in (path for pattern in LIBRARIES for path in vllm.glob(pattern)):
        torch.ops.load_library(library)
    for spec in specs:
        if os.fork() == 0:
            try:
                launch_all(spec, Path(folder, spec))
            except Exception:
                traceback.print_exc()
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
