"""Times whole jobs beside their peers, by the wall clock, after verifying each against stock.

python benchmarks/jobs.py step lora decode1b --json jobs.json
python benchmarks/jobs.py small --contenders Ridgeline
python benchmarks/jobs.py step --model smollm3 --batch 2
python benchmarks/jobs.py all --tiny --contenders Ridgeline

Each contender has a process of its own, since Liger patches transformers and a peer may crash or
hang. It fails if Ridgeline or stock does; a peer's failure is only reported.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from job_catalog import HERE, JOBS
from job_kinds import OURS, Decoding, Float8, Loss, Step
from jobs_plot import plot
from remote import Remote, RemoteError

from ridgeline import RidgelineError
from ridgeline.bench import machine
from ridgeline.bench.plot import check_can_plot
from ridgeline.bench.timing import estimate, take_turns
from ridgeline.cli.output import print_table, progress

Results = dict[str, list[float]]

# Relative to stock, which rounds to bfloat16 in other places. Unrelated vectors are 1.4 apart.
TOLERANCES = {
    "loss": 2e-3,
    "gradient_norm": 3e-2,
    "gradients": 0.3,
    "logits": 0.15,
    "worst_choice": 0.15,
}
# A product in float8 is 4% to 6% off, and a gradient has passed through a hundred of them.
IN_FLOAT8 = TOLERANCES | {"gradients": 0.7}
CACHES = ("RIDGELINE_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


@dataclass(frozen=True)
class Method:
    """How to time a job.

    Args:
        device: Where it runs.
        cache: The folder for the contenders' compile caches.
        rounds: Turns for each contender.
        calls: Timed calls in a turn.
        timeout: Seconds, after which a start or a turn has hung.
    """

    device: torch.device
    cache: Path
    rounds: int = 3
    calls: int = 3
    timeout: float = 240


def distances(actual: Results, expected: Results) -> dict[str, float]:
    """Of each result from stock's, as a share of that one's length. NaN if their sizes differ."""
    return {
        what: math.dist(actual[what], values) / (math.hypot(*values) or math.nan)
        if len(actual[what]) == len(values)
        else math.nan
        for what, values in expected.items()
    }


def faults(found: dict[str, float], tolerances: dict[str, float] = TOLERANCES) -> list[str]:
    """A sentence for each distance that is too large, or NaN."""
    return [
        f"{what}: {distance:.3g} from stock's, above {tolerances[what]}"
        for what, distance in found.items()
        if not distance <= tolerances[what]
    ]


class Entrant:
    """A contender's process, and its entry in the report. After a failure, calls give None."""

    def __init__(self, name: str, method: Method) -> None:
        self.name = name
        self.entry: dict[str, Any] = {"status": "ok"}
        variables = {each: str(method.cache / name / each.lower()) for each in CACHES}
        self.remote = Remote(HERE / "job_worker.py", variables, method.timeout)

    @property
    def is_ok(self) -> bool:
        return self.entry["status"] == "ok"

    def fail(self, status: str, error: str) -> None:
        self.entry |= {"status": status, "error": error}
        self.remote.close()

    def call(self, method: str, **arguments: Any) -> Any:
        try:
            return self.remote.call(method, **arguments) if self.is_ok else None
        except RemoteError as error:
            reason = str(error).removeprefix("NotImplementedError: ")
            return self.fail("fails" if reason == str(error) else "not run", reason)

    def start(self, expected: Results | None, tolerances: dict[str, float]) -> Results | None:
        """Makes the first call, and verifies a warm one against `expected`. Gives its results."""
        if not (found := self.call("start")):
            return None
        results = found.pop("results")
        apart = distances(results, expected or results)
        if wrong := faults(apart, tolerances):
            return self.fail("wrong", "; ".join(wrong))
        figures = {what: values[0] for what, values in results.items() if len(values) == 1}
        self.entry |= {**found, **figures, "distance_from_stock": apart}
        return results


def has_room(memories: Sequence[tuple[int, int, int] | None]) -> bool:
    """Whether one more like these fits on the GPU. They are as `Worker.memory` gives them."""
    if not (known := [memory for memory in memories if memory]):
        return True
    held, added, free = zip(*known, strict=True)
    return max(held) + 1.1 * max(added) < min(free)


def time_together(entrants: Sequence[Entrant], method: Method) -> None:
    """They take turns, and then their processes end."""
    turns = {each.name: partial(each.call, "turn", calls=method.calls) for each in entrants}
    for entrant, taken in zip(entrants, take_turns(turns, method.rounds).values(), strict=True):
        if entrant.is_ok:
            samples = [time for times, _ in taken for time in times]
            entrant.entry |= {
                "ms": estimate(samples).scaled(1),
                "samples_ms": samples,
                "peak_gib": max(peak for _, peak in taken),
                "took_turns_with": [each.name for each in entrants if each is not entrant],
            }
        entrant.remote.close()


