"""A CUDA graph keeps the steps of its capture, with their addresses and scalars, and a replay runs them."""

import os

from tests.rehearsal import FAULT_VARIABLE, launches
from tests.rehearsal.hooks import around


def record_steps(torch):
    @around(torch.cuda.CUDAGraph, "capture_begin")
    def _(begin, graph, *args, **kwargs):
        begin(graph, *args, **kwargs)
        graph.rehearsed_steps = launches.process.captured = []

    @around(torch.cuda.CUDAGraph, "capture_end")
    def _(end, graph):
        launches.report_strays()
        launches.process.captured = None
        end(graph)

    @around(torch.cuda.CUDAGraph, "replay")
    def _(replay, graph):
        with launches.claim():
            replay(graph)
            if os.environ.get(FAULT_VARIABLE) != "stale-replay":
                launches.replay(graph.rehearsed_steps)
