"""`ridgeline bench`: picks the cases and measures them. The report is plain JSON data."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..errors import ArgumentValueError
from ..spec.dtypes import dtype_name
from . import machine
from .case import Case
from .contest import Contest
from .suites import CONTENDERS, OURS, SUITES


def parse_shape(text: str, form: str = "ROWSxWIDTH", example: str = "4096x1024") -> Any:
    """As many extents as `example` has."""
    pattern = "[x,*]".join([r"\s*([1-9][0-9]{0,11})\s*"] * len(example.split("x")))
    if not (found := re.fullmatch(pattern, text, re.I)):
        raise ArgumentValueError(f"--shape: expected {form}, such as {example}, got {text!r}")
    return tuple(map(int, found.groups()))


def _known(names: Sequence[str], choices: Sequence[str], role: str) -> list[str]:
    for name in names:
        if name.lower() not in choices:
            raise ArgumentValueError(f"{role}: expected one of {', '.join(choices)}, got {name!r}")
    return list(dict.fromkeys(name.lower() for name in names))


def pick_cases(
    ops: Sequence[str],
    shapes: Sequence[str],
    dtype: torch.dtype,
    device: torch.device,
    backward: bool,
) -> list[Case]:
    """The cases of the row ops named, or of all, at the `--shape`s given or else at their own."""
    cases = []
    for op in _known(ops, [*SUITES, "gemm"], "op") or SUITES:
        suite = SUITES[op]
        defaults = suite.gpu_shapes if device.type == "cuda" else suite.cpu_shapes
        chosen = [parse_shape(shape) for shape in shapes] or defaults
        for _, width in chosen:
            if suite.needs_even_width and width % 2:
                raise ArgumentValueError(f"--shape: {op} expects an even width, got {width}")
        passes = (False, True) if backward and suite.matrices_moved[1] else (False,)
        cases += [Case(op, shape, dtype, device, both) for both in passes for shape in chosen]
    return cases


def pick_contenders(peers: str | None) -> list[str]:
    """Ridgeline, and the peers that `--peers` names."""
    if peers is None:
        return list(CONTENDERS)
    names = _known(peers.replace(",", " ").split(), [*CONTENDERS[1:], "none"], "--peers")
    return [OURS, *(name for name in names if name != "none")]


def _measure(case: Case, contenders: Sequence[str], rounds: int) -> dict[str, Any]:
    sets, contest = case.input_sets(), Contest(case.device)
    for name in contenders:
        if not (function := case.suite.contender(name, case.device)):
            continue
        calls = [partial(case.run, function, inputs) for inputs in sets]
        passed = contest.enter(name, partial(case.verify, function), calls, is_peer=name != OURS)
        if passed and case.device.type == "cuda" and not case.backward:
            repeats = 200 if case.bytes_moved < 2**24 else 10
            contest.time_the_host(name, partial(function, *sets[0]), repeats)

    copy, copied = case.copy_clock(len(sets))
    seconds = contest.run(rounds, copy=copy)
    copy_rate = copied / seconds.pop("copy")
    limit = case.bytes_moved / copy_rate
    for name, median in seconds.items():
        contest.results[name]["share"] = limit / median
    return {
        "op": case.op,
        "backward": case.backward,
        "shape": list(case.shape),
        "bytes": case.bytes_moved,
        "copy_gb_per_s": copy_rate / 1e9,
        "limit_us": limit * 1e6,
        "contenders": contest.results,
    }


def run(
    cases: Sequence[Case], contenders: Sequence[str], rounds: int, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Verifies and times the cases, in `rounds` turns for each contender. Gives the report."""
    measured = []
    for number, case in enumerate(cases, 1):
        progress(f"[{number}/{len(cases)}] {case}")
        measured.append(_measure(case, contenders, rounds))
    return {
        **machine.report("bench", cases[0].device),
        "dtype": dtype_name(cases[0].dtype),
        "cases": measured,
    }
