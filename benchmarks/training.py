"""A training step of whole models: stock, torch.compile, Liger and Ridgeline, taking turns.

python benchmarks/training.py --json training.json --plot training.png
python benchmarks/training.py --models gemma3-1b --contenders Liger Ridgeline --parts step

Liger patches modules, so each contender has a process of its own. All have empty compile caches.
Stock always runs, since the others are checked against it. The parts are:

step     forward with labels, backward and zero_grad, in bfloat16: time and peak memory
start    the first step with nothing else running, and Ridgeline's again with its cache warm
decode   eager greedy `generate` at batch 1
trainer  peak memory of Liger and Ridgeline over three steps of `Trainer(bf16=True)`

The last three are for the first model only.
"""

import argparse
import json
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from remote import Remote, RemoteError
from training_plot import plot

from ridgeline.bench import machine
from ridgeline.bench.plot import check_can_plot
from ridgeline.bench.timing import estimate, take_turns

HERE = Path(__file__).parent
MODELS = ("reference-model", "qwen3-0.6b", "gemma3-1b")
CONTENDERS = STOCK, COMPILE, LIGER, OURS = ("stock", "torch.compile", "Liger", "Ridgeline")
PARTS = ("step", "start", "decode", "trainer")
# Relative to stock, which rounds to bfloat16 in other places. Unrelated vectors are 1.4 apart.
TOLERANCES = {"loss": 2e-3, "gradient_norm": 3e-2, "sample": 0.3, "logits": 0.15}
STARTED = time.perf_counter()


class Entrant:
    """A contender's process and its results. After a failure, calls do nothing and give None."""

    def __init__(self, name: str, folder: Path, cache: Path, options: argparse.Namespace) -> None:
        self.name, self.folder, self.label = name, folder, f"{folder.name} {name}"
        self.results: dict[str, Any] = {}
        self.sample: list[float] = []
        caches = ("RIDGELINE_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        variables = {variable: str(cache / variable.lower()) for variable in caches}
        self.remote = Remote(HERE / "training_contender.py", variables, options.timeout)

    def note(self, **results: Any) -> None:
        self.results |= results
        shown = (
            f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in results.items()
            if value is not None and not isinstance(value, list)
        )
        elapsed = time.perf_counter() - STARTED
        print(f"[{elapsed:4.0f} s] {self.label}: {', '.join(shown)}\n", end="", flush=True)

    def call(self, method: str, **arguments: Any) -> Any:
        if "error" not in self.results:
            try:
                return self.remote.call(method, **arguments)
            except RemoteError as error:
                self.note(error=f"{method}: {error}")
        return None

    def agrees(self, what: str, actual: Sequence[float], expected: Sequence[float]) -> bool:
        distance = math.dist(actual, expected) / math.hypot(*expected)
        self.results.setdefault("distance_from_stock", {})[what] = distance
        if not distance <= TOLERANCES[what]:
            self.note(error=f"{what}: {distance:.3g} from stock's, above {TOLERANCES[what]}")
        return "error" not in self.results


def together(work: Callable[[Entrant], Any], entrants: Iterable[Entrant]) -> list[Any]:
    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(work, entrants))


def first_step(entrant: Entrant, how: str = "beside others") -> None:
    if results := entrant.call("first_step"):
        entrant.sample = results.pop("sample")
        entrant.note(**results, first_step_ran=how)


def through_trainer(entrant: Entrant) -> None:
    for weights in ("bfloat16", "float32"):
        if results := entrant.call("trainer", weights=weights, steps=3):
            entrant.note(**{f"{weights}_weights_{key}": value for key, value in results.items()})


def ran_out_of_memory(entrant: Entrant) -> bool:
    """Forgets that failure, for another try."""
    error = entrant.results.get("error", "")
    if not re.match(r"(first_step|trainer): .*(out of memory|ALLOC)", error):
        return False
    del entrant.results["error"]
    return True


def prepare(entrants: Sequence[Entrant], trainers: Sequence[Entrant]) -> None:
    """torch.compile needs the GPU's memory only late, so the rest runs meanwhile, largest first."""
    waiting = [entrant for entrant in entrants if not entrant.sample]
    with ThreadPoolExecutor(64) as pool:
        compiles = pool.map(first_step, [each for each in waiting if each.name == COMPILE])
        for entrant in (each for each in waiting if each.name == STOCK):
            first_step(entrant)
        for entrant in trainers:
            through_trainer(entrant)
        for entrant in (each for each in waiting if each.name in (LIGER, OURS)):
            first_step(entrant)
        list(compiles)
    for entrant in filter(ran_out_of_memory, waiting):
        first_step(entrant, "as a second try, partly compiled")
    for entrant in filter(ran_out_of_memory, trainers):
        through_trainer(entrant)


def verify(entrant: Entrant, stock: Entrant) -> None:
    if entrant.sample and not stock.sample:
        entrant.note(error="stock failed, so there is nothing to check against")
    elif entrant.sample:
        for what in ("loss", "gradient_norm"):
            entrant.agrees(what, [entrant.results[what]], [stock.results[what]])
        entrant.agrees("sample", entrant.sample, stock.sample)


