"""`kernelize` and `restore`: decide for every layer first, then change the model."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from .. import settings
from ..errors import ArgumentTypeError, ArgumentValueError, RidgelineWarning, SwapError
from ..generation import entry
from ..integrations.generation import can_generate
from ..integrations.linears import FLOAT8
from ..recording.garbage import leaving_no_cycles
from ..system import torch_private
from . import patch, trainers
from .access import EXCLUDED
from .devices import as_target
from .functions import modules_and_functions
from .generating import GENERATE, STOCK_LOOP
from .judge import UNMET_CONDITION, Judge, Verdict, Wishes
from .mode import KernelizeFallback, Mode, needs_of
from .patch import OUTCOME
from .precision import check_precision, marks_for, why_none
from .report import check_model

ModelT = TypeVar("ModelT", bound=nn.Module)


def kernelize(
    model: ModelT,
    *,
    mode: Mode | None = None,
    device: str | torch.device | None = None,
    use_fallback: bool | KernelizeFallback = True,
    exclude: str | Iterable[str] = (),
    check: bool = True,
    precision: str | None = None,
) -> ModelT:
    """Swap kernels into a model: those of the mapping, or else Ridgeline's own.

    Args:
        model: It is changed in place.
        mode: What a package's layer has to support. The default is training and torch.compile.
        device: Where to check, and which device to look up. The default is each layer's own.
        use_fallback: If false, a layer that has a kernel and cannot take it is an error, and so
            is swapping nothing. Flags name the causes that are only a warning.
        exclude: Layer names, class names or path patterns to leave alone.
        check: Whether to compare each kernel with the original on random tensors first.
        precision: With "float8", the large projections of attention and MLPs multiply in float8,
            forward and backward. That changes results by more than rounding to 16 bits does.

    Returns:
        `model`.
    """
    check_model("kernelize", model)
    _check_mode(mode)
    check_precision(precision)
    fallback = _as_fallback(use_fallback)
    wishes = Wishes(
        needs_of(mode), *as_target(device), fallback, _as_patterns(exclude), bool(check)
    )
    verdicts, slips, has_mapping = _judged(model, wishes)
    declined = [(path or "the model", v) for path, _, v in verdicts if v.declined]
    swaps = any(verdict.stand_in for _, _, verdict in verdicts)
    if swaps and not has_mapping and not isinstance(use_fallback, KernelizeFallback):
        # Only our own kernels were asked for, whatever marks the model came with.
        declined = [(path, v) for path, v in declined if v.cause != KernelizeFallback.NO_LAYER]
    problem = None
    is_unwanted = not declined and any(v.reason == UNMET_CONDITION for _, _, v in verdicts)
    if not swaps and not is_unwanted:
        problem = f"kernelize swapped nothing in {type(model).__name__}: {_why_nothing(declined)}"
    elif declined:
        problem = _left_alone(declined)
    if problem and not fallback and not settings.mapping_disabled():
        raise SwapError("; ".join([problem, *slips]))
    if forbidden := [(path, v) for path, v in declined if v.cause not in fallback]:
        raise SwapError(_left_alone(forbidden))

    marks = marks_for(verdicts, wishes) if precision else {}
    if precision and not settings.mapping_disabled() and (unmet := why_none(marks)):
        if not fallback:
            raise SwapError(f"kernelize: {unmet}")
        slips.append(unmet)

    for _, module, verdict in verdicts:
        _apply(module, verdict, marks.get(id(module)))
    for _, module, _ in verdicts:
        if can_generate(module):
            _serve_generate(module, bool({GENERATE, type(module).__name__} & {*wishes.patterns}))
        if vars(module).get("_use_kernels") and swaps and not patch.patch_of(module):
            patch.install_aside(module)  # for `Patch.remap`
    trainers.note_change(model)
    for message in [*slips, *([problem] if problem else [])]:
        warnings.warn(f"{message}. See rl.kernel_report(model)", RidgelineWarning, stacklevel=2)
    return model


def restore(model: ModelT) -> ModelT:
    """Undo `kernelize`.

    Args:
        model: It is changed in place.

    Returns:
        `model`.
    """
    check_model("restore", model)
    for _, module in modules_and_functions(model):
        patch.remove(module)
        vars(module).pop(OUTCOME, None)
        vars(module).pop(EXCLUDED, None)
        vars(module).pop(FLOAT8, None)
        vars(module).pop(STOCK_LOOP, None)
        entry.forget(module)
    trainers.note_change(model)
    return model


@leaving_no_cycles
def _judged(model: nn.Module, wishes: Wishes) -> tuple[list[Any], list[str], bool]:
    if lack := torch_private.missing():
        layers = modules_and_functions(model)
        verdicts = [
            (path, x, Verdict(lack, declined=True, is_listed=x is model)) for path, x in layers
        ]
        return verdicts, [], False
    judge = Judge(model, wishes)
    return judge.verdicts(), judge.likely_slips(), judge.has_mapping


def _why_nothing(declined: list[tuple[str, Verdict]]) -> str:
    if declined:
        return f"{declined[0][0]}: {declined[0][1].reason}"
    if settings.mapping_disabled():
        return "DISABLE_KERNEL_MAPPING is set"
    return "no layer that is not excluded has a kernel"


def _left_alone(declined: list[tuple[str, Verdict]]) -> str:
    path, verdict = declined[0]
    return f"kernelize left {len(declined)} layer(s) alone, such as {path}: {verdict.reason}"


def _apply(module: nn.Module, verdict: Verdict, mark: Any) -> None:
    if verdict.stand_in:
        patch.install(module, verdict.stand_in)
    else:
        patch.remove(module)
    state = vars(module)
    state.pop(EXCLUDED, None)
    state.pop(OUTCOME, None)
    state.pop(FLOAT8, None)
    state |= {FLOAT8: mark} if mark else {}
    state |= {EXCLUDED: True} if verdict.is_excluded else {}
    state |= {OUTCOME: (bool(verdict.stand_in), verdict.reason)} if verdict.is_listed else {}


def _serve_generate(model: nn.Module, is_excluded: bool) -> None:
    """A patch brings our `generate`, so a model whose own forward stays gets an idle one."""
    entry.forget(model)
    vars(model).pop(STOCK_LOOP, None)
    is_kernelized = any(patch.patch_of(x) for x in model.modules())
    if is_kernelized and not (is_excluded or patch.patch_of(model)):
        patch.install_aside(model)
    if is_excluded and patch.patch_of(model):
        vars(model)[STOCK_LOOP] = True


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
