"""Trains a small Llama on Python's own help text, three times from the same weights and batches.

python benchmarks/learning.py --json learning.json --plot learning.png

Fails if `kernelize` moves the loss curve, on average, further than a change of precision does.
"""

import argparse
import copy
import json
import re
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import torch
from learning_plan import add_flags, descent, llama_config, plan_of
from torch import Tensor
from transformers import LlamaForCausalLM

import ridgeline as rl
from ridgeline.bench import machine
from ridgeline.bench.plot import check_can_plot

FP32, BF16, OURS = "stock float32", "stock bfloat16", "kernelized bfloat16"


@dataclass(frozen=True)
class Plan:
    steps: int = 200
    batch: int = 16
    tokens: int = 256
    hidden: int = 768
    intermediate: int = 3072
    layers: int = 4
    vocabulary: int = 4096
    learning_rate: float = 1e-4


def corpus(vocabulary: int) -> Tensor:
    """The commonest words and marks have a number each, and the rest share 0."""
    words = re.findall(r"\w+|[^\w\s]+", " ".join(dict.fromkeys(topics.values())))
    common = Counter(words).most_common(vocabulary - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    return torch.tensor([numbers.get(word, 0) for word in words])


def train(model: Any, batches: Tensor, plan: Plan, *, autocast: bool) -> list[float]:
    descend, losses = descent(model, plan), []
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        descend(loss)
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def learn(plan: Plan, device: torch.device) -> dict[str, list[float]]:
    """The loss at each step of the three runs."""
    torch.manual_seed(0)
    windows = corpus(plan.vocabulary).unfold(0, plan.tokens, 1)
    batches = windows[torch.randint(len(windows), (plan.steps, plan.batch))].to(device)
    config = llama_config(plan, 64, vocab_size=plan.vocabulary)
    with device:
        start = LlamaForCausalLM(config).train()
    return {
        FP32: train(copy.deepcopy(start), batches, plan, autocast=False),
        BF16: train(copy.deepcopy(start), batches, plan, autocast=True),
        OURS: train(rl.kernelize(start), batches, plan, autocast=True),
    }


def gaps(curves: dict[str, list[float]], base: str = BF16) -> dict[str, list[float]]:
    """Of the other runs from `base`, at each step."""
    return {
        name: [abs(a - b) for a, b in zip(curves[name], curves[base], strict=True)]
        for name in curves
        if name != base
    }


def plot(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    styles = {FP32: ("#c4c9cf", 3.5), BF16: ("#56626f", 2), OURS: ("#e4572e", 0.9)}
    figure = Figure(figsize=(9, 3.4), dpi=160, layout="constrained")
    losses, distances = figure.subplots(1, 2)
    for name, (color, width) in styles.items():
        losses.plot(curves[name], color=color, linewidth=width, label=name)
    for name, values in gaps(curves).items():
        distances.semilogy(values, color=styles[name][0], linewidth=0.9)
    for axes, title in ((losses, "Training loss"), (distances, f"Distance from {BF16}")):
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    losses.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser, Plan)
    options = parser.parse_args()
    if options.plot:
        check_can_plot(options.plot)
    plan = plan_of(options, Plan)
    device = machine.pick_device(options.device)
    curves = learn(plan, device)
    for name, losses in curves.items():
        print(f"{name:20} first loss {losses[0]:.4f}, last {losses[-1]:.4f}")
    summary = {
        name: {"mean": fmean(gap), "largest": max(gap)} for name, gap in gaps(curves).items()
    }
    for name, gap in summary.items():
        print(f"{name:20} from {BF16}: mean {gap['mean']:.2e}, largest {gap['largest']:.2e}")
    print(f"{OURS:20} from {FP32}: mean {fmean(gaps(curves, FP32)[OURS]):.2e}")
    if options.json:
        about = {"format": 1, "kind": "learning", "machine": machine.describe(device)}
        report = {**about, "plan": asdict(plan), "gaps": summary, "losses": curves}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    if options.plot:
        plot(curves, options.plot)
    if not summary[OURS]["mean"] <= summary[FP32]["mean"]:
        sys.exit("kernelize moved the curve further than a change of precision does")


if __name__ == "__main__":
    main()
