"""The rehearsal: the suite's real-GPU path, run on a virtual board while the CPU fills in the numbers.

It tests this project's code. It runs no CUDA kernel, so it says nothing about a board, or about our bounds on one.
"""

MARK = "REHEARSED"
NOTICE = f"{MARK}: no GPU was used. The CPU computed these results on a virtual board, and none of them is measured."

# Variables through which the command tells every process what to do.
FAULT_VARIABLE = "GPUCONFORM_REHEARSAL_FAULT"
ONLY_VARIABLE = "GPUCONFORM_REHEARSAL_ONLY"

FAULTS = {
    "stale-replay": "replaying a CUDA graph does nothing",
    "transposed-scales": "CUTLASS reads the activations' block scales in the wrong order",
}
