"""Compares a recipe with the forward that it would replace, in outputs and gradients."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..accuracy import check_no_worse, random_rows
from ..errors import AccuracyError
from . import patch
from .recipe import Recipe
from .small_steps import at_any_size
from .trials import UNIT, Draw, Forward, Trial, settings_of


@contextmanager
def plain_autograd(device: torch.device) -> Iterator[None]:
    """Undoes whichever modes the caller of `kernelize` is in."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        # On autograd's own thread, the backward kernels of all probes would compile one by one.
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast(device.type, enabled=False),
        device,
        at_any_size(),
    ):
        if device.type == "cuda":
            torch.cuda.current_stream(device).query()  # cuBLAS warns in a thread with no context
        yield


def _run(trial: Trial, forward: Forward, is_ours: bool) -> dict[str, Any]:
    members = [trial.layer.get_submodule(name) for name in trial.swaps]
    for member, swapped in zip(members, trial.swaps.values(), strict=True):
        if is_ours:
            patch.install(member, swapped)
        else:
            patch.remove(member)
    return trial.run(forward, trial.layer, **trial.inputs)


def _with_gradients(
    trial: Trial, results: dict[str, Any], dys: dict[str, Tensor]
) -> dict[str, Any]:
    leaves = {**trial.inputs, **dict(trial.layer.named_parameters())}
    outputs = [results[name] for name in dys]
    incoming = [dy.to(y.dtype) for dy, y in zip(dys.values(), outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, [*leaves.values()], incoming, materialize_grads=True)
    return results | {
        f"{name} gradient": gradient if name in trial.inputs else gradient.flatten()
        for name, gradient in zip(leaves, gradients, strict=True)
    }


def _compare(trial: Trial, ours: Forward, theirs: Forward, draw: Draw) -> None:
    shared = {id(x): x for part in trial.modules() for x in settings_of(part).values()}
    precise = copy.deepcopy(trial, shared).double()
    sides = [_run(trial, ours, True), _run(trial, theirs, False), _run(precise, theirs, False)]
    if sides[0].keys() != sides[1].keys():
        raise AccuracyError(f"it differs in {min(sides[0].keys() ^ sides[1].keys())}")
    dys = {name: draw(y.shape, UNIT) for name, y in sides[1].items() if isinstance(y, Tensor)}
    dys.pop("logits", None)  # their gradient would drown that of the loss
    sides = [
        _with_gradients(*pair, dys) for pair in zip((trial, trial, precise), sides, strict=True)
    ]
    for name, original in sides[1].items():
        if not isinstance(original, Tensor):
            if sides[0][name] != original:
                raise AccuracyError(f"{name}: expected {original}, got {sides[0][name]}")
        elif sides[0][name].shape != original.shape:
            raise AccuracyError(f"{name}: expected shape {list(original.shape)}")
        else:
            rows = [side[name].flatten(min(2, original.ndim - 1)) for side in sides]
            check_no_worse(rows[0], rows[1], rows[2], name)


def run_forward(
    module: nn.Module,
    recipe: Recipe,
    base: type[nn.Module],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Checks only that the recipe's kernels are there."""

    def ones(shape: tuple[int, ...], _: Any) -> Tensor:
        return torch.ones(shape, dtype=dtype)

    with plain_autograd(device), torch.no_grad():
        for trial in recipe.trials(module, base, recipe.forward, ones):
            _run(trial, recipe.forward, True)


def probe(
    module: nn.Module,
    recipe: Recipe,
    base: type[nn.Module],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Raises if the recipe differs. It leaves the global random state alone."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(shape: tuple[int, ...], scales: tuple[float, float]) -> Tensor:
        return random_rows(shape, dtype, device, generator, scales)

    with plain_autograd(device):
        for trial in recipe.trials(module, base, recipe.forward, draw):
            _compare(trial, recipe.forward, base.forward, draw)
