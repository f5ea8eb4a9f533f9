"""Draws each contender's speed-up over stock, from one or more reports of jobs.py.

python benchmarks/jobs_plot.py training.json decoding.json --plot jobs.png

A job that is in several reports is taken from the last.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from job_kinds import OURS

from ridgeline import RidgelineError
from ridgeline.bench.plot import check_can_plot

OUR_COLOR = "#e4572e"
PEER_COLORS = ("#b4bcc5", "#56626f", "#7fa6c9", "#9c8fb8", "#8fb39a")


def speed_ups(reports: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Over each job's first contender. Whatever failed or was wrong has none."""
    found = {}
    for job, measured in {k: x for report in reports for k, x in report["jobs"].items()}.items():
        (_, stock), *others = measured["contenders"].items()
        timed = {name: entry["ms"]["median"] for name, entry in others if entry["status"] == "ok"}
        if stock["status"] == "ok" and timed:
            found[job] = {name: stock["ms"]["median"] / ms for name, ms in timed.items()}
    return found


def plot(reports: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    jobs = speed_ups(reports)
    peers = dict.fromkeys(name for each in jobs.values() for name in each if name != OURS)
    colors = {name: PEER_COLORS[at % len(PEER_COLORS)] for at, name in enumerate(peers)}
    colors[OURS] = OUR_COLOR
    rows = sum(len(each) + 1 for each in jobs.values())
    figure = Figure(figsize=(8, 1 + 0.15 * rows), dpi=160, layout="constrained")
    axes, bars, middles, row = figure.subplots(), {}, [], 0
    for contenders in jobs.values():
        middles.append(row + (len(contenders) - 1) / 2)
        for name, ratio in contenders.items():
            bars[name] = axes.barh(row, ratio - 1, 0.9, left=1, color=colors[name])
            weight = "bold" if name == OURS else "normal"
            axes.bar_label(bars[name], [f"{ratio:.2f}x"], padding=3, fontsize=8, fontweight=weight)
            row += 1
        row += 1
    machines = ", ".join(dict.fromkeys(report["machine"]["name"] for report in reports))
    axes.set_title(f"Speed-up over stock, {machines}", loc="left", fontsize=11, fontweight="bold")
    axes.set_xscale("log")
    axes.set_xlim(axes.get_xlim()[0] / 1.3, 1.2 * axes.get_xlim()[1])
    axes.set_xlabel("on a logarithmic scale", fontsize=8)
    axes.tick_params(which="both", left=False, bottom=False, labelbottom=False)
    axes.set_yticks(middles, list(jobs))
    axes.set_ylim(row - 0.5, -1.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[:].set_visible(False)
    names = [name for name in colors if name in bars]
    handles = [bars[name] for name in names]
    figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path, required=True, help="the picture to write")
    options, reports = parser.parse_args(), []
    check_can_plot(options.plot)
    for path in options.reports:
        try:
            reports.append(json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {path} as JSON: {error}")
        if not (isinstance(reports[-1], dict) and "jobs" in reports[-1]):
            parser.error(f"{path}: expected a report of jobs.py")
    plot(reports, options.plot)


if __name__ == "__main__":
    try:
        main()
    except RidgelineError as error:
        sys.exit(str(error))
