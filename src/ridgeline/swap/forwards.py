"""The functions that stand in for a forward: Ridgeline's own programs, or a package's layer."""

import weakref
from collections.abc import Callable, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from torch import is_anomaly_enabled, nn
from torch.compiler import is_dynamo_compiling

from ..arrays.interception import unseen
from ..arrays.opaque import constant
from ..recipes.fusion import LINEAR_LOSS, OF_WHOLE_MODELS, Fusion, warn
from ..recipes.linears import parts_of
from ..recipes.search import Search
from ..recording.garbage import leaving_no_cycles
from ..recording.paths import Call, Forward, call_of
from ..recording.program import MISS, Program, program_of, state_check
from ..recording.rewriting import Replacement
from ..replay import checkpoints
from ..replay.warmth import Warmth
from .access import PATCH, access, has_modes, has_original_forward, is_observed, is_watched
from .recognition import has_weights, recognise
from .repositories import Repository

_MOST_RECORDINGS = 64  # and a few for each layer; past that, state that keeps changing is let be
_MOST_PARTS_OF_LAYER = 48
_BY_VALUE = frozenset((bool, str))
_tokens = count()
_GROUPS: weakref.WeakValueDictionary[Any, "BuiltIn"] = weakref.WeakValueDictionary()


def warn_of(module: nn.Module, cause: str) -> None:
    warn(f"{type(module).__name__} runs its original code, since {cause}")


class StandIn:
    """Takes the module and its arguments, as `original` does."""

    names: tuple[str, ...] | None = None  # of the recipes that it applies
    repository: Repository | None = None
    has_fused_loss: bool | None = None  # in any training call, once there has been one

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original

    def __getattr__(self, name: str) -> Any:
        """Decorators read the name, the code and the signature of what they wrap."""
        if name == "__wrapped__":
            return self.original
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.original, name)
        raise AttributeError(name)

    def programs(self, module: nn.Module, args: Any, kwargs: Any, again: bool) -> Sequence[Program]:
        """Those to try in turn. `again` says that none of the last answer fitted."""
        raise NotImplementedError

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        log = None if is_dynamo_compiling() else checkpoints.log_of(id(module))
        if log is not None and type(log) is not list and (chosen := next(log, MISS)) is not MISS:  # type: ignore[arg-type]
            result = chosen(module, args, kwargs, False) if chosen else MISS
            return self.original(module, *args, **kwargs) if result is MISS else result
        for again in () if is_observed() else (False, True):
            for program in self.programs(module, args, kwargs, again):
                if (result := program(module, args, kwargs, True)) is not MISS:
                    if type(log) is list:
                        log.append(program)
                    return result
        if type(log) is list:
            log.append(None)
        return self.original(module, *args, **kwargs)


class Recording(NamedTuple):
    """For one kind of call: a program for each path, and the guards that they have on the state."""

    programs: tuple[Program, ...]
    checks: tuple[Program, ...]

    def holds_for(self, module: nn.Module) -> bool:
        return all(check(module, (), {}, True) is None for check in self.checks)


