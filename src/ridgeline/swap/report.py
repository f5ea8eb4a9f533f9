"""What `kernelize` did with each layer, and why."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ..errors import ArgumentTypeError
from .functions import functions_of, modules_and_functions
from .patch import patch_of
from .repositories import Repository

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
        for path, module in modules_and_functions(model)
        if OUTCOME in vars(module)
    )


@dataclass(frozen=True)
class KernelizedLayer:
    module: nn.Module
    repo: Repository | None  # none for a kernel of Ridgeline's own


@dataclass(frozen=True)
class KernelizedFunc(KernelizedLayer):
    pass


@dataclass(frozen=True)
class KernelizedLayers:
    layers: dict[str, KernelizedLayer] = field(default_factory=dict)
    funcs: dict[tuple[str, str], KernelizedFunc] = field(default_factory=dict)


def get_kernelized_layers(model: nn.Module) -> KernelizedLayers:
    """What is swapped now: layers by their path, and functions by their owner's path and name."""
    check_model("get_kernelized_layers", model)
    found = KernelizedLayers()
    for path, module in model.named_modules():
        if patch := patch_of(module):
            found.layers[path] = KernelizedLayer(module, patch.repository)
        for name, function in functions_of(module).items():
            if patch := patch_of(function):
                found.funcs[path, name] = KernelizedFunc(function, patch.repository)
    return found
