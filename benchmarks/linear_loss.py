"""The output projection and its loss, forward and backward: transformers' path, Liger and ours.

python benchmarks/linear_loss.py --json linear_loss.json

Extra memory is the peak above the inputs, so it includes the gradients.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import ridgeline as rl
from ridgeline.bench import machine
from ridgeline.bench.timing import estimate, take_turns, wall_clock

# The share of tokens that are ignored, and whether the weight is trained.
CASES = {
    "all tokens": (0.0, True),
    "half ignored": (0.5, True),
    "90% ignored": (0.9, True),
    "frozen weight": (0.0, False),
}
# Relative to float32. Liger sums the weight's gradient in bfloat16, and has to pass.
TOLERANCES = {"loss": 1e-3, "x": 3e-2, "weight": 3e-2}
CHUNK = 1024


def transformers_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def liger_loss(x: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    liger = import_module("liger_kernel.transformers.functional")
    return liger.liger_fused_linear_cross_entropy(x, weight, target, **options)


def liger_in_halves(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Its chunks are then as large as ours, for up to 8192 tokens."""
    return liger_loss(x, weight, target, chunk_mem_const=-(-len(weight) // (2 * x.shape[1])))


def our_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return rl.linear_cross_entropy(x, weight, target)


CONTENDERS = {
    "transformers": transformers_loss,
    "Liger": liger_loss,
    "Liger, halves": liger_in_halves,
    "Ridgeline": our_loss,
}


def step(loss_of: Callable[..., Tensor], x: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    loss = loss_of(x, weight, target)
    return [loss.detach(), *torch.autograd.grad(loss, [x, weight] if weight.requires_grad else [x])]


def in_float32(x: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    wide = [each.detach().float().requires_grad_(each.requires_grad) for each in (x, weight)]
    count, total = (target != -100).sum(), torch.zeros((), device=x.device)
    for rows, targets in zip(wide[0].split(CHUNK), target.split(CHUNK), strict=True):
        loss = functional.cross_entropy(rows @ wide[1].T, targets, reduction="sum") / count
        loss.backward()
        total += loss.detach()
    return [total, *(each.grad for each in wide if each.requires_grad)]


def errors(actual: list[Tensor], expected: list[Tensor]) -> dict[str, float]:
    found = {}
    for what, ours, exact in zip(TOLERANCES, actual, expected, strict=False):
        found[what] = ((ours.float() - exact).norm() / exact.norm()).item()
        if not found[what] <= TOLERANCES[what]:
            raise ValueError(f"{what} is {found[what]:.3g} from float32, above {TOLERANCES[what]}")
    return found


def extra_gib(call: Callable[[], object], device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**30


def measure(x: Tensor, weight: Tensor, target: Tensor, rounds: int) -> dict[str, Any]:
    expected = in_float32(x, weight, target)
    results: dict[str, Any] = {}
    clocks = {}
    for name, loss_of in CONTENDERS.items():
        call = partial(step, loss_of, x, weight, target)
        try:
            distances = errors(call(), expected)
            results[name] = {"errors": distances, "extra_gib": extra_gib(call, x.device)}
            clocks[name] = wall_clock([call] * 2, x.device)
        except Exception as error:
            results[name] = {"error": f"{type(error).__name__}: {str(error)[:300]}"}
    for name, samples in take_turns(clocks, rounds).items():
        results[name]["ms"] = estimate(samples).scaled(1e3)
    return results


def line(results: dict[str, Any]) -> str:
    if "error" in results:
        return results["error"]
    memory = "" if results["extra_gib"] is None else f"{results['extra_gib']:6.2f} GiB extra"
    distances = ", ".join(f"{what} {value:.1e}" for what, value in results["errors"].items())
    return f"{results['ms']['median']:7.2f} ms {memory}   errors: {distances}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = machine.pick_device(options.device)
    tokens, hidden, vocabulary = shape = options.tokens, options.hidden, options.vocabulary
    torch.manual_seed(0)
    with device:
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.randn(vocabulary, hidden, dtype=torch.bfloat16) * hidden**-0.5
        classes, order = torch.randint(vocabulary, (tokens,)), torch.randperm(tokens)
    cases: dict[str, Any] = {}
    about = {"format": 1, "kind": "linear_loss", "machine": machine.describe(device)}
    for case, (ignored, trained) in CASES.items():
        target = classes.masked_fill(order < ignored * tokens, -100)
        cases[case] = measure(x, weight.requires_grad_(trained), target, options.rounds)
        for name, results in cases[case].items():
            print(f"{case:14} {name:13} {line(results)}", flush=True)
        if options.json:
            report = {**about, "shape": shape, "cases": cases}
            options.json.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(any("error" in results for case in cases.values() for results in case.values()))


if __name__ == "__main__":
    main()
