"""ridgeline speedup"""

import os
from typing import Annotated, Any

import typer

from ..errors import ArgumentValueError
from .output import DeviceOption, JsonOption, RoundsOption, print_json, print_table, progress

_PROMPT = _NEW_TOKENS = 128


def speedup(
    model: Annotated[str, typer.Argument(help="A Hugging Face Hub id, or a model folder.")],
    train: Annotated[bool, typer.Option("--train", help="Time forward plus backward.")] = False,
    generate: Annotated[
        bool, typer.Option("--generate", help="Time greedy generation of 128 tokens.")
    ] = False,
    dtype: Annotated[
        str | None, typer.Option(help="The default is bfloat16 on a GPU and float32 on a CPU.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="With float8, large layers multiply in that.")
    ] = None,
    device: DeviceOption = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Read only the config.")
    ] = False,
    batch: Annotated[
        int | None, typer.Option(min=1, help="On a GPU 4 sequences or 64 images, else 1.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="Their length: 2048 on a GPU and 128 on a CPU.")
    ] = None,
    rounds: RoundsOption = 11,
    as_json: JsonOption = False,
) -> None:
    """Kernelize a model, and compare it with the stock one.

    The model is a language model, causal or masked, or an image classifier. The command checks
    the outputs, and measures time and peak memory.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would announce itself
    from ..bench import machine
    from ..bench.job import Job
    from ..bench.speedup import run

    place = machine.pick_device(device)
    kind = machine.pick_dtype(dtype or ("bfloat16" if place.type == "cuda" else "float32"))
    if train and generate:
        raise ArgumentValueError("--train and --generate time different jobs: pass one of them")
    if precision and generate:
        raise ArgumentValueError("--generate stays in 16 bits, so it takes no --precision")
    job = Job(model, batch, tokens, kind, train, random_weights)
    if generate:
        job = Job(model, batch or 1, tokens or _PROMPT, kind, False, random_weights, _NEW_TOKENS)
    swaps, report = run(job, place, rounds, progress, precision)
    if as_json:
        print_json(report)
        return
    work = "forward and backward" if train else "forward"
    work = f"{_NEW_TOKENS} new tokens" if generate else work
    size = " x ".join(map(str, report["batch"])) + (" pixels" if report["batch"][2:] else " tokens")
    dtypes = f"{report['dtype']} against {precision}" if precision else report["dtype"]
    print(f"\n{model}, {dtypes}, {work} on {size}, {report['machine']['name']}")
    print(f"\n{swaps}\n")
    print_table(["", "stock", "kernelized", ""], _rows(report))
    print("\nTimes are medians, with their 95% intervals.")


def _interval(figure: dict[str, float], digits: int, unit: str) -> str:
    return "{median:.{0}f}{1} ({low:.{0}f}-{high:.{0}f})".format(digits, unit, **figure)


def verdict(ratio: dict[str, float]) -> str:
    """Says "faster" or "slower" only if the ratio's whole interval does."""
    figure = _interval(ratio, 2, "x")
    if ratio["low"] <= 1 <= ratio["high"]:
        return f"no measurable change: {figure}"
    return f"{'faster' if ratio['low'] > 1 else 'slower'}: {figure}"


def _rows(report: dict[str, Any]) -> list[list[str]]:
    sides = ("stock", "kernelized")
    rows = [
        [f"{name} error against float32", *(f"{error[side]:.1e}" for side in sides), "passed"]
        for name, error in report["error"].items()
    ]
    rows.append(["peak memory", *(f"{report['peak_bytes'][s] / 2**20:.0f} MiB" for s in sides), ""])
    for name, time in report["time"].items():
        label = "whole model" if name == "model" else "norms and gates"
        figures = (_interval(time[f"{side}_ms"], 1, " ms") for side in sides)
        rows.append([label, *figures, verdict(time["speedup"])])
    if count := report["new_tokens"]:
        each = (report["time"]["model"][f"{side}_ms"]["median"] / count for side in sides)
        rows.append(["for each token", *(f"{time:.2f} ms" for time in each), ""])
    return rows
