"""`kernelize` and `restore`: decide for every layer first, then change the model."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from .. import settings
from ..errors import ArgumentTypeError, ArgumentValueError, RidgelineWarning, SwapError
from . import patch
from .devices import as_target
from .functions import modules_and_functions
from .judge import Judge, Probes, Verdict, Wishes
from .mode import KernelizeFallback, Mode, needs_of
from .package_probe import probe_package
from .probe import probe
from .report import OUTCOME, check_model

ModelT = TypeVar("ModelT", bound=nn.Module)


def kernelize(
    model: ModelT,
    *,
    mode: Mode | None = None,
    device: str | torch.device | None = None,
    use_fallback: bool | KernelizeFallback = True,
    exclude: str | Iterable[str] = (),
    check: bool = True,
) -> ModelT:
    """Swap kernels into `model`, in place, and return it: the mapping's, or else Ridgeline's own.

    Each kind of layer is first checked against its original, on `device` or else its own.
    `exclude` takes layer names, class names and path patterns. With `use_fallback=False`, a
    layer that has a kernel and cannot take it is an error, and so is swapping nothing.
    """
    check_model("kernelize", model)
    _check_mode(mode)
    fallback = _as_fallback(use_fallback)
    probes = Probes(probe, probe_package) if check else None
    judge = Judge(
        model, Wishes(needs_of(mode), *as_target(device), fallback, _as_patterns(exclude), probes)
    )
    verdicts = judge.verdicts()

    slips = judge.likely_slips()
    declined = [(path or "the model", v) for path, _, v in verdicts if v.declined]
    swaps = any(verdict.forward for _, _, verdict in verdicts)
    if swaps and not judge.has_mapping and not isinstance(use_fallback, KernelizeFallback):
        # Only our own kernels were asked for, whatever marks the model came with.
        declined = [(path, v) for path, v in declined if v.cause != KernelizeFallback.NO_LAYER]
    problem = None
    if not swaps:
        problem = f"kernelize swapped nothing in {type(model).__name__}: {_why_nothing(declined)}"
    elif declined:
        problem = _left_alone(declined)
    if problem and not fallback and not settings.mapping_disabled():
        raise SwapError("; ".join([problem, *slips]))
    if forbidden := [(path, v) for path, v in declined if v.cause not in fallback]:
        raise SwapError(_left_alone(forbidden))

    for _, module, verdict in verdicts:
        _apply(module, verdict)
    for message in [*slips, *([problem] if problem else [])]:
        warnings.warn(f"{message}. See rl.kernel_report(model)", RidgelineWarning, stacklevel=2)
    return model


def restore(model: ModelT) -> ModelT:
    """Undo `kernelize`, in place, and return the model."""
    check_model("restore", model)
    for _, module in modules_and_functions(model):
        patch.remove(module)
        vars(module).pop(OUTCOME, None)
    return model


def _why_nothing(declined: list[tuple[str, Verdict]]) -> str:
    if declined:
        return f"{declined[0][0]}: {declined[0][1].reason}"
    if settings.mapping_disabled():
        return "DISABLE_KERNEL_MAPPING is set"
    return "no layer that is not excluded has a kernel"


def _left_alone(declined: list[tuple[str, Verdict]]) -> str:
    path, verdict = declined[0]
    return f"kernelize left {len(declined)} layer(s) alone, such as {path}: {verdict.reason}"


def _apply(module: nn.Module, verdict: Verdict) -> None:
    if verdict.forward:
        patch.install(module, verdict.forward, verdict.repository)
    else:
        patch.remove(module)
    vars(module)[OUTCOME] = (verdict.forward is not None, verdict.reason)


def _check_mode(mode: object) -> None:
    if not isinstance(mode, Mode | None):
        raise ArgumentTypeError(f"kernelize: mode: expected an rl.Mode, got {mode!r}")
    if mode and Mode.TRAINING in mode and Mode.INFERENCE in mode:
        raise ArgumentValueError("kernelize: mode: expected TRAINING or INFERENCE, got both")


def _as_fallback(use_fallback: object) -> KernelizeFallback:
    if isinstance(use_fallback, KernelizeFallback):
        return use_fallback
    return KernelizeFallback.DEFAULT if use_fallback else KernelizeFallback.NONE


def _as_patterns(exclude: Any) -> list[str]:
    is_many = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    patterns = list(exclude) if is_many else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentTypeError(f"kernelize: exclude: expected names or patterns, got {exclude!r}")
    return patterns
