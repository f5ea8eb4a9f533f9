"""`kernelize` and `restore`: decide for every layer first, then change the model."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ..errors import (
    AccuracyError,
    ArgumentTypeError,
    ArgumentValueError,
    RidgelineWarning,
    SwapError,
)
from . import patch
from .layers import KERNEL_DTYPES, activation_obstacle
from .mode import Mode
from .probe import kind_of, probe
from .recipes import RMS_NORM, SWIGLU_MLP, Recipe, recipe_for
from .report import OUTCOME, check_model

ModelT = TypeVar("ModelT", bound=nn.Module)


class _Verdict(NamedTuple):
    reason: str
    forward: Callable[..., Any] | None = None
    declined: bool = False  # there is a kernel, and something stood in its way


def kernelize(
    model: ModelT,
    *,
    mode: Mode | None = None,
    device: str | torch.device | None = None,
    use_fallback: bool = True,
    exclude: str | Iterable[str] = (),
    check: bool = True,
) -> ModelT:
    """Swap Ridgeline's kernels into `model`, in place, and return it.

    Each kind of layer is first checked against its original, on `device` or else its own.
    `exclude` takes layer names, class names and path patterns. With `use_fallback=False`, a
    layer that has a kernel and cannot take it is an error, and so is swapping nothing.
    """
    check_model("kernelize", model)
    _check_mode(mode)
    judge = _Judge(model, _as_device(device), _as_patterns(exclude), check)
    verdicts = [(path, module, judge.verdict(path, module)) for path, module in _layers(model)]

    declined = [f"{path or 'the model'}: {v.reason}" for path, _, v in verdicts if v.declined]
    problem = None
    if not any(verdict.forward for _, _, verdict in verdicts):
        cause = declined[0] if declined else "no layer that is not excluded has a kernel"
        problem = f"kernelize swapped nothing in {type(model).__name__}: {cause}"
    elif declined:
        problem = f"kernelize left {len(declined)} layer(s) alone, such as {declined[0]}"
    if problem and not use_fallback:
        raise SwapError(problem)

    for _, module, verdict in verdicts:
        _apply(module, verdict)
    unused = [f"exclude: {pattern!r} matches no layer" for pattern in judge.unused_patterns]
    for message in [*unused, *([problem] if problem else [])]:
        warnings.warn(f"{message}. See rl.kernel_report(model)", RidgelineWarning, stacklevel=2)
    return model


def restore(model: ModelT) -> ModelT:
    """Undo `kernelize`, in place, and return the model."""
    check_model("restore", model)
    for module in model.modules():
        patch.remove(module)
        vars(module).pop(OUTCOME, None)
    return model


def _apply(module: nn.Module, verdict: _Verdict) -> None:
    if not verdict.forward:
        patch.remove(module)
    elif not patch.patch_of(module):
        patch.install(module, verdict.forward)
    vars(module)[OUTCOME] = (verdict.forward is not None, verdict.reason)


def _layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that have a kernel, and the leaves outside those."""
    inside: set[nn.Module] = set()
    for path, module in model.named_modules():
        if recipe_for(module):
            inside.update(module.modules())
            yield path, module
        elif module not in inside and not any(True for _ in module.children()):
            yield path, module


def _check_mode(mode: object) -> None:
    if not isinstance(mode, Mode | None):
        raise ArgumentTypeError(f"kernelize: mode: expected an rl.Mode, got {mode!r}")
    if mode and Mode.TRAINING in mode and Mode.INFERENCE in mode:
        raise ArgumentValueError("kernelize: mode: expected TRAINING or INFERENCE, got both")


def _as_device(device: Any) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise ArgumentValueError(
            f'kernelize: device: expected a device such as "cuda" or "cpu", got {device!r}'
        ) from None


def _as_patterns(exclude: Any) -> list[str]:
    is_many = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    patterns = list(exclude) if is_many else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentTypeError(f"kernelize: exclude: expected names or patterns, got {exclude!r}")
    return patterns


class _Judge:
    """Gives each layer its verdict, probing once for each kind."""

    def __init__(
        self, model: nn.Module, device: torch.device | None, patterns: list[str], check: bool
    ) -> None:
        self._model = model
        self._device = device
        self._patterns = patterns
        self._check = check
        self._failures: dict[Hashable, str | None] = {}
        self.unused_patterns = [p for p in patterns if p not in (RMS_NORM, SWIGLU_MLP)]

    def verdict(self, path: str, module: nn.Module) -> _Verdict:
        found = recipe_for(module)
        if pattern := self._exclusion(path, type(module).__name__, found and found[0].layer_name):
            return _Verdict(f"excluded by {pattern!r}")
        if not found:
            return _Verdict("no kernel for this layer")
        recipe, base = found
        if obstacle := self._obstacle(module, recipe, base):
            return _Verdict(obstacle, declined=True)
        evidence = "output and gradients checked" if self._check else "not checked"
        return _Verdict(f"{recipe.layer_name}, {evidence}", recipe.forward)

    def _exclusion(self, path: str, *names: str | None) -> str | None:
        """A pattern that matches a module also covers everything inside it."""
        spellings = (path, path.replace("_orig_mod.", ""))  # torch.compile adds that
        paths = [prefix for p in spellings for prefix in accumulate(p.split("."), "{}.{}".format)]
        matching = [
            pattern
            for pattern in self._patterns
            if pattern in names or any(fnmatchcase(prefix, pattern) for prefix in paths)
        ]
        self.unused_patterns = [p for p in self.unused_patterns if p not in matching]
        return matching[0] if matching else None

    def _obstacle(self, module: nn.Module, recipe: Recipe, base: type[nn.Module]) -> str | None:
        if type(module).forward is not base.forward:
            return f"it overrides the forward of {base.__name__}"
        if patch.has_foreign_forward(module):
            return "something else has replaced its forward; call kernelize before that"
        if recipe.layer_name == SWIGLU_MLP and (
            obstacle := activation_obstacle(getattr(module, "act_fn", None))
        ):
            return obstacle
        dtype, device = self._place_of(module)
        if dtype not in KERNEL_DTYPES or device.type not in ("cpu", "cuda"):
            return f"no kernel for {dtype} on {device.type}"
        if not self._check:
            return None
        kind = (kind_of(module), dtype, device)
        if kind not in self._failures:
            self._failures[kind] = _probe_failure(module, recipe, base, dtype, device)
        return self._failures[kind]

    def _place_of(self, module: nn.Module) -> tuple[torch.dtype, torch.device]:
        """A quantised layer, or one with no weights, computes in the dtype of the rest."""
        weights = (
            weight
            for owner in (module, self._model)
            for weight in owner.parameters()
            if weight.is_floating_point() and weight.itemsize > 1
        )
        weight = next(weights, torch.empty(0, device="cpu"))
        device = self._device or weight.device
        return weight.dtype, torch.device("cpu") if device.type == "meta" else device


def _probe_failure(*arguments: Any) -> str | None:
    try:
        probe(*arguments)
    except AccuracyError as error:
        return f"it failed the check: {error}"
    except Exception as error:  # the original's code is not ours, and may raise anything
        return f"it could not be checked: {type(error).__name__}: {error}"
    return None
