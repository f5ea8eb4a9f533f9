"""A kernelized model's `generate`: transformers' own, with our loop in place of its one."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.host import default_generator
from ..errors import CompileError, NotBuiltError, SetupError
from ..integrations import generation as theirs
from ..recording.capture import CAPTURING
from .loop import Call, Loop
from .requests import request_of
from .step import Step
from .tracing import Refusal, trace

_MOST_STEPS = 4  # that a model keeps, each for one batch size


class _State:
    """Of a model. It is kept beside that, so copies and pickles have none of it."""

    def __init__(self) -> None:
        self.idle: list[tuple[Any, Step]] = []  # the latest last. A call takes its own out
        self.outcome: tuple[bool, str] | None = None
        self.lock = threading.Lock()

    def take(self, key: Any) -> Step | None:
        with self.lock:
            at = next((at for at, (own, _) in enumerate(self.idle) if own == key), None)
            return None if at is None else self.idle.pop(at)[1]

    def keep(self, key: Any, step: Step) -> None:
        with self.lock:
            self.idle = [*self.idle, (key, step)][-_MOST_STEPS:]


_STATES: dict[int, _State] = {}  # by id, since a module need not be hashable


def _state_of(model: nn.Module) -> _State:
    if id(model) not in _STATES:
        weakref.finalize(model, _STATES.pop, id(model), None)
    return _STATES.setdefault(id(model), _State())


def outcome_of(model: nn.Module) -> tuple[bool, str] | None:
    """Whether the last loop of its `generate` was ours, and how or why not."""
    return _STATES[id(model)].outcome if id(model) in _STATES else None


def forget(model: nn.Module) -> None:
    _STATES.pop(id(model), None)


@contextmanager
def _compiling() -> Iterator[None]:
    try:
        yield
    except (CompileError, NotBuiltError, SetupError) as error:
        raise Refusal(f"its kernels cannot be compiled: {str(error).splitlines()[0]}") from None


def _built(traced: list[Any]) -> Step:
    """It takes the trace out of the list, so that only the model then holds its tensors."""
    with _compiling(), torch.inference_mode(False), torch.no_grad():
        step = Step(traced.pop())
    if not step.has_its_weights():
        raise Refusal("the model computes with tensors that PyTorch does not see being made")
    return step


def _inventory(model: nn.Module) -> list[int] | None:
    """The ids of its tensors, or None if a part of it is in training, and so may draw numbers."""
    found: list[int] = []
    for module in (waiting := [model]):
        if (state := vars(module))["training"]:
            return None
        waiting += [x for x in state["_modules"].values() if x is not None]
        found += map(id, (*state["_parameters"].values(), *state["_buffers"].values()))
    return found


@contextmanager
def _running(state: _State, key: Any, step: Step) -> Iterator[None]:
    weights = step.weights()
    try:
        yield
    finally:
        if step.device.type == "cuda":  # steps may still be writing to the call's memory
            torch.cuda.current_stream().synchronize()
        step.close()
        del weights
    state.keep(key, step)


def _finished(state: _State, loop: Loop, step: Step) -> Any:
    try:
        return loop.finish()
    finally:
        how = "one CUDA graph a token" if step.can_capture else "fused steps, with no CUDA graph"
        waits = "; each token waits for the host, where a processor or a criterion has to see it"
        state.outcome = True, f"the fast loop: {how}{waits * (not loop.runs_ahead)}"


def _decode(state: _State, call: Call) -> Any:
    """The forward is traced on every call, since anything about the model may have changed.

    If an earlier step is safe to run, the GPU runs it meanwhile, and nothing is shown until the
    trace has confirmed it.
    """
    request, inventory = request_of(call), _inventory(call.model)
    key = request.items, request.device, request.is_padded
    step, traced = state.take(key), []
    step = step if step and step.has_its_weights() else None
    is_likely = step and inventory and step.inventory == inventory
    loop = Loop(call, step, request) if step and is_likely else None
    if step and loop and loop.runs_ahead and not theirs.is_users(request.cache):
        with _running(state, key, step), _draws_undone(call) as keep_draws:
            loop.start()
            if loop.fits_its_cache():
                loop.keep_busy()
                traced.append(trace(call.model._call_impl, request, loop.keep_busy))
            if traced and traced[0].signature(loop.keep_busy) == step.signature:
                keep_draws()
                loop.keep_busy()
                traced.clear()
                return _finished(state, loop, step)
        state.take(key)
    loop = None  # with its cache
    traced = traced or [trace(call.model._call_impl, request)]
    is_new = step is None or traced[0].signature() != step.signature
    step = _built(traced) if step is None or is_new else step
    traced.clear()
    if is_new or inventory is None:  # then each call draws as many numbers, and a seed repeats it
        with _compiling():
            step.rehearse()
    step.inventory = inventory
    with _running(state, key, step):
        (loop := Loop(call, step, request)).start()
        return _finished(state, loop, step)


@contextmanager
def _draws_undone(call: Call) -> Iterator[Callable[[], Any]]:
    """Unless the function that it gives is called. A seed then repeats its sample."""
    generator = default_generator(call.prompt.device)
    with CAPTURING:
        saved = [generator.get_state()] if call.config.do_sample else []
    try:
        yield saved.clear
    finally:
        for before in saved:
            with CAPTURING:
                generator.set_state(before)


def _sample(
    stand_in: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    model, given = (
        stand_in.model_itself,
        (input_ids, logits_processor, stopping_criteria, generation_config),
    )
    state, call = _state_of(model), Call(model, *given, streamer, inputs)
    object.__setattr__(stand_in, "has_sampled", True)
    try:
        if synced_gpus:
            raise Refusal("the GPUs take their steps together")
        with torch.cuda.device(input_ids.device) if input_ids.is_cuda else nullcontext():
            return _decode(state, call)
    except Refusal as refusal:
        state.outcome = False, f"the stock loop, since {refusal}"
    return type(model)._sample(model, *given, synced_gpus=synced_gpus, streamer=streamer, **inputs)


class _StandIn:
    """transformers looks its loop up on the class. An instance has a model's own attributes."""

    __slots__ = ()
    model_itself: Any
    _sample = _sample

    def __init_subclass__(cls) -> None:
        """In place of transformers' own, which would register the class."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model_itself(*args, **kwargs)


@lru_cache(64)
def _stand_in_for(kind: type) -> Any:
    names = {"__slots__": ("model_itself", "has_sampled"), "__module__": kind.__module__}
    return type(kind.__name__, (_StandIn, kind), names)


def generate(model: Any, obstacle: str | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """`obstacle` is a reason for the stock loop, if the caller knows one."""
    state = _state_of(model)
    kind: Any = type(model)
    if obstacle := obstacle or theirs.obstacle_in_loop(model, kwargs):
        state.outcome = False, f"the stock loop, since {obstacle}"
        return kind.generate(model, *args, **kwargs)
    stand_in = object.__new__(_stand_in_for(kind))
    for name, value in (("__dict__", vars(model)), ("model_itself", model), ("has_sampled", False)):
        object.__setattr__(stand_in, name, value)
    result = kind.generate(stand_in, *args, **kwargs)
    if not stand_in.has_sampled:
        state.outcome = False, f"the stock loop, since {theirs.other_search(model)}"
    return result
