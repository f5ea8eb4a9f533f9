"""Times `generate` on a GPU with the kernels in other configs, and shows where a step's time goes.

Each line of the input is a job of job_catalog.py, its batch and prompt, and the changes to try on
the configs of generation/kernels/heuristics.py, as Python:

    "decode1b", 32, 128, [dict(product=dict(stages=3)), dict(attention=dict(warps=4))]

With --warm it only compiles, on a model of two layers.
"""

import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import torch
from job_catalog import JOBS

import ridgeline as rl
from ridgeline.generation import entry
from ridgeline.generation.kernels import heuristics

DEVICE = torch.device("cuda", 0)
FEW, MANY = 64, 128  # new tokens
SHOWN = 12  # kernels, from the end of one step and the start of the next


def changed(changes):
    stack = ExitStack()
    for name, fields in changes.items():
        usual = getattr(heuristics, name)

        def pick(*args, usual=usual, fields=fields):
            return (
                fields(usual(*args), *args) if callable(fields) else usual(*args)._replace(**fields)
            )

        stack.enter_context(patch.object(heuristics, name, pick))
    return stack


def call_ms(model, prompt):
    start = time.perf_counter()
    model.generate(prompt, do_sample=False, max_new_tokens=MANY)
    return 1e3 * (time.perf_counter() - start)


def step_ms(model, prompt):
    """The graph alone, on the GPU's clock."""
    ((_, step),) = entry._state_of(model).idle
    batch, tokens = prompt.shape
    with torch.no_grad():
        cache = model(prompt, logits_to_keep=1).past_key_values
    step.open(cache, MANY, torch.tensor([tokens] * 2 * batch + [0]))
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for mark in marks:
        for _ in range(MANY // 2):
            step.run()
        mark.record()
    torch.cuda.synchronize()
    step.close()
    return marks[0].elapsed_time(marks[1]) / (MANY // 2)


def kernel_times(model, prompt):
    """From the end of one kernel to the end of the next, since they overlap."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model.generate(prompt, do_sample=False, max_new_tokens=FEW)
    events = (x for x in profile.events() if x.device_type.name == "CUDA")
    ends = sorted((x.time_range.end, x.name.removeprefix("decode_")[:7]) for x in events)
    spans = [f"{name}:{end - before:.1f}" for (before, _), (end, name) in pairwise(ends)]
    last = [at for at, span in enumerate(spans) if span.startswith("append")][-2]
    return " ".join(spans[last - SHOWN : last + SHOWN])


def sweep(model, batch, tokens, variants, only_warms):
    prompt = torch.randint(1, 1000, (batch, tokens), device=DEVICE)
    for at, changes in enumerate([{}, *variants]):
        entry.forget(model)
        with changed(changes):
            model.generate(prompt, do_sample=False, max_new_tokens=2)
            if only_warms:
                continue
            print(f"  {at}: {step_ms(model, prompt):.3f} ms a step")
            if at == 0:
                whole = min(call_ms(model, prompt) for _ in range(2)) / MANY
                print(f"  {whole:.3f} ms a token, on {entry.outcome_of(model)[1]}")
                print(" ", kernel_times(model, prompt))


def main():
    only_warms, models = "--warm" in sys.argv, {}
    for line in filter(str.strip, sys.stdin):
        name, batch, tokens, variants = eval(line)
        if name not in models:
            changes = JOBS[name].changes | ({"num_hidden_layers": 2} if only_warms else {})
            model = replace(JOBS[name], changes=changes).load(DEVICE)[0]
            models = {name: rl.kernelize(model)}
        print(name, batch, "x", tokens, flush=True)
        sweep(models[name], batch, tokens, variants, only_warms)


if __name__ == "__main__":
    main()
