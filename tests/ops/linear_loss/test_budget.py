import pytest
import torch

import ridgeline as rl
from ridgeline.bench.machine import peak_bytes
from ridgeline.ops.linear_loss import budget
from tests.support.heads import head, results

LOSSES = {
    "cross entropy": lambda x, matrix, target: rl.linear_cross_entropy(x, matrix, target),
    "log-probabilities": lambda x, matrix, target: rl.linear_log_probs(x, matrix, target).mean(),
    "divergence": lambda x, matrix, _: rl.linear_divergence(x, matrix, x.flip(0), matrix),
}
EACH = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def operands(device, dtype, tokens, classes):
    x, matrix, _ = head(device, dtype, (tokens,), 16, classes)
    return x, matrix, torch.randint(classes, (tokens,), device=device)


def check_alike(found, expected):
    for ours, theirs in zip(sum(found, ()), sum(expected, ()), strict=True):
        assert (ours - theirs).float().norm() <= torch.finfo(ours.dtype).eps * 8 * theirs.norm()


@pytest.mark.parametrize(
    ("free", "expected"), [(80 * 1024, 1024), (3072, 1024), (3000, 512), (500, 128), (-5, 64)]
)
def test_it_is_a_third_of_what_is_free(free, expected):
    assert budget.within(free * 2**20) == expected * 2**20


@EACH
def test_the_chunks_follow_it(loss, monkeypatch):
    given, found = operands("cpu", torch.float32, 1024, 2048), []

    def peak():
        step = lambda: found.append(results(loss, given, 2))  # noqa: E731
        return peak_bytes(torch.nn.Identity(), step, torch.device("cpu"))

    roomy = peak()
    monkeypatch.setattr(budget, "MOST", 2**18)
    assert peak() < roomy - 2**19
    check_alike(found[-1], found[0])


@pytest.mark.gpu
@EACH
def test_a_gpu_that_is_nearly_full(loss):
    given = operands("cuda", torch.bfloat16, 8192, 65536)  # half of the logits are 512 MiB
    expected = results(loss, given, 2)
    torch.cuda.empty_cache()
    room, total = torch.cuda.memory_reserved() + 480 * 2**20, torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(room / total)
    try:
        found = results(loss, given, 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    check_alike(found, expected)
