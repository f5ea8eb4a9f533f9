"""What `kernelize` did with each layer, and why."""

import re
from collections import Counter
from typing import NamedTuple

from torch import nn

from ..errors import ArgumentTypeError

# A module keeps its own (swapped, reason), so the report follows copies and pickles.
OUTCOME = "_ridgeline_outcome"


class Entry(NamedTuple):
    path: str
    layer: str  # the class's name
    swapped: bool
    reason: str


class Report(tuple[Entry, ...]):
    """An entry for each layer. Printed, repeated blocks share a line."""

    def __str__(self) -> str:
        if not self:
            return "no layer has been through kernelize"
        groups = Counter(
            (
                not entry.swapped,
                re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.path),
                entry.layer,
                entry.reason,
            )
            for entry in self
        )
        rows = [
            ("left alone" if left else "swapped", f"{count} x", path or "(model)", layer, reason)
            for (left, path, layer, reason), count in sorted(groups.items(), key=lambda g: g[0][0])
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        swapped = sum(entry.swapped for entry in self)
        return "\n".join([f"{swapped} of {len(self)} layers swapped", *lines])


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(
            f"{function}: model: expected a torch.nn.Module, got {type(model).__name__}"
        )


def kernel_report(model: nn.Module) -> Report:
    """The layers that `kernelize` swapped or left alone, with `.path`, `.swapped` and `.reason`."""
    check_model("kernel_report", model)
    return Report(
        Entry(path, type(module).__name__, *vars(module)[OUTCOME])
        for path, module in model.named_modules()
        if OUTCOME in vars(module)
    )
