"""Faults of the kernels that compilation fuses, and of those that few models reach."""

from benchmarks.detection.faults.parts import Fault, after, argument, when

_OF_BOTH = {
    "scales 2% too large": after(lambda out: (out[0], out[1] * 1.02)),
    "scales one place off": after(lambda out: (out[0], out[1].roll(1))),
    "values 6% too small": after(lambda out: ((out[0].float() * 0.94).to(out[0].dtype), out[1])),
}

FAULTS = [
    *(Fault(kernel, what, run) for kernel in ("norm to fp8", "silu to fp8") for what, run in _OF_BOTH.items()),
    Fault("norm to fp8", "residual left out", argument(1, lambda _: None)),
    Fault("silu to fp8", "halves swapped", argument(0, lambda x: x.roll(x.shape[1] // 2, 1))),
    Fault(
        "rare activation",
        "clamp left out",
        when(lambda name, *_: "clamp" in name, argument(3, lambda _: (1000.0,))),
    ),
    Fault("rare activation", "2% too large", after(lambda out: out * 1.02)),
    Fault("penalty", "prompt ignored", argument(1, lambda seen: seen & False)),
    Fault("top keys", "lengths ignored", argument(3, lambda lengths: lengths.max().expand_as(lengths))),
    Fault("top keys", "scores compared in BF16", argument(2, lambda scores: scores.bfloat16())),
]
