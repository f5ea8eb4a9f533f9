"""Gives each layer of a model its verdict, and changes nothing."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import settings
from ..errors import AccuracyError, NoBuildError, NotBuiltError, UnsupportedError
from . import devices, patch, purity
from .functions import modules_and_functions
from .layers import KERNEL_DTYPES, activation_obstacle
from .mapping import Miss, current_registry
from .marks import Mark, mark_of
from .mode import KernelizeFallback, Mode, spelled
from .package_probe import kind_of_tree
from .probe import kind_of, run_forward
from .recipes import RMS_NORM, SWIGLU_MLP, Recipe, recipe_for, recipe_for_mark
from .report import OUTCOME
from .repositories import Repository

_UNCHECKABLE = "it could not be checked"


class Verdict(NamedTuple):
    reason: str
    forward: Callable[..., Any] | None = None
    repository: Repository | None = None
    declined: bool = False  # a kernel was meant for it, and something stood in the way
    cause: KernelizeFallback = KernelizeFallback.NONE  # if `kernels` has a name for that


class Probes(NamedTuple):
    """Each raises if a kernel differs from the forward that it would replace."""

    built_in: Callable[..., None]
    package: Callable[..., None]


@dataclass(frozen=True)
class Wishes:
    needs: Mode
    device_type: str | None
    device: torch.device | None
    fallback: KernelizeFallback
    patterns: list[str]
    probes: Probes | None  # none to swap unchecked


class _Layer(NamedTuple):
    module: nn.Module
    mark: Mark | None
    built_in: tuple[Recipe, type[nn.Module]] | None


def _identify(module: nn.Module) -> _Layer:
    mark, built_in = mark_of(module), recipe_for(module)
    if mark and not built_in:
        built_in = recipe_for_mark(module, mark)
    if not mark and built_in and built_in[0].layer_name == SWIGLU_MLP:
        mark = Mark(SWIGLU_MLP, built_in[1], is_a_librarys=True)  # it maps the name, unmarked
    return _Layer(module, mark, built_in)


def _declined(reason: str, cause: KernelizeFallback = KernelizeFallback.NONE) -> Verdict:
    return Verdict(reason, declined=True, cause=cause)


def _forward_obstacle(module: nn.Module, base: type[nn.Module]) -> str | None:
    if base.forward not in (type(module).forward, nn.Module.forward):
        return f"it overrides the forward of {base.__name__}"
    if patch.has_foreign_forward(module):
        return "something else has replaced its forward; call kernelize before that"
    return None


class Judge:
    """Loads each repository once, and probes once for each kind of layer."""

    def __init__(self, model: nn.Module, wishes: Wishes) -> None:
        self._model, self._wishes = model, wishes
        self._registry = current_registry()
        self._is_disabled = settings.mapping_disabled()
        self._failures: dict[Hashable, str | None] = {}
        self._loaded: dict[int, type[nn.Module] | Exception] = {}
        self._marks: set[str] = set()
        self._unused_patterns = [p for p in wishes.patterns if p not in (RMS_NORM, SWIGLU_MLP)]

    def verdicts(self) -> Iterator[tuple[str, nn.Module, Verdict]]:
        """For the modules that may have a kernel, and the leaves outside those."""
        inside: set[nn.Module] = set()
        for path, module in modules_and_functions(self._model):
            _, mark, built_in = layer = _identify(module)
            self._marks.update(mark[:1] if mark else ())
            is_lone_leaf = module not in inside and not any(True for _ in module.children())
            if built_in or self._is_wanted(mark) or is_lone_leaf or OUTCOME in vars(module):
                yield path, module, self._verdict(path, layer)
            if built_in:
                inside.update(module.modules())

    @property
    def has_mapping(self) -> bool:
        return bool(self._registry.layers) or not self._registry.has_built_ins

    def _is_wanted(self, mark: Mark | None) -> bool:
        return bool(mark and (mark.name in self._registry.layers or not mark.is_a_librarys))

    def likely_slips(self) -> list[str]:
        """A mapping may serve many models, so a name that this one lacks is not always a slip."""
        slips = [f"exclude: {pattern!r} matches no layer" for pattern in self._unused_patterns]
        mapped = self._registry.layers.keys()
        unmapped = {name.lower(): name for name in self._marks - mapped}
        for name in sorted(mapped - self._marks):
            close = get_close_matches(name.lower(), unmapped, 1, 0.8)
            if close or not mapped & self._marks:
                guess = "".join(f", but it has {unmapped[other]!r}" for other in close)
                slips.append(f"mapping: the model has no layer marked {name!r}{guess}")
        return slips

    def _verdict(self, path: str, layer: _Layer) -> Verdict:
        module, mark, built_in = layer
        names = (type(module).__name__, mark and mark.name, built_in and built_in[0].layer_name)
        if pattern := self._exclusion(path, *names):
            return Verdict(f"excluded by {pattern!r}")
        if not (mark or built_in):
            return Verdict("no kernel for this layer")
        if self._is_disabled:
            return Verdict("DISABLE_KERNEL_MAPPING is set")
        condition = getattr(type(module), "kernel_condition", None)
        if condition and not condition(module):
            return Verdict("the condition of its mark does not hold")
        miss = None
        if mark:
            if not isinstance(found := self._look_up(module, mark), Miss):
                return self._package_verdict(layer, mark, found)
            miss = found
        # A mapping replaces our kernel for a device, in every mode.
        is_taken = miss and miss.cause == KernelizeFallback.NO_COMPATIBLE_MODE
        if built_in and self._registry.has_built_ins and not is_taken:
            return self._built_in_verdict(module, *built_in)
        if miss and self._is_wanted(mark):
            return _declined(*miss)
        return Verdict("not in the mapping" if built_in else "no kernel for this layer")

    def _exclusion(self, path: str, *names: str | None) -> str | None:
        """A pattern that matches a module also covers everything inside it."""
        spellings = (path, path.replace("_orig_mod.", ""))  # torch.compile adds that
        paths = [prefix for p in spellings for prefix in accumulate(p.split("."), "{}.{}".format)]
        matching = [
            pattern
            for pattern in self._wishes.patterns
            if pattern in names or any(fnmatchcase(prefix, pattern) for prefix in paths)
        ]
        self._unused_patterns = [p for p in self._unused_patterns if p not in matching]
        return matching[0] if matching else None

    def _place_of(self, module: nn.Module) -> tuple[torch.dtype, torch.device, str]:
        """A quantised layer, or one with no weights, computes in the dtype of the rest."""
        weights = (
            weight
            for owner in (module, self._model)
            for weight in owner.parameters()
            if weight.is_floating_point() and weight.itemsize > 1
        )
        weight = next(weights, torch.empty(0, device="cpu"))
        device = self._wishes.device or weight.device
        device = torch.device("cpu") if device.type == "meta" else device
        return weight.dtype, device, self._wishes.device_type or devices.type_of(device)

    def _look_up(self, module: nn.Module, mark: Mark) -> Repository | Miss:
        _, device, device_type = self._place_of(module)
        return self._registry.look_up(mark.name, device_type, device, self._wishes.needs)

    def _failure(self, kind: Hashable, probe: Callable[..., None], *arguments: Any) -> str | None:
        if kind not in self._failures:
            try:
                probe(*arguments)
                self._failures[kind] = None
            except AccuracyError as error:
                self._failures[kind] = f"it failed the check: {error}"
            except NotBuiltError as error:
                self._failures[kind] = f"a kernel is missing: {error}"
            except Exception as error:  # the code under test is not ours, and may raise anything
                name = "" if isinstance(error, UnsupportedError) else f"{type(error).__name__}: "
                self._failures[kind] = f"{_UNCHECKABLE}: {name}{error}"
        return self._failures[kind]

    def _evidence(self, has_gradients: bool) -> str:
        checked = "output and gradients checked" if has_gradients else "output checked"
        return checked if self._wishes.probes else "not checked"

    def _built_in_verdict(
        self, module: nn.Module, recipe: Recipe, base: type[nn.Module]
    ) -> Verdict:
        obstacle = _forward_obstacle(module, base)
        if recipe.layer_name == SWIGLU_MLP and not obstacle:
            activation: Any = getattr(module, "act_fn", None)
            mark = mark_of(activation)
            if mark and not isinstance(self._look_up(activation, mark), Miss):
                return Verdict(f"the mapping has a {mark.name}, which a fused kernel would skip")
            obstacle = activation_obstacle(activation)
        dtype, device, device_type = self._place_of(module)
        if not obstacle and (dtype not in KERNEL_DTYPES or device_type not in ("cpu", "cuda")):
            obstacle = f"no kernel for {dtype} on {device_type}"
        probes = self._wishes.probes
        if not obstacle and (probes or settings.no_compile()):
            kind, probe = (
                (kind_of(module), dtype, device),
                probes.built_in if probes else run_forward,
            )
            obstacle = self._failure(kind, probe, module, recipe, base, dtype, device)
        if obstacle:
            return _declined(obstacle)
        return Verdict(f"{recipe.layer_name}, {self._evidence(True)}", recipe.forward)

    def _load(self, repository: Repository) -> type[nn.Module] | Exception:
        if id(repository) not in self._loaded:
            try:
                self._loaded[id(repository)] = repository.load()
            except (NoBuildError, FileNotFoundError) as error:
                if KernelizeFallback.CANNOT_LOAD not in self._wishes.fallback:
                    raise
                self._loaded[id(repository)] = error
        return self._loaded[id(repository)]

    def _package_verdict(self, layer: _Layer, mark: Mark, repository: Repository) -> Verdict:
        module, needs = layer.module, self._wishes.needs
        if obstacle := _forward_obstacle(module, mark.base):
            return _declined(obstacle)
        if isinstance(kernel := self._load(repository), Exception):
            reason = f"{repository} cannot be loaded: {' '.join(str(kernel).split())}"
            return _declined(reason, KernelizeFallback.CANNOT_LOAD)
        purity.check_layer(kernel, type(module), repository)
        if lack := purity.unmet_need(kernel, needs):
            reason = f"{repository} does not support {lack}, and the mode is {spelled(needs)}"
            return _declined(reason, KernelizeFallback.NO_COMPATIBLE_MODE)
        dtype, device, _ = self._place_of(module)
        trains = Mode.TRAINING in needs
        arguments = (module, kernel.forward, layer.built_in, dtype, device, trains)
        kind, probes = (kind_of_tree(module), id(kernel), dtype, device), self._wishes.probes
        if probes and (failure := self._failure(kind, probes.package, *arguments)):
            remedy = "; check=False swaps it unchecked" * failure.startswith(_UNCHECKABLE)
            return _declined(f"{repository}: {failure}{remedy}")
        return Verdict(f"{repository}, {self._evidence(trains)}", kernel.forward, repository)
