"""ridgeline bench REPO_OR_PATH"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import AccuracyError
from .output import print_json, print_table, printable, progress

if TYPE_CHECKING:
    import torch

    from ..hub.request import Request


def bench_package(
    subject: "Request | Path",
    device: "torch.device",
    trust: bool | frozenset[str],
    check: bool,
    rounds: int,
    as_json: bool,
) -> None:
    from ..bench import package

    with redirect_stdout(sys.stderr):  # what a script prints is no part of the report
        report = package.run(subject, device, trust, check, rounds, progress)
    (print_json if as_json else _print_report)(report)
    if failed := [workload for workload in report["workloads"] if "error" in workload]:
        causes = "".join(f"\n  {workload['name']}: {workload['error']}" for workload in failed)
        raise AccuracyError(f"{len(failed)} workload(s) were not timed:{causes}")


def _row(workload: dict[str, Any]) -> list[str]:
    ours, theirs = (workload.get(key, {}).get("median") for key in ("us", "reference_us"))
    return [
        printable(workload["name"]),
        workload["status"],
        workload.get("clock", "-"),
        *(f"{figure:.1f}" if figure else "-" for figure in (ours, theirs)),
        f"{theirs / ours:.2f}x" if ours and theirs else "-",
    ]


def _print_report(report: dict[str, Any]) -> None:
    print(f"{report['package']}, {report['variant']}, {report['machine']['name']}: microseconds\n")
    headers = ["workload", "result", "clock", "kernel", "reference", "speed-up"]
    print_table(headers, map(_row, report["workloads"]), text_columns=3)