def time_steps(entrants: Sequence[Entrant], rounds: int, count: int) -> None:
    turns = {each.name: partial(each.call, "steps", count=count) for each in entrants}
    for entrant, taken in zip(entrants, take_turns(turns, rounds).values(), strict=True):
        if all(taken):
            samples = [1e3 * seconds for times, _ in taken for seconds in times]
            peak = max((peak for _, peak in taken if peak), default=None)
            entrant.note(step_ms=estimate(samples).median, peak_gib=peak, step_samples_ms=samples)


def time_decoding(entrants: Sequence[Entrant], rounds: int, count: int) -> None:
    outputs = together(lambda each: each.call("warm_decoding", count=count), entrants)
    if not outputs[0]:
        return
    stock_tokens, stock_logits = outputs[0]
    for entrant, output in zip(entrants, outputs, strict=True):
        if output:
            # Random weights give near ties, and past the first other token the texts differ.
            tokens, logits = output
            same = next((i for i in range(count) if tokens[i] != stock_tokens[i]), count)
            pair = ([x for row in rows[: same + 1] for x in row] for rows in (logits, stock_logits))
            entrant.agrees("logits", *pair)
    turns = {each.name: partial(each.call, "decode", count=count) for each in entrants}
    for entrant, taken in zip(entrants, take_turns(turns, rounds).values(), strict=True):
        if all(taken):
            samples = [1e3 * seconds for seconds in taken]
            entrant.note(decode_ms=estimate(samples).median, decode_samples_ms=samples)


def summarize(report: dict[str, Any]) -> None:
    for model, contenders in report["models"].items():
        for key, peers in (("step_ms", (STOCK, COMPILE, LIGER)), ("decode_ms", (STOCK, LIGER))):
            times = {name: each[key] for name, each in contenders.items() if key in each}
            ratios = [
                f"{times[peer] / times[OURS]:.3f}x {peer}"
                for peer in peers
                if peer in times and OURS in times
            ]
            if ratios:
                print(f"{model}, {key.removesuffix('_ms')}: {OURS} is {', '.join(ratios)}")


def run(options: argparse.Namespace, stack: ExitStack) -> dict[str, Any]:
    parts, device = set(options.parts), machine.pick_device(options.device)
    folders = [Path(each) if Path(each).is_dir() else HERE / each for each in options.models]
    names = [name for name in CONTENDERS if name == STOCK or name in options.contenders]
    if "step" not in parts:
        folders, names = folders[:1], [name for name in names if name != COMPILE]
    caches = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
    everyone: list[Entrant] = []

    def enter(name: str, folder: Path, role: str = "") -> Entrant:
        entrant = Entrant(name, folder, caches / folder.name / name, options)
        entrant.label += role
        stack.callback(entrant.remote.close)
        everyone.append(entrant)
        return entrant

    stepping = folders if parts - {"trainer"} else []
    models = {folder.name: [enter(name, folder) for name in names] for folder in stepping}
    first = models.get(folders[0].name, [])
    alone, warm, trainers = [], [], []
    if "start" in parts:
        # Whoever goes first also reads PyTorch's libraries from the disk.
        alone = [enter(STOCK, folders[0], " (rehearsal)")]
        alone += [entrant for entrant in first if entrant.name in (STOCK, OURS)]
        warm = [enter(OURS, folders[0], " (warm cache)")] if OURS in names else []
    if "trainer" in parts:
        trainers = [enter(n, folders[0], " (Trainer)") for n in names if n in (LIGER, OURS)]
    report = {
        "format": 1,
        "kind": "training",
        "machine": machine.describe(device),
        "batch": [options.batch, options.tokens],
        "models": {model: {e.name: e.results for e in each} for model, each in models.items()},
        "warm_cache": {entrant.name: entrant.results for entrant in warm},
        "trainer": {entrant.name: entrant.results for entrant in trainers},
    }

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")

    def create(entrant: Entrant) -> None:
        sizes = {"device": device.type, "batch": options.batch, "tokens": options.tokens}
        entrant.call("create", name=entrant.name, folder=str(entrant.folder), **sizes)
        if entrant in trainers:
            entrant.call("import_trainer")

    save()
    together(create, everyone)
    for entrant in alone + warm:
        first_step(entrant, "alone")
    for entrant in alone[:1] + warm:
        entrant.remote.close()
    save()
    prepare([entrant for each in models.values() for entrant in each], trainers)
    for entrant in trainers:
        entrant.remote.close()
    for entrants in models.values():
        for entrant in entrants[1:] + (warm if entrants is first else []):
            verify(entrant, entrants[0])
        if "step" in parts:
            time_steps(entrants, options.rounds, options.steps)
        save()
    if "decode" in parts:
        eager = [entrant for entrant in first if entrant.name != COMPILE]
        time_decoding(eager, options.decode_rounds, options.new_tokens)
        save()
    return report


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="folders that hold a config.json")
    add("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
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
    with ExitStack() as stack:
        report = run(options, stack)
    summarize(report)
    if options.plot:
        plot(report, options.plot)
    groups = [*report["models"].values(), report["warm_cache"], report["trainer"]]
    sys.exit(any("error" in results for group in groups for results in group.values()))


if __name__ == "__main__":
    main()
