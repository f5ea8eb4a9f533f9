"""Bounds that follow from rounding, so they scale with the data and no constant hides a fault."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import AccuracyError

_FLOAT32_ROUNDING = 2.0**-24
# Float32 intermediates such as exp(-100) are flushed to zero before a large factor could lift them.
_UNDERFLOW = 2.0**-100


class Reference(NamedTuple):
    value: Tensor  # float64
    terms: int = 1  # the length of the longest sum behind an element
    magnitude: Tensor | None = None  # what an element would be if none of its terms cancelled
    slack: Tensor | None = None  # what rounding in a saved result may add, as in softmax's backward


def random_rows(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    generator: torch.Generator | None = None,
    scales: tuple[float, float] = (1e-3, 1e2),
) -> Tensor:
    """Normal values. The rows' scales cover `scales`, evenly in the logarithm."""
    where = generator.device if generator else device
    low, high = map(math.log10, scales)
    scale = torch.logspace(low, high, math.prod(shape[:-1]), dtype=torch.float32, device=where)
    values = torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device=where)
    return values.mul_(scale.view(*shape[:-1], 1) if shape else 1).to(device, dtype)


def _check_shape(what: str, actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        raise AccuracyError(
            f"{what}: expected shape {list(expected.shape)}, got {list(actual.shape)}"
        )


def check_close(
    actual: Tensor, reference: Reference, what: str = "result", *, rounds_between: bool = False
) -> None:
    """Every element is within one rounding of the reference, plus float32's error on the way.

    `rounds_between` also allows a few intermediates in the result's dtype, as unfused code has.
    """
    _check_shape(what, actual, reference.value)
    if not actual.numel():
        return
    expected, got = torch.atleast_1d(reference.value), torch.atleast_1d(actual.detach().double())
    size = expected.abs().nan_to_num(0, 0)
    magnitude = size if reference.magnitude is None else reference.magnitude.nan_to_num(0, 0)
    kind = torch.finfo(actual.dtype)
    row_rms = size.square().mean(-1, keepdim=True).sqrt()
    bound = (
        kind.eps * size
        + 4 * math.sqrt(reference.terms) * _FLOAT32_ROUNDING * row_rms
        + (8 * _FLOAT32_ROUNDING + 2 * kind.eps * rounds_between) * magnitude
        + max(kind.tiny * kind.eps, _UNDERFLOW)
    )
    if reference.slack is not None:
        bound += reference.slack.nan_to_num(0, 0)
    if rounds_between:
        bound += kind.tiny * kind.eps * magnitude.amax().clamp(min=1)  # a subnormal intermediate
        bound += 16 * _FLOAT32_ROUNDING * magnitude.amax(-1, keepdim=True)  # as in GELU's 1 + erf
        bound += math.sqrt(reference.terms) * _FLOAT32_ROUNDING * size  # a sum taken term by term
    overflowed = got.isinf() & (got.sign() == expected.sign()) & (expected.abs() + bound > kind.max)
    right = ((got - expected).abs() <= bound) | overflowed | (got.isnan() & expected.isnan())
    if not right.all():
        index = tuple(int(i) for i in torch.unravel_index((~right).byte().argmax(), right.shape))
        raise AccuracyError(
            f"{what}: {int((~right).sum())} of {right.numel()} elements are wrong; "
            f"at {list(index)}, expected {expected[index]:.9g} within {bound[index]:.2g}, "
            f"got {got[index]:.9g}"
        )


def relative_error(actual: Tensor, reference: Tensor) -> float:
    """The largest error of a row, as a share of that row's length. Infinite for a NaN."""
    reference = reference.detach().double()
    error = (actual.detach().double() - reference).norm(dim=-1)
    worst = float((error / reference.norm(dim=-1).clamp(min=_UNDERFLOW)).max())
    return math.inf if math.isnan(worst) else worst


def check_no_worse(
    actual: Tensor, original: Tensor, reference: Tensor, what: str = "result"
) -> None:
    """For code that rounds on the way: its error is at most twice the original's.

    One rounding and float32's own error are always allowed, since the original may be exact.
    """
    _check_shape(what, actual, original)
    if actual.dtype != original.dtype:
        raise AccuracyError(f"{what}: expected {original.dtype}, got {actual.dtype}")
    ours, theirs = relative_error(actual, reference), relative_error(original, reference)
    if math.isinf(theirs):
        raise AccuracyError(f"{what}: the original is not finite, so there is nothing to compare")
    terms = max(actual.shape[-1], 32)  # a short row, such as a weight's gradient, sums more
    floor = torch.finfo(actual.dtype).eps / 2 + 4 * math.sqrt(terms) * _FLOAT32_ROUNDING
    if ours > max(2 * theirs, floor):
        raise AccuracyError(
            f"{what}: the relative error is {ours:.2g}, and the original's {theirs:.2g}"
        )
