import pytest

from pytest_gpuconform.errors import Mismatch
from pytest_gpuconform.oracles.moe import mixture, routing
from pytest_gpuconform.oracles.sampling import DRAWS, sampling

torch = pytest.importorskip("torch")
standin = pytest.importorskip("benchmarks.detection.standins.moe")


@pytest.mark.parametrize(("experts", "renormalize"), [(60, False), (512, True)])
def test_routing(experts, renormalize):
    problem = routing(33, experts, 4, renormalize)
    weights, ids = standin.route(problem.logits, 4, renormalize)
    assert problem.compare_ids(ids).error == 0
    assert problem.compare_weights(weights).error < 1e-6
    runners_up = standin.route(problem.logits, 5, renormalize)[1][:, [0, 1, 2, 4]]
    for wrong in (ids * 0, runners_up, ids.roll(1, 0)):
        with pytest.raises(Mismatch):
            problem.compare_ids(wrong)
    other_norm = standin.route(problem.logits, 4, not renormalize)[0]
    for wrong in (weights * 0, weights * torch.nan, weights.half().float(), other_norm):
        with pytest.raises(Mismatch):
            problem.compare_weights(wrong)


@pytest.mark.parametrize(("topk", "dtype"), [(2, "fp16"), (2, "bf16"), (8, "bf16")])
def test_experts(topk, dtype):
    problem = mixture(35, 12, topk, 256, 80, dtype)
    operands = {name: getattr(problem, name) for name in ("x", "gate_up", "down", "weights", "ids")}
    right = standin.experts(**operands)
    measured = problem.compare(right)
    assert measured.error < 0.5 * measured.bound
    faults = [
        {"gate_up": problem.gate_up.roll(80, 1)},
        {"down": problem.down * (torch.arange(80) < 64)},
        {"weights": problem.weights.flip(1)},
        {"ids": (problem.ids + 1) % 12},
    ]
    dropped = torch.cat([right[:-1], right[-1:] * 0])
    for wrong in (right * 0, right * torch.nan, dropped, *(standin.experts(**operands | fault) for fault in faults)):
        with pytest.raises(Mismatch):
            problem.compare(wrong)


@pytest.mark.parametrize("keep", ["topk", "topp", "both"])
def test_sampling(keep):
    torch.manual_seed(0)
    problem = sampling(1003, keep)

    def draw(logits=problem.logits, k=problem.k, p=problem.p):
        return torch.stack([standin.sample(logits, k, p) for _ in range(DRAWS)])

    right = draw()
    measured = problem.compare(right)
    assert measured.error < 0.5 * measured.bound
    greedy = problem.logits.argmax(1).expand(DRAWS, -1)
    one_stray = right.clone()
    one_stray[3, 5] = problem.logits[5].argmin()
    for wrong in (right * 0, right.roll(1, 1), right[:, :-1], greedy, one_stray, draw(k=None, p=None)):
        with pytest.raises(Mismatch):
            problem.compare(wrong)
