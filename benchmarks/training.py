"""The training step of three models, and more jobs for the first.

python benchmarks/training.py --json training.json --plot training.png
python benchmarks/training.py --models gemma3-1b --contenders Liger Ridgeline --parts step

jobs.py measures each part:

step     forward with labels and backward, in bfloat16: time, peak memory and the first step
start    Ridgeline's first step again, with its cache warm
decode   eager greedy `generate` at batch 1, after a prompt of 16 tokens
trainer  peak memory through `Trainer(bf16=True)`, with bfloat16 and with float32 weights
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from job_catalog import HERE
from job_kinds import LIGER, OURS, Decoding, Step, ThroughTrainer
from jobs import Method, compare, describe, has_failed, print_report
from training_plot import plot

from ridgeline.bench import machine
from ridgeline.bench.plot import check_can_plot

MODELS = ("reference-model", "qwen3-0.6b", "gemma3-1b")
PARTS = ("step", "start", "decode", "trainer")
# This report's names for the figures of a contender's entry.
STEP_FIELDS = {
    "ms": "step_ms",
    "samples_ms": "step_samples_ms",
    "first_call_s": "first_step_s",
    "apply_s": "kernelize_s",
    **{x: x for x in ("peak_gib", "loss", "gradient_norm", "distance_from_stock", "swapped")},
}
DECODE_FIELDS = {"ms": "decode_ms", "samples_ms": "decode_samples_ms"}

# Its label, the job, the contenders, the method, where its figures go, and their names there.
Part = tuple[str, Step, list[str], Method, dict[str, Any], dict[str, str]]


def parts_of(options: argparse.Namespace, method: Method, report: dict[str, Any]) -> Iterator[Part]:
    folders = [Path(each) if Path(each).is_dir() else HERE / each for each in options.models]
    steps = {each.name: Step(str(each), options.batch, options.tokens) for each in folders}
    (first, step), *_ = steps.items()
    everyone, models = options.contenders, report["models"]
    eager = [name for name in everyone if name in (LIGER, OURS)]
    if "step" in options.parts:
        for name, job in steps.items():
            own = replace(method, cache=method.cache / name)
            yield name, job, everyone, own, models.setdefault(name, {}), STEP_FIELDS
    method = replace(method, cache=method.cache / first)
    once = replace(method, rounds=1, calls=1)
    if "start" in options.parts:
        if "step" not in options.parts:
            yield first, step, eager, once, models.setdefault(first, {}), STEP_FIELDS
        ours = [name for name in everyone if name == OURS]
        yield "warm cache", step, ours, once, report["warm_cache"], STEP_FIELDS
    if "decode" in options.parts:
        job = Decoding(step.source, 1, 16, new_tokens=options.new_tokens)
        turns = replace(once, rounds=options.decode_rounds)
        yield "decode", job, eager, turns, models.setdefault(first, {}), DECODE_FIELDS
    for dtype in ("bfloat16", "float32") if "trainer" in options.parts else ():
        job = ThroughTrainer(step.source, step.batch, step.tokens, getattr(torch, dtype))
        fields = {name: f"{dtype}_weights_{name}" for name in ("loss", "peak_gib")}
        yield f"Trainer, {dtype}", job, eager, once, report["trainer"], fields


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="folders that hold a config.json")
    add("--contenders", nargs="+", default=Step.contenders, choices=Step.contenders)
    add("--parts", nargs="+", default=PARTS, choices=PARTS)
    add("--device", choices=("cpu", "cuda"))
    add("--batch", type=int, default=4)
    add("--tokens", type=int, default=2048)
    add("--rounds", type=int, default=3, help="turns for each contender")
    add("--steps", type=int, default=7, help="timed steps in a turn")
    add("--decode-rounds", type=int, default=5)
    add("--new-tokens", type=int, default=32)
    add("--timeout", type=float, default=240, help="seconds, after which a process has hung")
    add("--json", type=Path)
    add("--plot", type=Path)
    options = parser.parse_args()
    if options.plot:
        check_can_plot(options.plot)
    device, measured = machine.pick_device(options.device), {}
    report = machine.report("training", device) | {"batch": [options.batch, options.tokens]}
    report |= {"models": {}, "warm_cache": {}, "trainer": {}}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        usual = Method(device, Path(cache), options.rounds, options.steps, options.timeout)
        for label, job, wanted, method, section, fields in parts_of(options, usual, report):
            contenders = compare(job, wanted, method)
            measured[label] = {"job": describe(job), "contenders": contenders}
            for name, entry in contenders.items():
                figures = entry | ({"ms": entry["ms"]["median"]} if "ms" in entry else {})
                names = fields | {"error": "error"}
                renamed = {names[key]: value for key, value in figures.items() if key in names}
                section.setdefault(name, {}).update(renamed)
            if options.json:
                options.json.write_text(json.dumps(report, indent=2) + "\n")
    print_report({**report, "jobs": measured})
    if options.plot:
        plot(report, options.plot)
    return any(has_failed(each["contenders"]) for each in measured.values())


if __name__ == "__main__":
    sys.exit(main())
