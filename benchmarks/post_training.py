"""`linear_log_probs` and `linear_divergence` with their backward, beside TRL and Liger.

python benchmarks/post_training.py --tokens 8192 --hidden 4096 --vocabulary 131072

Each result is verified against float32. Extra memory is the peak above the inputs, so it includes
the gradients.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from job_losses import LOSSES
from linear_loss import CHUNK, errors, extra_gib, line
from torch import Tensor

from ridgeline.bench import machine
from ridgeline.bench.timing import estimate, take_turns, wall_clock

Loss = Callable[..., Tensor]


def step(loss_of: Loss, x: Tensor, weight: Tensor, *rest: Tensor) -> list[Tensor]:
    loss = loss_of(x, weight, *rest)
    return [loss.detach(), *torch.autograd.grad(loss, [x, weight] if weight.requires_grad else [x])]


def in_float32(loss_of: Loss, x: Tensor, weight: Tensor, by_token: Tensor, *rest: Tensor) -> Any:
    """A chunk of tokens at a time."""
    wide = [each.detach().float().requires_grad_(each.requires_grad) for each in (x, weight)]
    by_token = by_token.float() if by_token.is_floating_point() else by_token
    total, others = torch.zeros((), device=x.device), [each.float() for each in rest]
    for rows, own in zip(wide[0].split(CHUNK), by_token.split(CHUNK), strict=True):
        loss = loss_of(rows, wide[1], own, *others) * len(rows) / len(x)
        loss.backward()
        total += loss.detach()
    return [total, *(each.grad for each in wide if each.requires_grad)]


def measure(
    losses: dict[str, Any], names: Sequence[str], given: Sequence[Tensor], rounds: int
) -> dict[str, Any]:
    expected, device = in_float32(losses["stock"], *given), given[0].device
    results: dict[str, Any] = {}
    clocks = {}
    for name in names:
        call = partial(step, losses[name], *given)
        try:
            results[name] = {
                "errors": errors(call(), expected),
                "extra_gib": extra_gib(call, device),
            }
            clocks[name] = wall_clock([call] * 2, device)
        except Exception as error:
            results[name] = {"error": f"{type(error).__name__}: {str(error)[:300]}"}
    for name, samples in take_turns(clocks, rounds).items():
        results[name]["ms"] = estimate(samples).scaled(1e3)
    return results


def operands(shape: Sequence[int], device: torch.device) -> dict[str, tuple[Tensor, ...]]:
    tokens, hidden, vocabulary = shape

    def side() -> tuple[Tensor, Tensor]:
        weight = torch.randn(vocabulary, hidden, dtype=torch.bfloat16) * hidden**-0.5
        return torch.randn(tokens, hidden, dtype=torch.bfloat16), weight

    torch.manual_seed(0)
    with device:
        student, target = side(), torch.randint(vocabulary, (tokens,))
        student[0].requires_grad_()
        return {"log-probabilities": (*student, target), "divergence": (*student, *side())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=131072)
    parser.add_argument("--contenders", nargs="+", default=["TRL", "Liger", "Ridgeline"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = machine.pick_device(options.device)
    shape = options.tokens, options.hidden, options.vocabulary
    cases: dict[str, Any] = {}
    for loss, given in operands(shape, device).items():
        for head in ("trained", "frozen"):
            given[1].requires_grad_(head == "trained")
            case = f"{loss}, {head} head"
            cases[case] = measure(LOSSES[loss], options.contenders, given, options.rounds)
            for name, results in cases[case].items():
                print(f"{case:32} {name:10} {line(results)}", flush=True)
    if options.json:
        report = {"format": 1, "kind": "post_training", "machine": machine.describe(device)}
        options.json.write_text(
            json.dumps(report | {"shape": shape, "cases": cases}, indent=2) + "\n"
        )
    sys.exit(any("error" in results for case in cases.values() for results in case.values()))


if __name__ == "__main__":
    main()
