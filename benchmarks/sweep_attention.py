"""Times attention's kernels on a GPU in other configs, beside those that heuristics.py picks.

Each line of the input is a case and the changes to try on it, as Python:

    "dense", (8, 2048, 32, 8, 128), "forward", [dict(columns=96), dict(turns=False)]

The third item is the function of heuristics.py whose config is changed: "forward", "of_queries" or
"of_keys". A change may also set `parts`. Each variant is compared with the first's results.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch

import ridgeline as rl
from ridgeline.arrays.plan import Launch
from ridgeline.arrays.routine import forget_plans
from ridgeline.arrays.torch_adapter import ADAPTER
from ridgeline.bench.attention_cases import AttentionCase, Heads
from ridgeline.bench.timing import graph_clock, take_turns
from ridgeline.jit import build
from ridgeline.ops.sdpa import api, heuristics
from ridgeline.ops.sdpa.arguments import Call
from ridgeline.ops.sdpa.config import Work  # noqa: F401 (for the input)
from ridgeline.system import cuda

DEVICE = torch.device("cuda", 0)


@contextmanager
def changed(case, function, changes):
    usual, fields = getattr(heuristics, function), {**changes}
    parts = fields.pop("parts", None)

    def choose(problem, *rest):
        config = usual(problem, *rest)._replace(**fields)
        return config if "stages" in fields else heuristics.fitted(problem, config)

    with ExitStack() as stack:
        stack.enter_context(patch.object(heuristics, function, choose))
        if parts:
            name = "forward_parts" if function == "forward" else "group_parts"
            stack.enter_context(patch.object(heuristics, name, lambda *_: parts))
        if case.suite == "portable":
            stack.enter_context(patch.dict("os.environ", RIDGELINE_PORTABLE="1"))
        forget_plans()
        yield


def call_of(case, function):
    """A routine and its arguments. The backward's saved results come from a forward."""
    q, k, v, dout = case.inputs()
    options = dict.fromkeys(Call._fields) | {"prescales": False, "return_lse": False}
    call = Call(**options | case.options | {"q": q, "k": k, "v": v})
    if function == "forward":
        return api._forward, call
    lse = torch.empty(q.shape[:-1], device=DEVICE)
    return api._backward, call._replace(out=torch.empty_like(q), lse=lse, dout=dout, repeats=False)


def launches(routine, call):
    described = [ADAPTER.describe(x, at) if torch.is_tensor(x) else x for at, x in enumerate(call)]
    return [step.load for step in routine.plan(described).steps if isinstance(step, Launch)]


def setbacks(routine, call):
    target, found = cuda.gpu(0).architecture, []
    for load in launches(routine, call):
        code = load.func.__self__
        resources = build.build(code.unit(target, load.args[1])).resources
        kinds = ("spill_bytes", "serialized")
        found += [f" [{code.interface.name} {x} {resources[x]}]" for x in kinds if resources.get(x)]
    return "".join(found)


def loads_of(case, function, variants):
    for direction in dict.fromkeys(["forward", function]):
        routine, call = call_of(case, direction)
        for changes in variants if direction == function else [{}]:
            with changed(case, function, changes):
                yield from launches(routine, call)


def kernel_times(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(3):
            run()
            torch.cuda.synchronize()
    events = (x for x in profile.key_averages() if x.device_time)
    return ", ".join(f"{x.key.partition('(')[0]} {x.device_time:.0f}" for x in events)


def rested(clock):
    """A card that has just met its power limit is slower for a while."""
    seconds = clock()
    time.sleep(12 * seconds)
    return seconds


def sweep(case, function, variants):
    routine, call = call_of(case, function)
    clocks, notes, expected = {}, {}, None
    for changes in variants:
        with changed(case, function, changes):
            if function != "forward":
                forward = call._replace(dout=None, repeats=None)
                api._forward(*forward)
            run = partial(routine, *call)
            found = [x.float() for x in run() if x is not None]
            expected = expected or found
            error = max(
                float((x - y).norm() / y.norm()) for x, y in zip(found, expected, strict=True)
            )
            notes[str(changes)] = "" if error < 0.006 else f"WRONG by {error:.2g}"
            notes[str(changes)] += (
                kernel_times(run) if function != "forward" and not changes else ""
            )
            notes[str(changes)] += setbacks(routine, call)
            clocks[str(changes)] = partial(
                rested, graph_clock([run] * (1 if case.flops > 2e11 else 3))
            )
    flops = case.flops * (1 if function == "forward" else 2.5)
    print(f"{case}, {function}: microseconds, TFLOP/s, TB/s")
    for name, samples in take_turns(clocks, 5).items():
        seconds = statistics.median(samples)
        rates = f"{flops / seconds / 1e12:4.0f} {case.bytes_moved / seconds / 1e12:4.2f}"
        print(f"  {seconds * 1e6:7.1f} {rates} {name} {notes[name]}", flush=True)


def main():
    sweeps = []
    for suite, heads, function, variants in (eval(line) for line in sys.stdin if line.strip()):
        case = AttentionCase(
            "gemm", (0, 0, 0), "nt", torch.bfloat16, DEVICE, suite, Heads(*heads), False
        )
        sweeps.append((case, function, [{}, *variants]))
    loads = {load.func.__self__: load for each in sweeps for load in loads_of(*each)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda load: load(None), loads.values()))
    for each in sweeps:
        try:
            sweep(*each)
        except rl.RidgelineError as error:  # such as a config that does not fit
            print(f"{each[0]}: {str(error)[-150:]}")


if __name__ == "__main__":
    main()
