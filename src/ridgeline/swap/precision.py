"""`precision="float8"`: which linear layers take it, and what it costs them in accuracy."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..accuracy import relative_error
from ..blocks import Linear, float8
from ..blocks.products import is_tuned
from ..errors import AccuracyError, ArgumentValueError, UnsupportedError
from ..integrations import linears
from ..ops.matmul.planning.scales import BLOCK
from ..recipes.fusion import ATTENTION, LINEAR_LOSS, MLPS, RESIDUAL, SOFTMAX_ATTENTION
from .judge import Verdict, Wishes
from .notes import projections_in
from .probe import plain_autograd

PRECISIONS = (None, "float8")

_HOSTS = {*MLPS, ATTENTION, SOFTMAX_ATTENTION, RESIDUAL}
_PROBED_TOKENS, _WIDEST_PROBE = 256, 1024
_LARGEST_ERROR = 0.12  # twice that of a sum of products of e4m3 and e5m2


def check_precision(precision: object) -> None:
    if not (isinstance(precision, str | None) and precision in PRECISIONS):
        raise ArgumentValueError(
            f"kernelize: precision: expected None or 'float8', got {precision!r}"
        )


def _is_a_host(module: nn.Module, verdict: Verdict) -> bool:
    """A layer that holds the embedding is a whole model, whose projection may be its head."""
    names = (verdict.stand_in and verdict.stand_in.names) or ()
    is_whole = LINEAR_LOSS in names or any(isinstance(x, nn.Embedding) for x in module.children())
    return not (is_whole or _HOSTS.isdisjoint(names))


def _errors(weight: Tensor, device: torch.device) -> list[float]:
    """Of the output and both gradients, for a corner of the weight and normal inputs."""
    generator = torch.Generator("cpu").manual_seed(0)
    outputs, inputs = (min(size, _WIDEST_PROBE) for size in weight.shape)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

    with plain_autograd(device):
        has_values = type(weight.data) is Tensor and not weight.is_meta
        corner = weight.detach()[:outputs, :inputs] if has_values else None
        if corner is None or not 0 < float(corner.float().norm()) < torch.inf:
            corner = draw(outputs, inputs)
        x, matrix, dy = (
            each.to(device, weight.dtype, copy=True).contiguous().requires_grad_()
            for each in (draw(_PROBED_TOKENS, inputs), corner, draw(_PROBED_TOKENS, outputs))
        )
        (y,) = float8.projected(x, [Linear(matrix)])
        found = y, *torch.autograd.grad(y, (x, matrix), dy)
        x, matrix, dy = (each.detach().double() for each in (x, matrix, dy))
        exact = x @ matrix.T, dy @ matrix, dy.T @ x
        return [relative_error(a.flatten(), b.flatten()) for a, b in zip(found, exact, strict=True)]


def _evidence(weight: Tensor, device: torch.device) -> str:
    output, *gradients = errors = _errors(weight, device)
    found = f"{output:.1%} in outputs and {max(gradients):.1%} in gradients"
    if not all(error <= _LARGEST_ERROR for error in errors):
        raise AccuracyError(f"kernelize: precision='float8' failed its check: errors of {found}")
    return f", with a measured error of {found}"


def marks_for(layers: Sequence[tuple[str, nn.Module, Verdict]], wishes: Wishes) -> dict[int, Any]:
    """For each projection's id: whether it runs in float8, and what the report says of that.

    It changes nothing. Like layers share the measurement of the first.
    """
    excluded = {id(module) for _, module, verdict in layers if verdict.is_excluded}
    measured: dict[Any, str] = {}
    marks: dict[int, Any] = {}

    @cache
    def place(own: torch.device) -> torch.device:
        device = wishes.device or (torch.device("cpu") if own.type == "meta" else own)
        if lack := float8.lack_of(device):
            raise UnsupportedError(f"kernelize: {lack}")
        return device

    for _, module, _ in layers:
        for parameter in module.parameters(recurse=False):
            place(parameter.device)
    for _, module, verdict in layers:
        members = (
            [base for *_, base in projections_in(module)] if _is_a_host(module, verdict) else ()
        )
        weights = {id(x): linears.matrix_of(x) for x in members if id(x) not in excluded}
        # They share their casts, so the narrow ones gain beside a wide one.
        widest: Any = max(weights.values(), key=Tensor.numel, default=None)
        for member, weight in weights.items():
            device = place(weight.device)
            if not float8.is_wide(*widest.shape):
                marks[member] = False, "they are too small to gain"
            elif not float8.has_whole_tiles(*weight.shape):
                marks[member] = False, f"a width is no multiple of {BLOCK}"
            elif device.type != "cpu" and not is_tuned(device):
                marks[member] = False, float8.UNTUNED
            else:
                if (kind := (type(module), widest.shape, widest.dtype, device)) not in measured:
                    measured[kind] = _evidence(widest, device) if wishes.checks else ""
                marks[member] = True, measured[kind]
    return marks


def why_none(marks: dict[int, Any]) -> str | None:
    """If no layer runs in float8."""
    if any(is_on for is_on, _ in marks.values()):
        return None
    cause = next((why for _, why in marks.values()), "no fused attention or MLP has a projection")
    return f"precision='float8' changes no layer, since {cause}"