class BuiltIn(StandIn):
    """The layers of one class share it. It records a layer anew whenever no program fits a call."""

    names: tuple[str, ...]

    def __init__(
        self, original: Any, names: tuple[str, ...], surroundings: Sequence[Any] = ()
    ) -> None:
        super().__init__(original)
        self.names, self._surroundings = names, surroundings
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._recordings: dict[tuple[Call, bool], list[Recording]] = {}
        self._warmth = Warmth()
        self._latest: dict[tuple[Any, ...], tuple[Program, ...]] = {}
        self.token = str(next(_tokens))  # torch.compile would make a number symbolic
        _GROUPS[self.token] = _GROUPS[self.token, original, names] = self

    @classmethod
    def like(cls, token: str, original: Any, names: tuple[str, ...]) -> "BuiltIn":
        """For the copies of the layers that shared the one with that token."""
        key = token, original, names
        return _GROUPS.get(key) or _GROUPS.setdefault(key, cls(original, names))

    def programs(self, module: nn.Module, args: Any, kwargs: Any, again: bool) -> Sequence[Program]:
        if is_dynamo_compiling():
            call = call_of(args, kwargs)
            return () if again else getattr(self, _publish_programs(self.token, call))
        given = *args, *kwargs.values()
        is_whole = self._may_replay(module, given, again)
        # The kinds follow from these, which are quicker to collect.
        kinds = [x if type(x) in _BY_VALUE else type(x) for x in given]
        key = id(module), is_whole, *kwargs, len(args), *kinds
        if again and (programs := self.fitting(module, call_of(args, kwargs), is_whole)):
            self._latest[key] = programs
            return programs
        return () if again else self._latest.get(key, ())

    def _may_replay(self, module: nn.Module, given: Any, again: bool) -> bool:
        # As one node, a whole model would give DDP no gradient until it had them all.
        is_a_layer = len(self.modules) > 1 and OF_WHOLE_MODELS.isdisjoint(self.names)
        if not (is_a_layer and module._modules) or has_modes() or is_anomaly_enabled():
            return False
        return self._warmth.is_enough(given, again)

    def fitting(self, module: nn.Module, call: Call, is_whole: bool = False) -> tuple[Program, ...]:
        if not (is_whole or self.names):
            return ()
        for recording in self._recordings.get((call, is_whole), ()):
            if recording.holds_for(module):
                return recording.programs or self.fitting(module, call)
        alike = (len(each) for key, each in [*self._recordings.items()] if key[1] is is_whole)
        if sum(alike) >= _MOST_RECORDINGS + 8 * len(self.modules):
            if is_whole:
                return self.fitting(module, call)
            warn_of(module, "its state keeps changing")
            return ()
        made = unseen(self._record_whole if is_whole else self._record, module, call)
        self._recordings[call, is_whole] = [*self._recordings.get((call, is_whole), ()), made]
        return made.programs or self.fitting(module, call)

    def _replaced(self) -> list[str]:
        return [
            name for read, owner, name, was in self._surroundings if not _is(read, owner, name, was)
        ]

    @leaving_no_cycles
    def _record_whole(self, module: nn.Module, call: Call) -> Recording:
        """With no program, if the layer is better run in parts."""
        # This reads private names at once.
        from ..replay.segmenting import guard_hooks, segmented_program

        parts = [*islice(parts_of(module), _MOST_PARTS_OF_LAYER + 1)]
        shared = (getattr(vars(x).get(PATCH), "stand_in", None) for x in parts)
        is_changed = any(isinstance(x, BuiltIn) and x._replaced() for x in shared)
        if is_changed or len(parts) > _MOST_PARTS_OF_LAYER:
            return Recording((), ())
        search = Search(access, self.names, is_whole=True)
        matches = [*search.matches(Forward(self.original, module, call))]
        hooked = [guard_hooks(match.graph) for match in matches]
        checks = tuple(state_check(match.graph) for match in matches)
        if any(hooked) or not all(match.fusions for match in matches):
            return Recording((), checks)
        layers = len(self.modules)
        return Recording(
            tuple(segmented_program(x, self.original, layers) for x in matches), checks
        )

    @leaving_no_cycles
    def _record(self, module: nn.Module, call: Call) -> Recording:
        replaced = self._replaced()
        search = Search(access, () if replaced else self.names)
        matches = [*search.matches(Forward(self.original, module, call))]
        if replaced:
            warn_of(module, f"{replaced[0]} has been replaced since kernelize")
        elif not any(match.fusions for match in matches):
            finding = recognise(module, search)
            # An adapter, or a hook on a projection, is no surprise.
            is_adapted = finding.closed and all(map(has_weights, finding.closed))
            if (obstacle := finding.obstacle(module)) and not is_adapted:
                warn_of(module, f"it has changed since kernelize: {obstacle}")
        if LINEAR_LOSS in self.names and module.training:
            _note_loss(self.token, False)
        programs = [
            program_of(match.graph, [*map(self._replacement, match.fusions)], self.original)
            for match in sorted(matches, key=lambda match: -len(match.fusions))
        ]
        return Recording(tuple(programs), tuple(state_check(match.graph) for match in matches))

    def _replacement(self, fusion: Fusion) -> Replacement:
        step = fusion.replacement
        if fusion.name != LINEAR_LOSS:
            return step
        return step._replace(
            function=_run_loss, operands=(self.token, step.function, step.operands)
        )


def _run_loss(token: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """Only a call shows whether the kernel takes its labels, so the report asks afterwards."""
    found = function(*operands)
    _note_loss(token, found is not None)
    return found


@constant
def _note_loss(token: str, is_fused: bool) -> str:
    if shared := _GROUPS.get(token):
        shared.has_fused_loss = shared.has_fused_loss or is_fused
    return token


def _is(read: Any, owner: Any, name: str, expected: Any) -> bool:
    try:
        return read(owner, name) is expected
    except (AttributeError, KeyError):
        return False


@constant
def _publish_programs(token: str, call: Call) -> str:
    """Names an attribute that holds those of all layers, for torch.compile to read.

    It would compile each layer anew if this were told which one is being called.
    """
    shared = _GROUPS[token]
    found = (shared.fitting(module, call) for module in [*shared.modules.values()])
    programs = tuple(dict.fromkeys(program for each in found for program in each))
    # With none, the name must still not hide a method.
    name = "_".join(["published", *(f"{id(program):x}" for program in programs)])
    vars(shared).setdefault(name, programs)
    return name


def _outline(module: nn.Module) -> list[Any]:
    return [(type(x), type(x).forward) for x in module.modules() if x is not module]


def skipped_member(module: nn.Module) -> str | None:
    """One that does more than its class's forward, which a package's layer may not call."""
    for path, member in module.named_modules():
        is_replaced = not has_original_forward(member) and not hasattr(member.forward, "stand_in")
        if path and (is_watched(member) or is_replaced):
            return str(path)
    return None


class Packaged(StandIn):
    """A package's layer. Its operations are not known, so it runs only while the members stay."""

    def __init__(self, original: Any, repository: Repository, function: Any) -> None:
        super().__init__(original)
        self.repository, self.function = repository, function
        self._outline: list[Any] | None = None

    def remember(self, module: nn.Module) -> "Packaged":
        self._outline = _outline(module)
        return self

    def programs(self, module: nn.Module, args: Any, kwargs: Any, again: bool) -> Sequence[Program]:
        if again:
            return ()
        if module._modules and self._outline is not None and self._outline != _outline(module):
            warn_of(module, "its members have changed since kernelize")
        elif module._modules and (path := skipped_member(module)):
            warn_of(module, f"its {path} has hooks or another forward, which the package may skip")
        else:
            return (self._run,)
        return ()

    def _run(self, module: nn.Module, args: Any, kwargs: Any, is_guarded: bool) -> Any:
        return self.function(module, *args, **kwargs)
