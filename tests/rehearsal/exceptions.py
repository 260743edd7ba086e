"""The checks that the rehearsal leaves out, by a pattern for their ids, and why."""

import re

_PAST_THE_DISPATCHER = "is launched past torch's dispatcher, where nothing can compute it"

EXCEPTIONS = {
    r"(?i)flashinfer|test_(default_)?sampler": f"FlashInfer compiles for minutes, and {_PAST_THE_DISPATCHER}",
    r"fa4|cutedsl|b12x|TOKENSPEED": f"a kernel in CuTe DSL {_PAST_THE_DISPATCHER}",
    r"deep_gemm": f"DeepGEMM {_PAST_THE_DISPATCHER}",
    r"humming": f"Humming {_PAST_THE_DISPATCHER}",
    r"cudnn": "a virtual board cannot run cuDNN's attention",
    r"batch_sizes|at_size|crowd": "the same code as at small sizes, and minutes on a CPU",
}


def why_left_out(check):
    return next((reason for pattern, reason in EXCEPTIONS.items() if re.search(pattern, check)), None)
