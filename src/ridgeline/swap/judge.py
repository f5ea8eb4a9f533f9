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
from ..system.threads import Workers
from . import devices, patch, purity
from .activations import activation_obstacle
from .functions import modules_and_functions
from .guards import KERNEL_DTYPES
from .kinds import kind_of, kind_of_tree
from .mapping import Miss, current_registry
from .marks import Mark, mark_of
from .mode import KernelizeFallback, Mode, spelled
from .models.families import SWIGLU
from .models.head import Head, has_usual_loss
from .models.notes import note_on
from .probe import run_forward
from .recipe import ATTENTION, LAYER_NAMES, SWIGLU_MLP, Recipe, unknown_code
from .recipes import recipe_for, recipe_for_mark
from .report import OUTCOME
from .repositories import Repository
from .wrappers import runs_only

_UNCHECKABLE = "it could not be checked"


class Verdict(NamedTuple):
    reason: str
    forward: Callable[..., Any] | None = None
    repository: Repository | None = None
    declined: bool = False  # a kernel was meant for it, and something stood in the way
    cause: KernelizeFallback = KernelizeFallback.NONE  # if `kernels` has a name for that
    failure: Callable[[], str | None] | None = None  # waits for a probe that is still running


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
    if not mark and built_in and built_in[0] is SWIGLU:
        mark = Mark(SWIGLU_MLP, built_in[1], is_a_librarys=True)  # it maps the name, unmarked
    return _Layer(module, mark, built_in)


def _declined(reason: str, cause: KernelizeFallback = KernelizeFallback.NONE) -> Verdict:
    return Verdict(reason, declined=True, cause=cause)


def _forward_obstacle(module: nn.Module, base: type[nn.Module]) -> str | None:
    if base.forward is not nn.Module.forward and not runs_only(type(module), base.forward):
        return f"it overrides the forward of {base.__name__}"
    if patch.has_foreign_forward(module):
        return "something else has replaced its forward; call kernelize before that"
    return None


def _failure_of(probe: Callable[..., None], *arguments: Any) -> str | None:
    try:
        probe(*arguments)
    except AccuracyError as error:
        return f"it failed the check: {error}"
    except NotBuiltError as error:
        return f"a kernel is missing: {error}"
    except Exception as error:  # the code under test is not ours, and may raise anything
        name = "" if isinstance(error, UnsupportedError) else f"{type(error).__name__}: "
        return f"{_UNCHECKABLE}: {name}{error}"
    return None


def _settled(verdict: Verdict) -> Verdict:
    failure = verdict.failure and verdict.failure()
    return _declined(failure) if failure else verdict


class Judge:
    """Loads each repository once, and probes once for each kind of layer."""

    def __init__(self, model: nn.Module, wishes: Wishes) -> None:
        self._model, self._wishes = model, wishes
        self._registry = current_registry()
        self._is_disabled = settings.mapping_disabled()
        self._failures: dict[Hashable, str | None] = {}
        self._probing: dict[Hashable, Callable[[], str | None]] = {}
        self._workers = Workers()  # so that the probes' kernels compile side by side
        self._loaded: dict[int, type[nn.Module] | Exception] = {}
        self._marks: set[str] = set()
        self._unused_patterns = [p for p in wishes.patterns if p not in LAYER_NAMES]

    def verdicts(self) -> list[tuple[str, nn.Module, Verdict]]:
        """For the modules that may have a kernel, and the leaves outside MLPs."""
        with self._workers:
            unsettled = list(self._unsettled())
        return [(path, module, _settled(verdict)) for path, module, verdict in unsettled]

    def _unsettled(self) -> Iterator[tuple[str, nn.Module, Verdict]]:
        inside: set[nn.Module] = set()
        for path, module in modules_and_functions(self._model):
            _, mark, built_in = layer = _identify(module)
            self._marks.update(mark[:1] if mark else ())
            is_lone_leaf = module not in inside and not any(True for _ in module.children())
            if built_in or self._is_wanted(mark) or is_lone_leaf or OUTCOME in vars(module):
                yield path, module, self._verdict(path, layer)
            if built_in and built_in[0].activation:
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
            return self._built_in_verdict(path, module, *built_in)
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

    def _evidence(self, has_gradients: bool) -> str:
        checked = "output and gradients checked" if has_gradients else "output checked"
        return checked if self._wishes.probes else "not checked"

    def _competing_wish(self, path: str, module: nn.Module, recipe: Recipe) -> str | None:
        """What the user asked for, and the recipe would pass over."""
        mark = None
        if recipe.activation:
            mark = mark_of(member := getattr(module, recipe.activation[0], module))
        elif recipe.layer_name == ATTENTION:
            mark, member = Mark("rotary_pos_emb", type(module), is_a_librarys=True), module
        if mark and not isinstance(self._look_up(member, mark), Miss):
            return f"the mapping has a {mark.name}, which a fused kernel would skip"
        if isinstance(head := recipe.forward, Head):
            if pattern := self._exclusion(".".join(filter(None, (path, *head.projection)))):
                return f"its output layer is excluded by {pattern!r}"
            if head.is_causal and not has_usual_loss(module):
                return "it has a loss_function of its own"
        return None

    def _built_in_verdict(
        self, path: str, module: nn.Module, recipe: Recipe, base: type[nn.Module]
    ) -> Verdict:
        obstacle = _forward_obstacle(module, base)
        if not obstacle and (wish := self._competing_wish(path, module, recipe)):
            return Verdict(wish)
        if recipe.activation and not obstacle:
            member, expected = recipe.activation
            obstacle = activation_obstacle(getattr(module, member, None), expected)
        dtype, device, device_type = self._place_of(module)
        if not obstacle and (dtype not in KERNEL_DTYPES or device_type not in ("cpu", "cuda")):
            obstacle = f"no kernel for {dtype} on {device_type}"
        if obstacle:
            return Verdict(obstacle, declined=recipe.insists)
        if change := unknown_code(recipe, base):
            return _declined(f"it failed the check: {change}")
        probes, kind = self._wishes.probes, (kind_of(module), dtype, device)
        if (probes or settings.no_compile()) and kind not in self._probing:
            probe = probes.built_in if probes else run_forward
            arguments = module, recipe, base, dtype, device
            self._probing[kind] = self._workers.start(_failure_of, probe, *arguments)
        note = note_on(module, recipe, device)
        reason = f"{recipe.layer_name}, {self._evidence(True)}{f'; {note}' * bool(note)}"
        return Verdict(reason, recipe.forward, failure=self._probing.get(kind))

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
        if probes and kind not in self._failures:
            self._failures[kind] = _failure_of(probes.package, *arguments)
        if failure := self._failures.get(kind):
            remedy = "; check=False swaps it unchecked" * failure.startswith(_UNCHECKABLE)
            return _declined(f"{repository}: {failure}{remedy}")
        return Verdict(f"{repository}, {self._evidence(trains)}", kernel.forward, repository)