def compare(job: Step, wanted: Sequence[str] | None, method: Method) -> dict[str, dict[str, Any]]:
    """Verifies and times a job's contenders. As many take turns as fit on the GPU together.

    Args:
        job: Its first contender always runs, since the others are verified against it.
        wanted: The other contenders to run, or None for all.
        method: How to time them.

    Returns:
        Each contender's entry, whose "status" is "ok", "wrong", "fails" or "not run".
    """
    first, *others = job.contenders
    tolerances = IN_FLOAT8 if isinstance(job, Float8) else TOLERANCES
    with ExitStack() as stack:
        entrants = []
        for name in (first, *(name for name in others if wanted is None or name in wanted)):
            entrants.append(Entrant(name, method))
            stack.callback(entrants[-1].remote.close)
        given = {"job": job, "device": str(method.device)}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: each.call("create", contender=each.name, **given), entrants))
        expected, waiting = None, []
        for entrant in entrants:
            if entrant.name != first and not expected:
                entrant.fail("not run", f"{first} failed, so there is nothing to verify it against")
                continue
            if not has_room([each.call("memory") for each in waiting]):
                time_together(waiting, method)
                waiting = []
            progress(f"  {entrant.name}")
            if results := entrant.start(expected, tolerances):
                expected = expected or results
                waiting.append(entrant)
        time_together(waiting, method)
    return {entrant.name: entrant.entry for entrant in entrants}


def describe(job: Step) -> dict[str, Any]:
    """The job's kind and settings, as JSON data."""
    source = job.source.removeprefix(f"{HERE.parent}/")
    dtype = str(job.dtype).removeprefix("torch.")
    return {"kind": type(job).__name__, **asdict(job), "source": source, "dtype": dtype}


def has_failed(contenders: dict[str, dict[str, Any]]) -> bool:
    """Whether stock or Ridgeline crashed, hung or was wrong."""
    judged = contenders.keys() & {next(iter(contenders)), OURS}
    return any(contenders[name]["status"] in ("fails", "wrong") for name in judged)


def print_report(report: dict[str, Any]) -> None:
    rows, problems = [], []
    for job, measured in report["jobs"].items():
        ours = measured["contenders"].get(OURS, {}).get("ms")
        for name, entry in measured["contenders"].items():
            if entry["status"] != "ok":
                rows.append([job, name, entry["status"], "", "", ""])
                problems.append(f"{job}, {name}: {entry['error']}")
                continue
            time = entry["ms"]["median"]
            ratio = f"{time / ours['median']:.2f}x" if ours and name != OURS else ""
            figures = f"{entry['peak_gib']:.1f}", f"{entry['first_call_s']:.1f}"
            rows.append([job, name, f"{time:.2f}", ratio, *figures])
    print(f"{report['machine']['name']}\n")
    headers = ["job", "contender", "ms a step", "our speed-up", "peak GiB", "first call, s"]
    print_table(headers, rows, text_columns=2)
    print("", *problems, sep="\n")


def adjusted(job: Step, options: argparse.Namespace) -> Step:
    """The job with the command line's changes."""
    job = replace(job.tiny() if options.tiny else job, source=options.model or job.source)
    if options.layers:
        job = replace(job, changes={**job.changes, "num_hidden_layers": options.layers})
    if options.new_tokens and isinstance(job, Decoding):
        job = replace(job, new_tokens=options.new_tokens)
    return replace(job, batch=options.batch or job.batch, tokens=options.tokens or job.tokens)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    everyone = list(dict.fromkeys(name for job in JOBS.values() for name in job.contenders))
    add = parser.add_argument
    add("jobs", nargs="+", choices=["all", *JOBS], metavar="JOB", help=f"all, {', '.join(JOBS)}")
    add("--contenders", nargs="+", choices=everyone, help="stock always runs; the default is all")
    add("--model", help="a Hub id, a folder with a config.json, or a model type such as smollm3")
    add("--layers", type=positive, help="cut the model to this many")
    add("--batch", type=positive)
    add("--tokens", type=positive)
    add("--new-tokens", type=positive, help="for decoding")
    add("--tiny", action="store_true", help="shrink the job, to try it on a CPU")
    add("--device", help="cpu, cuda or cuda:N")
    add("--rounds", type=positive, default=Method.rounds, help="turns for each contender")
    add("--calls", type=positive, default=Method.calls, help="timed calls in a turn")
    add("--timeout", type=float, default=Method.timeout, help="seconds for a start or a turn")
    add("--cache", type=Path, help="keep the compile caches here; by default they start empty")
    add("--json", type=Path, help="write the report here, after each job")
    add("--plot", type=Path, help="draw the speed-ups over stock here")
    options = parser.parse_args(arguments)
    options.jobs = list(JOBS if "all" in options.jobs else dict.fromkeys(options.jobs))
    losses = [name for name in options.jobs if isinstance(JOBS[name], Loss)]
    if losses and (options.model or options.layers):
        parser.error(f"--model and --layers do not apply to {losses[0]}, which has no model")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: expected a file in a folder that exists, got {options.json}")
    if options.plot:
        check_can_plot(options.plot)
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    device = machine.pick_device(options.device)
    report = {**machine.report("jobs", device), "jobs": {}}
    for name in options.jobs:
        progress(name)
        job = adjusted(JOBS[name], options)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            cache = (options.cache or Path(empty)).absolute()
            method = Method(device, cache, options.rounds, options.calls, options.timeout)
            contenders = compare(job, options.contenders, method)
        report["jobs"][name] = {"job": describe(job), "contenders": contenders}
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
    print_report(report)
    if options.plot:
        plot([report], options.plot)
    return int(any(has_failed(job["contenders"]) for job in report["jobs"].values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RidgelineError as error:
        sys.exit(str(error))
