"""Times AdamW with clipping on a GPU, for the weights of Llama 3.2 1B, beside PyTorch's fused one.

python benchmarks/optimizer.py

The limit is a copy of as many bytes: gradients twice, and weights and two moments both ways.
"""

import statistics

import torch
from job_catalog import LLAMA_1B
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import ridgeline as rl
from ridgeline.bench.timing import large_copy_clock, take_turns, wall_clock

DEVICE = torch.device("cuda")


def weights(shapes: list[torch.Size], dtype: torch.dtype) -> list[nn.Parameter]:
    torch.manual_seed(0)
    found = [nn.Parameter(0.02 * torch.randn(x, dtype=dtype, device=DEVICE)) for x in shapes]
    for weight in found:
        weight.grad = 1e-3 * torch.randn_like(weight)
    return found


def measure(shapes: list[torch.Size], dtype: torch.dtype) -> None:
    ours, theirs = weights(shapes, dtype), weights(shapes, dtype)
    fused = torch.optim.AdamW(theirs, fused=True)
    steps = {
        "Ridgeline": rl.optim.AdamW(ours, max_grad_norm=1.0).step,
        "PyTorch": lambda: (nn.utils.clip_grad_norm_(theirs, 1.0), fused.step()),
    }
    for step in steps.values():
        step()
    for found, expected in zip(ours, theirs, strict=True):  # a step moves each by 1e-3
        torch.testing.assert_close(found, expected, rtol=2 * torch.finfo(dtype).eps, atol=2e-5)
    copy, copied = large_copy_clock(DEVICE)
    clocks = {name: wall_clock([step] * 10, DEVICE) for name, step in steps.items()}
    times = {x: statistics.median(y) for x, y in take_turns(clocks | {"copy": copy}, 5).items()}
    limit = 8 * sum(weight.nbytes for weight in ours) / copied * times.pop("copy")
    for name, time in times.items():
        print(f"{dtype}, {name}: {1e3 * time:.2f} ms, {limit / time:.2f} of a copy's speed")


if __name__ == "__main__":
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(LLAMA_1B))
    for dtype in (torch.bfloat16, torch.float32):
        measure([weight.shape for weight in model.parameters()], dtype)
