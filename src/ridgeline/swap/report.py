"""What `kernelize` did with each layer, and why."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ..errors import ArgumentTypeError
from ..generation.entry import outcome_of
from ..recipes.fusion import (
    ATTENTION,
    EXPERTS,
    LINEAR_LOSS,
    MLPS,
    NORMS,
    PADDING,
    RESIDUAL,
    SOFTMAX_ATTENTION,
)
from ..recipes.padding import obstacle_in
from .access import has_original_forward
from .functions import functions_of, modules_and_functions
from .notes import notes_on_projections
from .patch import OUTCOME, Patch, patch_of
from .repositories import Repository
from .trainers import outcome_under_trl

NO_KERNEL = "no kernel for this layer"
_UNFUSED_LOSS = (
    f"no {LINEAR_LOSS} so far: every training call has run the original code, as one does with no "
    "labels, or with tensors that the kernel does not take"
)
# What the summary counts, and the layer names that each stands for.
KINDS = {
    "Norms": NORMS,
    "MLP": MLPS,
    "RoPE": (ATTENTION,),
    "Attention": (SOFTMAX_ATTENTION,),
    "Residual": (RESIDUAL,),
    "Loss": (LINEAR_LOSS,),
    EXPERTS: (EXPERTS,),  # which most models lack, so it is listed only where it is fused
}


class Entry(NamedTuple):
    path: str
    layer: str  # the class's name
    swapped: bool
    reason: str


def fused_kinds(entries: Iterable[Entry]) -> dict[str, int]:
    """How many of these layers run Ridgeline's own kernels, for each of `KINDS`."""
    fused = [{*x.reason.partition(",")[0].split(" and ")} for x in entries if x.swapped]
    counts = {kind: sum(not x.isdisjoint(names) for x in fused) for kind, names in KINDS.items()}
    return {kind: count for kind, count in counts.items() if count or kind != EXPERTS}


class Report(tuple[Entry, ...]):
    """An entry for each layer. Printed, it opens with a summary, and like layers share a line."""

    def __str__(self) -> str:
        if not self:
            return "no layer has been through kernelize"
        lines = [f"{sum(entry.swapped for entry in self)} of {len(self)} layers swapped"]
        if any((kinds := fused_kinds(self)).values()):
            lines.append(", ".join(f"{kind}: {n or 'not fused'}" for kind, n in kinds.items()))
        lines += _table([entry for entry in self if entry.reason != NO_KERNEL])
        plain = Counter(entry.layer for entry in self if entry.reason == NO_KERNEL).most_common()
        if plain:
            listed = ", ".join(f"{count} x {layer}" for layer, count in plain)
            lines.append(f"left alone  {listed}: {NO_KERNEL}")
        return "\n".join(lines)


def _table(entries: list[Entry]) -> list[str]:
    groups = Counter(
        (not x.swapped, re.sub(r"(?<![^.])\d+(?![^.])", "*", x.path), x.layer, x.reason)
        for x in entries
    )
    rows = [
        ("left alone" if left else "swapped   ", f"{count} x", path or "(model)", layer, reason)
        for (left, path, layer, reason), count in sorted(groups.items(), key=lambda g: g[0][0])
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(
            f"{function}: model: expected a torch.nn.Module, got {type(model).__name__}"
        )


def _outcome(module: nn.Module) -> tuple[bool, str]:
    """What `kernelize` decided, less a fused loss that no call has run."""
    if under_trl := outcome_under_trl(module):
        return under_trl
    swapped, reason = vars(module)[OUTCOME]
    patch = patch_of(module)
    if swapped and has_original_forward(module):
        return False, "something has put its own forward back; call kernelize again"
    if swapped:
        reason = "; ".join([reason, *notes_on_projections(module)])
    if swapped and (obstacle := obstacle_in(module)):
        reason += f"; padding is computed, since {obstacle}"
    if not (patch and patch.stand_in and patch.stand_in.has_fused_loss is False):
        return swapped, reason
    reason = reason.replace(f" and {PADDING}", "")  # which needs it
    if reason.startswith(first := f"{LINEAR_LOSS} and "):
        return swapped, f"{reason.removeprefix(first)}; {_UNFUSED_LOSS}"
    return False, "; ".join([_UNFUSED_LOSS, *reason.split("; ")[1:]])  # a note may say why


def kernel_report(model: nn.Module) -> Report:
    """Say what `kernelize` did with each layer, and on which loop `generate` last ran.

    Args:
        model: A kernelized model, or a part of one.

    Returns:
        A tuple of entries with `.path`, `.layer`, `.swapped` and `.reason`. It prints as a summary.
    """
    check_model("kernel_report", model)
    entries = []
    for path, module in modules_and_functions(model):
        name = type(module).__name__
        if OUTCOME in vars(module):
            entries.append(Entry(path, name, *_outcome(module)))
        if last_call := outcome_of(module):
            entries.append(Entry(f"{path}.generate".lstrip("."), name, *last_call))
    return Report(entries)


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


def _repository_of(patch: Patch) -> Repository | None:
    return patch.stand_in and patch.stand_in.repository


def get_kernelized_layers(model: nn.Module) -> KernelizedLayers:
    """List what is swapped now.

    Args:
        model: Any PyTorch module.

    Returns:
        Its swapped layers by their path, and its functions by their owner's path and their name.
    """
    check_model("get_kernelized_layers", model)
    found = KernelizedLayers()
    for path, module in model.named_modules():
        if (patch := patch_of(module)) and patch.stand_in and patch.stand_in.names != ():
            found.layers[path] = KernelizedLayer(module, _repository_of(patch))
        for name, function in functions_of(module).items():
            if patch := patch_of(function):
                found.funcs[path, name] = KernelizedFunc(function, _repository_of(patch))
    return found
