"""Trains a Llama on your text in bfloat16 and in float8, and compares their held-out losses.

python benchmarks/float8_parity.py corpus.txt --json parity.json --plot parity.png

The text is read as bytes, or through --tokenizer, and its last twentieth is held out. For each
seed, both runs start from the same float32 weights, see the same batches, and run under autocast.
Both are evaluated in bfloat16. It fails if float8's mean loss at the end is 0.5% above bfloat16's.
"""

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from learning_plan import add_flags, descent, llama_config, plan_of
from torch import Tensor
from transformers import AutoTokenizer, LlamaForCausalLM

import ridgeline as rl
from ridgeline.bench import machine
from ridgeline.bench.plot import check_can_plot
from ridgeline.blocks import float8

PRECISIONS = {"bfloat16": None, "float8": "float8"}
HELD_OUT, ALLOWED_GAP = 20, 0.005

Curve = dict[int, float]  # the held-out loss after so many steps


@dataclass(frozen=True)
class Plan:
    steps: int = 1000
    seeds: int = 3
    batch: int = 8
    tokens: int = 1024
    hidden: int = 1536
    intermediate: int = 4096
    layers: int = 4
    learning_rate: float = 3e-4
    evaluations: int = 10
    held_out_batches: int = 16


def read(path: Path, tokenizer: str | None) -> tuple[Tensor, int]:
    """The tokens, and the size of their vocabulary."""
    if tokenizer is None:
        return torch.tensor(bytearray(path.read_bytes()), dtype=torch.uint8), 256
    encode = AutoTokenizer.from_pretrained(tokenizer)
    return torch.tensor(encode(path.read_text("utf-8-sig"))["input_ids"]), len(encode)


def loss_on(model: Any, batch: Tensor) -> Tensor:
    batch = batch.long()
    with torch.autocast(model.device.type, torch.bfloat16):
        return model(input_ids=batch, labels=batch, use_cache=False).loss


def train(model: Any, text: Tensor, plan: Plan, seed: int, precision: str | None) -> Curve:
    text, cut = text.to(model.device), len(text) - len(text) // HELD_OUT
    windows = text[:cut].unfold(0, plan.tokens, 1)
    held_out = text[cut:].unfold(0, plan.tokens, plan.tokens).split(plan.batch)
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(windows), (plan.steps, plan.batch), generator=generator)
    starts = starts.to(model.device)  # all at once, since each copy waits for the GPU
    descend = descent(model, plan, betas=(0.9, 0.95))
    curve, done = {}, 0
    for stop in sorted(
        {-(-plan.steps * (at + 1) // plan.evaluations) for at in range(plan.evaluations)}
    ):
        # Without the fallback, a model that is too narrow for float8 is an error.
        rl.kernelize(model.train(), precision=precision, use_fallback=False, check=not done)
        for step in range(done, stop):
            descend(loss_on(model, windows[starts[step]]))
        rl.kernelize(model.eval(), check=False)
        with torch.no_grad():
            batches = held_out[: plan.held_out_batches]
            losses = [loss_on(model, batch).item() for batch in batches]
        curve[done := stop] = fmean(losses, [len(batch) for batch in batches])
    return curve


def compare(
    text: Tensor, vocabulary: int, plan: Plan, device: torch.device
) -> dict[str, list[Curve]]:
    """For each precision, a curve for each seed."""
    config = llama_config(plan, 128, vocab_size=vocabulary, max_position_embeddings=plan.tokens)
    curves: dict[str, list[Curve]] = {name: [] for name in PRECISIONS}
    for seed in range(plan.seeds):
        for name, precision in PRECISIONS.items():
            torch.manual_seed(seed)
            with device:
                model = LlamaForCausalLM(config)
            curves[name].append(curve := train(model, text, plan, seed, precision))
            print(f"seed {seed}, {name:8}  held-out loss {curve[plan.steps]:.4f}", flush=True)
    return curves


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), dpi=160, layout="constrained")
    axes = figure.subplots()
    for (name, runs), color in zip(curves.items(), ("#56626f", "#e4572e"), strict=True):
        for seed, curve in enumerate(runs):
            axes.plot([*curve], [*curve.values()], color=color, label=None if seed else name)
    axes.set_title("Held-out loss", loc="left", fontsize=11, fontweight="bold")
    axes.set_xlabel("step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--tokenizer", help="a Hub id or a folder; by default a token is a byte")
    add_flags(parser, Plan)
    options = parser.parse_args()
    plan = plan_of(options, Plan)
    if min(asdict(plan).values()) <= 0:
        parser.error("expected positive numbers")
    if plan.batch * plan.tokens < float8.FEWEST_TOKENS:
        parser.error(f"float8 needs batches of {float8.FEWEST_TOKENS} tokens or more")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: expected a file in a folder that exists, got {options.json}")
    if options.plot:
        check_can_plot(options.plot)
    try:
        text, vocabulary = read(options.text, options.tokenizer)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as tokens: {error}")
    if len(text) < (least := HELD_OUT * plan.tokens):
        parser.error(f"{options.text}: expected at least {least} tokens, got {len(text)}")
    print(f"{plan.steps * plan.batch * plan.tokens / len(text):.2g} passes over {len(text)} tokens")
    device = machine.pick_device(options.device)
    curves = compare(text, vocabulary, plan, device)
    last = {name: [curve[plan.steps] for curve in runs] for name, runs in curves.items()}
    gap = fmean(last["float8"]) / fmean(last["bfloat16"]) - 1
    spread = max(last["bfloat16"]) / min(last["bfloat16"]) - 1
    print(f"float8 against bfloat16: {gap:+.2%}; bfloat16's own seeds are {spread:.2%} apart")
    if options.json:
        report = {**machine.report("float8_parity", device), "plan": asdict(plan)}
        options.json.write_text(
            json.dumps(report | {"gap": gap, "losses": curves}, indent=2) + "\n"
        )
    if options.plot:
        plot(curves, options.plot)
    if not gap <= ALLOWED_GAP:
        sys.exit(f"float8's held-out loss is more than {ALLOWED_GAP:.1%} above bfloat16's")


if __name__ == "__main__":
    try:
        main()
    except rl.RidgelineError as error:
        sys.exit(str(error))
