"""Draws the step times and peak memory in a report of training.py.

python benchmarks/training_plot.py training.json training.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

TITLES = {"reference-model": "Llama 3.2 1B", "qwen3-0.6b": "Qwen3 0.6B", "gemma3-1b": "Gemma 3 1B"}
COLORS = {
    "stock": "#c4c9cf",
    "torch.compile": "#8e99a5",
    "Liger": "#56626f",
    "Ridgeline": "#e4572e",
}
PANELS = {"step_ms": ("Training step, ms", "{:.0f}"), "peak_gib": ("Peak memory, GiB", "{:.1f}")}


def draw(axes: Any, models: dict[str, Any], key: str) -> None:
    title, style = PANELS[key]
    for row, contenders in enumerate(models.values()):
        height = 1 / (len(contenders) + 1)
        for index, (name, results) in enumerate(contenders.items()):
            value = results.get(key)
            place = row + (index - (len(contenders) - 1) / 2) * height
            label = None if row else name
            bar = axes.barh(place, value or 0, 0.9 * height, color=COLORS[name], label=label)
            text = style.format(value) if value else "failed" if "error" in results else "not run"
            weight = "bold" if name == "Ridgeline" else "normal"
            axes.bar_label(bar, [text], padding=3, fontsize=9, fontweight=weight)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_yticks(range(len(models)), [TITLES.get(model, model) for model in models])
    axes.set_ylim(len(models) - 0.5, -0.5)
    axes.set_xlim(0, 1.08 * axes.get_xlim()[1])
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    models = report["models"]
    figure = Figure(figsize=(9, 1 + 0.9 * len(models)), dpi=160, layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, key in zip(panels, PANELS, strict=True):
        draw(axes, models, key)
    batch, tokens = report["batch"]
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=len(COLORS),
        frameon=False,
        title=f"{report['machine']['name']}, bfloat16, {batch} x {tokens} tokens. Less is better.",
        title_fontsize=9,
    )
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    plot(json.loads(options.report.read_text()), options.picture)
