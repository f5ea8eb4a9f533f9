"""Gives each layer of a model its verdict, and changes nothing."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import settings
from ..blocks import KERNEL_DTYPES
from ..errors import AccuracyError, NoBuildError, NotBuiltError, UnsupportedError
from ..recipes.fusion import (
    ATTENTION,
    ATTENTION_MASK,
    LAYER_NAMES,
    LINEAR_LOSS,
    MLPS,
    RMS_NORM,
    SOFTMAX_ATTENTION,
    SWIGLU_MLP,
)
from ..recipes.search import Search
from ..recording.callees import home_of, is_followed
from ..recording.program import Program, state_check
from ..recording.steps import forward_of
from ..system.targets import OLDEST_GPU
from ..system.threads import Workers
from . import devices, patch, probe, purity
from .access import is_watched
from .forwards import BuiltIn, Packaged, StandIn, skipped_member
from .functions import functions_of, modules_and_functions
from .generating import GENERATE
from .mapping import Miss, current_registry
from .marks import Mark, mark_of, unspoken_mark
from .mode import KernelizeFallback, Mode, spelled
from .notes import note_on
from .package_probe import probe_package
from .recognition import Finding, has_weights, recognise, surroundings
from .report import NO_KERNEL
from .repositories import Repository
from .twins import kind_of_tree
from .wrappers import innermost

_COVERED_BY = {SOFTMAX_ATTENTION: ATTENTION}  # to exclude the one is to exclude both
_UNCHECKABLE = "it cannot be probed"
UNMET_CONDITION = "the condition of its mark does not hold"


class Verdict(NamedTuple):
    reason: str
    stand_in: StandIn | None = None
    declined: bool = False  # a kernel was meant for it, and something stood in the way
    cause: KernelizeFallback = KernelizeFallback.NONE  # if `kernels` has a name for that
    failures: tuple[Callable[[], str | None], ...] = ()  # each waits for a probe that still runs
    is_excluded: bool = False
    is_listed: bool = True  # in the report


@dataclass(frozen=True)
class Wishes:
    needs: Mode
    device_type: str | None
    device: torch.device | None
    fallback: KernelizeFallback
    patterns: list[str]
    checks: bool


def _declined(reason: str, cause: KernelizeFallback = KernelizeFallback.NONE) -> Verdict:
    return Verdict(reason, declined=True, cause=cause)


def _failure_of(check: Callable[..., None], *arguments: Any) -> str | None:
    try:
        check(*arguments)
    except AccuracyError as error:
        return f"it failed the check: {error}"
    except NotBuiltError as error:
        return f"a kernel is missing: {error}"
    except Exception as error:  # the code under test is not ours, and may raise anything
        name = "" if isinstance(error, UnsupportedError) else f"{type(error).__name__}: "
        return f"{_UNCHECKABLE}: {name}{error}"
    return None


def _settled(verdict: Verdict) -> Verdict:
    failure = next(filter(None, (wait() for wait in verdict.failures)), None)
    return _declined(failure) if failure else verdict._replace(failures=())


def _names(verdict: Verdict) -> tuple[str, ...]:
    return (verdict.stand_in and verdict.stand_in.names) or ()


def _hosts(modules: list[nn.Module], verdicts: list[Verdict]) -> set[int]:
    """The layers of a stack whose fusions are all in their members, as BERT's are.

    They get a stand-in only to be replayed whole.
    """
    of = dict(zip(map(id, modules), verdicts, strict=True))

    def is_host(layer: nn.Module) -> bool:
        own, has_code = of[id(layer)], is_followed(innermost(forward_of(layer)))
        is_free = has_code and not (own.stand_in or own.is_listed or own.is_excluded)
        has_fusions = is_free and any(_names(of[id(x)]) for x in layer.modules())
        return has_fusions and not patch.has_foreign_forward(layer)

    stacks = (x for x in modules if isinstance(x, nn.ModuleList | nn.Sequential))
    return {id(layer) for stack in stacks for layer in stack.children() if is_host(layer)}


def _is_leaf(module: nn.Module) -> bool:
    return not any(True for _ in module.children())


def _is_customised(finding: Finding) -> bool:
    functions = (function for match in finding.matches for function in match.graph.functions)
    return any(not home_of(x).startswith(("torch.", "transformers.")) for x in functions)


class Judge:
    """It records and probes once for each kind of layer, and loads each repository once."""

    def __init__(self, model: nn.Module, wishes: Wishes) -> None:
        self._model, self._wishes = model, wishes
        self._registry = current_registry()
        self._is_disabled = settings.mapping_disabled()
        self._verdicts: dict[int, Verdict] = {}
        self._findings: dict[Hashable, list[tuple[Finding, list[Program]]]] = {}
        self._shared: dict[Hashable, BuiltIn] = {}
        self._failures: dict[Hashable, str | None] = {}
        self._probing: dict[Hashable, Callable[[], str | None]] = {}
        self._workers = Workers()  # so that the probes' kernels compile side by side
        self._loaded: dict[int, type[nn.Module] | Exception] = {}
        self._marks: set[str] = set()
        self._unused_patterns = [p for p in wishes.patterns if p not in (*LAYER_NAMES, GENERATE)]

    def verdicts(self) -> list[tuple[str, nn.Module, Verdict]]:
        """Members are judged first, since a fusion takes in only those that are swapped."""
        layers = [*modules_and_functions(self._model)]
        with self._workers:
            for path, module in reversed(layers):
                self._verdicts[id(module)] = self._verdict(path, module)
        found, inside = [], set[int]()
        settled = [_settled(self._verdicts[id(module)]) for _, module in layers]
        attends = any(SOFTMAX_ATTENTION in _names(x) for x in settled)
        hosts = _hosts([x for _, x in layers], settled)
        for (path, module), verdict in zip(layers, settled, strict=True):
            if id(module) in hosts:
                verdict = verdict._replace(stand_in=self._built_in(module, Finding([])))
            if _names(verdict) == (ATTENTION_MASK,) and not attends:  # nothing would read ranges
                verdict = Verdict(NO_KERNEL, is_listed=False)
            is_part = id(module) in inside and verdict.reason.startswith(NO_KERNEL)
            is_listed = verdict.is_listed and not is_part
            found.append((path, module, verdict._replace(is_listed=is_listed)))
            if verdict.stand_in and {*MLPS}.issuperset(verdict.stand_in.names or [""]):
                inside.update(map(id, module.modules()))
        return found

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

    # Recognition

    def _access(self, module: nn.Module) -> tuple[str, ...] | None:
        """What `access.access` will say once the verdicts so far are applied."""
        verdict = self._verdicts.get(id(module), Verdict(""))
        if is_watched(module) or verdict.is_excluded or patch.is_wrapped(module):
            return None
        return verdict.stand_in.names if verdict.stand_in else ()

    def _finding(self, module: nn.Module, names: tuple[str, ...] = LAYER_NAMES) -> Finding:
        members = (module, *module.children())
        shapes = [
            w.shape for member in members for w in member._parameters.values() if w is not None
        ]
        known = self._findings.setdefault((type(module), names, *shapes), [])
        for finding, checks in known:
            is_alike = all(check(module, (), {}, True) is None for check in checks)
            if is_alike and not finding.closed:
                return finding
        finding = recognise(module, Search(self._access, names))
        known.append((finding, [state_check(match.graph) for match in finding.matches]))
        return finding

    def _mark(self, module: nn.Module) -> Mark | None:
        mark = mark_of(module)
        if not mark and SWIGLU_MLP in self._registry.layers and unspoken_mark(module):
            is_swiglu = SWIGLU_MLP in recognise(module, Search(lambda _: ())).names
            mark = unspoken_mark(module) if is_swiglu else None
        self._marks.update(mark[:1] if mark else ())
        return mark

    # Verdicts

    def _verdict(self, path: str, module: nn.Module) -> Verdict:
        if isinstance(module, torch.jit.ScriptModule):
            return Verdict("it is TorchScript")
        mark, finding = self._mark(module), self._finding(module)
        is_known = bool(finding.names or self._is_wanted(mark))
        pattern = self._exclusion(path, type(module).__name__, mark and mark.name)
        excluded = (self._exclusion(None, name, _COVERED_BY.get(name)) for name in finding.names)
        left = {name: x for name, x in zip(finding.names, excluded, strict=True) if x}
        if not pattern and left:
            finding = self._finding(module, tuple(x for x in LAYER_NAMES if x not in left))
            pattern = None if finding.names else next(iter(left.values()))
        members = (self._verdicts.get(id(member)) for member in finding.closed)
        output_layer = next((x for x in members if x and x.is_excluded), None)
        if output_layer and not pattern and LINEAR_LOSS in finding.names:
            return Verdict(f"its output layer is {output_layer.reason}")
        if pattern:
            is_listed = is_known or _is_leaf(module)
            return Verdict(f"excluded by {pattern!r}", is_excluded=True, is_listed=is_listed)
        if is_known and self._is_disabled:
            return Verdict("DISABLE_KERNEL_MAPPING is set")
        condition = getattr(type(module), "kernel_condition", None)
        if is_known and condition and not condition(module):
            return Verdict(UNMET_CONDITION, is_excluded=True)
        miss = None
        if mark:
            if not isinstance(found := self._look_up(module, mark), Miss):
                return self._package_verdict(module, mark, found)
            miss = found
        # A mapping replaces our kernel for a device, in every mode.
        is_taken = miss and miss.cause == KernelizeFallback.NO_COMPATIBLE_MODE
        if self._registry.has_built_ins and not is_taken:
            promise = mark or unspoken_mark(module)
            insists = bool(promise and promise.name in (RMS_NORM, SWIGLU_MLP))
            if finding.names:
                return self._built_in_verdict(module, finding, insists)
            if promise and insists and not self._is_disabled:
                reason = finding.obstacle(module) or f"it computes no {promise.name}"
                is_a_surprise = _is_customised(finding) or not promise.is_a_librarys
                return Verdict(reason, declined=is_a_surprise or self._has_hooked_part(finding))
        if miss and self._is_wanted(mark):
            return _declined(*miss)
        return Verdict("not in the mapping") if finding.names else _plain_verdict(module, finding)

    def _has_hooked_part(self, finding: Finding) -> bool:
        return any(is_watched(x) and not has_weights(x) for x in finding.closed)

    def _exclusion(self, path: str | None, *names: str | None) -> str | None:
        """A pattern that matches a module also covers everything inside it."""
        # torch.compile adds a step to the path.
        spellings = () if path is None else (path, path.replace("_orig_mod.", ""))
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
        return checked if self._wishes.checks else "not checked"

    def _built_in_verdict(self, module: nn.Module, finding: Finding, insists: bool) -> Verdict:
        if patch.has_foreign_forward(module):
            return Verdict(patch.FOREIGN, declined=insists)
        for name, function in functions_of(module).items():
            if self._access(function) is None:
                return Verdict(f"the mapping has a {name}, which a fused kernel would skip")
        dtype, device, device_type = self._place_of(module)
        if dtype not in KERNEL_DTYPES or device_type not in ("cpu", "cuda"):
            return Verdict(f"no kernel for {dtype} on {device_type}", declined=insists)
        capability = devices.capability_of(device) if device.type == "cuda" else None
        if capability and capability < OLDEST_GPU:
            return _declined(f"the kernels need sm_{OLDEST_GPU} or later, got sm_{capability}")
        failures = []
        for fusion in finding.fusions if self._wishes.checks or settings.no_compile() else ():
            if (kind := (probe.kind_of(fusion), dtype, device)) not in self._probing:
                arguments = probe.probe, fusion, dtype, device, self._wishes.checks
                self._probing[kind] = self._workers.start(_failure_of, *arguments)
            failures.append(self._probing[kind])
        stand_in = self._built_in(module, finding)
        if finding.names == (ATTENTION_MASK,):
            return Verdict(f"{ATTENTION_MASK}, as ranges of keys", stand_in)
        note = note_on(module, finding, device)
        reason = f"{' and '.join(finding.names)}, {self._evidence(True)}{f'; {note}' * bool(note)}"
        return Verdict(reason, stand_in, failures=tuple(failures))

    def _built_in(self, module: nn.Module, finding: Finding) -> BuiltIn:
        if (key := (innermost(type(module).forward), finding.names)) not in self._shared:
            self._shared[key] = BuiltIn(*key, surroundings(finding))
        return self._shared[key]

    def _load(self, repository: Repository) -> type[nn.Module] | Exception:
        if id(repository) not in self._loaded:
            try:
                self._loaded[id(repository)] = repository.load()
            except (NoBuildError, FileNotFoundError) as error:
                if KernelizeFallback.CANNOT_LOAD not in self._wishes.fallback:
                    raise
                self._loaded[id(repository)] = error
        return self._loaded[id(repository)]

    def _package_verdict(self, module: nn.Module, mark: Mark, repository: Repository) -> Verdict:
        needs, forward, marked = self._wishes.needs, type(module).forward, mark.base.forward
        if marked is not nn.Module.forward and innermost(forward) is not innermost(marked):
            return _declined(f"it overrides the forward of {mark.base.__name__}")
        if patch.has_foreign_forward(module):
            return _declined(patch.FOREIGN)
        if path := skipped_member(module):
            return _declined(f"its {path} has hooks or another forward, which the package may skip")
        if isinstance(kernel := self._load(repository), Exception):
            reason = f"{repository} cannot be loaded: {' '.join(str(kernel).split())}"
            return _declined(reason, KernelizeFallback.CANNOT_LOAD)
        purity.check_layer(kernel, type(module), repository)
        if lack := purity.unmet_need(kernel, needs):
            reason = f"{repository} does not support {lack}, and the mode is {spelled(needs)}"
            return _declined(reason, KernelizeFallback.NO_COMPATIBLE_MODE)
        dtype, device, _ = self._place_of(module)
        trains = Mode.TRAINING in needs
        kind = kind_of_tree(module), id(kernel), dtype, device
        if self._wishes.checks and kind not in self._failures:
            arguments = module, kernel.forward, dtype, device, trains
            self._failures[kind] = _failure_of(probe_package, *arguments)
        if failure := self._failures.get(kind):
            remedy = "; check=False swaps it unchecked" * failure.startswith(_UNCHECKABLE)
            return _declined(f"{repository}: {failure}{remedy}")
        stand_in = Packaged(forward, repository, kernel.forward).remember(module)
        return Verdict(f"{repository}, {self._evidence(trains)}", stand_in)


def _has_head(model: Any) -> bool:
    """transformers' base models may take labels too."""
    return getattr(model, "base_model", None) is not model


def _plain_verdict(module: nn.Module, finding: Finding) -> Verdict:
    """For a layer in which nothing can be fused. The report lists those where one might wonder."""
    obstacle = finding.obstacle(module)
    if finding.near_miss:
        return Verdict(finding.near_miss)
    if _is_leaf(module):
        is_pytorchs = type(module).__module__.startswith("torch.")
        return Verdict(f"{NO_KERNEL}: {obstacle}" if obstacle and not is_pytorchs else NO_KERNEL)
    takes_labels = "labels" in inspect.signature(type(module).forward).parameters
    if takes_labels and hasattr(module, "get_output_embeddings") and _has_head(module):
        cause = obstacle or "its recording shows no plain cross entropy of a projection's logits"
        return Verdict(f"no {LINEAR_LOSS}: {cause}")
    is_block = all(map(_is_leaf, module.children())) and all(map(is_watched, finding.closed))
    return Verdict(obstacle or NO_KERNEL, is_listed=bool(obstacle and is_block))
