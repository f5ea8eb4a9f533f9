"""What is known of transformers' `generate`: its loop, options, processors, criteria and caches."""

import copy
import inspect
import math
import sys
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..system.bytecode import instructions, with_nested
from ..system.modules import imported
from .decoders import is_hooked
from .peft import is_about_to_unmerge
from .transformers import is_defined_in

_UTILS = "transformers.generation.utils"
_PROCESSORS = "transformers.generation.logits_process"
_ENDLESS = 2**31  # tokens
IDLE_INPUTS = ("tokenizer",)  # it is for `stop_strings`, but their loop hands it to the forward too

# The options that their loop reads itself. All others reach it as processors and criteria.
_KNOWN_OPTIONS = {
    *"""_pad_token_tensor compile_config do_sample is_assistant max_length output_attentions
    output_hidden_states output_logits output_scores return_dict_in_generate""".split()  # noqa: SIM905
}
_STOCK_OPTIONS = ("output_attentions", "output_hidden_states", "prefill_chunk_size", "is_assistant")
_OWN_METHODS = (
    *("_sample", "_prefill"),
    *("_update_model_kwargs_for_generation", "_has_unfinished_sequences"),
)
# In the order of `rl.sample`, with their arguments there.
_FILTERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
# They keep no state, and leave their inputs as they are.
_PURE = {
    *_FILTERS,
    *"""ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor
    LogitNormalization MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor
    RepetitionPenaltyLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    SuppressTokensLogitsProcessor TypicalLogitsWarper""".split(),  # noqa: SIM905
}
# Their code does the same on each call. Accelerate's converts results, and TRL's adds an option.
_LIBRARIES = (
    *("torch.", "transformers.", "peft.", "bitsandbytes.", "ridgeline."),
    *("accelerate.utils.operations", "trl.trainer.utils"),
)
# In the user's code, these leave or read something that no operation on tensors shows.
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE")
_EFFECTS = {
    *"""append appendleft extend insert next pop popleft print put random setattr setdefault time
    write""".split()  # noqa: SIM905
}


def can_generate(module: nn.Module) -> bool:
    mixin = getattr(imported(_UTILS), "GenerationMixin", None)
    return mixin is not None and isinstance(module, mixin)


def obstacle_in_loop(model: Any, options: dict[str, Any]) -> str | None:
    """Why our loop cannot stand for this model's, which calls its methods for each token."""
    if options.get("custom_generate") is not None:
        return "`custom_generate` is set"
    for name in _OWN_METHODS:
        if not is_defined_in(getattr(model, name, None), _UTILS):
            return f"the model has its own `{name}`"
    if not _is_known(model.prepare_inputs_for_generation):
        return "the model has its own `prepare_inputs_for_generation`"
    return _unknown_option(type(model)._sample)


def other_search(model: Any) -> str:
    """Why a call has not come to the loop. BLIP-2's, for one, only calls its language model's."""
    if type(model).generate is not sys.modules[_UTILS].GenerationMixin.generate:
        return "its own `generate` has run another search, or a part's `generate`"
    return "it has beams, an assistant, or another search than greedy or sampling"


@lru_cache(8)
def _unknown_option(loop: Any) -> str | None:
    options = vars(sys.modules[_UTILS].GenerationConfig())
    unknown = sorted({*inspect.unwrap(loop).__code__.co_names} & options.keys() - _KNOWN_OPTIONS)
    return f"this release of transformers has the option `{unknown[0]}`" if unknown else None


def obstacle_in_options(config: Any, criteria: Any) -> str | None:
    if name := next((name for name in _STOCK_OPTIONS if getattr(config, name, None)), None):
        return f"`{name}` is set"
    return "no criterion limits the length" if criteria.max_length is None else None


def length_limit(criteria: Any) -> int:
    """They only compare with theirs, so it may be a fraction, or a tokenizer's 1e30 for none."""
    limit: int = math.ceil(min(criteria.max_length, _ENDLESS))
    return limit


def _home(function: Any) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _is_known(forward: Any) -> bool:
    """Whether it, and all that it wraps, is a library's code or a layer that we have recorded."""
    if type(forward).__module__.startswith("ridgeline."):
        names = forward.names_for(forward.__self__) if forward.stand_in else ()
        return _is_known(type(forward.__self__).forward) if names == () else names is not None
    function = getattr(forward, "__func__", forward)
    called = function if inspect.isfunction(function) else type(function).__call__
    if not _home(called).startswith(_LIBRARIES):
        return False
    cells = zip(called.__code__.co_freevars, called.__closure__ or (), strict=True)
    inner = [x.cell_contents for name, x in cells if name == "original_forward"]  # TRL's
    inner = inner or [x for x in [getattr(function, "__wrapped__", None)] if x]
    return all(map(_is_known, inner))


_is_known_code = lru_cache(1024)(_is_known)


@lru_cache(1024)
def _has_effects(kind: type, forward: Any) -> bool:
    """A recognised layer of the user's may also keep a log, or draw numbers, in plain Python."""
    for function in (waiting := [forward]):
        found = [getattr(function, "__wrapped__", None)]
        if inspect.isfunction(function) and not _is_library(_home(function)):
            codes = [*with_nested(function.__code__)]
            names = {name for code in codes for name in code.co_names}
            if names & _EFFECTS or any(x.opname in _STORES for y in codes for x in instructions(y)):
                return True
            tables = function.__globals__, *map(vars, kind.__mro__)
            found += [table.get(name) for table in tables for name in names]
        waiting += {x for x in found if inspect.isfunction(x)} - {*waiting}
    return False


def _is_compiled(forward: Any) -> bool:
    """A trace would have torch.compile work on the tracer, and on its stand-ins."""
    return hasattr(forward, "get_compiler_config")


def stranger_in(frame: Any, outermost: CodeType) -> str | None:
    """The name of a function on the stack that is no library's.

    Forwards, and the programs that stand for them, are `obstacle_in_model`'s concern.
    """
    cleared = None  # the globals of a library. The next frame often has the same
    while (code := frame.f_code) is not outermost:
        if (space := frame.f_globals) is not cleared:
            if _is_library(space.get("__name__")):
                cleared = space
            elif code.co_name != "forward":
                return str(code.co_qualname)
        frame = frame.f_back
    return None


@lru_cache(1024)
def _is_library(home: str | None) -> bool:
    is_pythons = str(home).partition(".")[0] in sys.stdlib_module_names
    return is_pythons or f"{home}.".startswith((*_LIBRARIES, "kernels."))


def obstacle_in_model(model: Any) -> str | None:
    """Code that a graph would run only once, where it expects to run for each token."""
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager", None):
        return f"the model's attention function is `{attention}`"
    waiting = [model]
    while waiting:
        if isinstance(module := waiting.pop(), torch.jit.ScriptModule):
            return f"{_path_of(module, model)} is TorchScript"
        kind: Any = type(module)
        state, forward = vars(module), kind.forward
        waiting += [x for x in state["_modules"].values() if x is not None]
        if (own := state.get("forward")) is None and forward is nn.Module.forward:
            continue  # a container
        if is_hooked(module, module is model):
            return f"{_path_of(module, model)} has hooks"
        if inspect.isfunction(own) and _is_compiled(own):
            return f"{_path_of(module, model)} has a compiled forward"
        if is_about_to_unmerge(module):
            return f"{_path_of(module, model)} has yet to unmerge its disabled adapter"
        if not (_is_known_code(forward) if own is None else _is_known(own)):
            return f"{_path_of(module, model)} runs code that kernelize has not recognised"
        if own is not None and _has_effects(kind, forward):
            return f"{_path_of(module, model)} runs code that may keep a state of its own"
    return None


def _path_of(module: nn.Module, model: nn.Module) -> str:
    return next(path for path, x in model.named_modules() if x is module) or "the model"


def is_token(model: Any, token: int) -> bool:
    return 0 <= token < getattr(model.config.get_text_config(decoder=True), "vocab_size", _ENDLESS)


def longest_text(model: Any) -> int:
    return getattr(model.config, "max_position_embeddings", None) or sys.maxsize


# Caches


def cache_name() -> str:
    """That of the forward's argument, and of the result's field. Releases differ."""
    fields = sys.modules[_UTILS].GenerateDecoderOnlyOutput.__dataclass_fields__
    return "cache" if "cache" in fields else "past_key_values"


def mask_of(inputs: dict[str, Any], config: Any, items: int) -> Any:
    """Later releases keep only the length of one that hides nothing."""
    mask, length = inputs.get("attention_mask"), getattr(config, "_mask_length", None)
    return torch.ones(items, length, device="cpu") if mask is None and length else mask


def is_users(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


def empty_cache(model: Any) -> Any:
    return sys.modules[_UTILS].DynamicCache(config=model.config.get_text_config(decoder=True))


def cache_to_fill(cache: Any) -> Any:
    """The user's own, or else a copy: a call may have to start again."""
    if not is_users(cache):
        cache = copy.copy(cache)
        cache.layers = [*map(copy.copy, cache.layers)]
    return cache


def obstacle_in_cache(cache: Any) -> str | None:
    caches = sys.modules["transformers.cache_utils"]
    if cache is None:
        return "there is no cache"
    if type(cache) is not caches.DynamicCache:
        return f"the cache is a {type(cache).__name__}"
    if cache.offloading:
        return "the cache is offloaded"
    for layer in cache.layers:
        is_plain = type(layer) in (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)
        if not is_plain or getattr(layer, "record_past", False):
            return f"the cache has a {type(layer).__name__}"
    return None


def is_only_for_speed(cache: Any, config: Any) -> bool:
    """Whether it is a static cache that nobody outside the call will see."""
    is_static = type(cache) is sys.modules["transformers.cache_utils"].StaticCache
    return is_static and not (cache.offloading or is_users(cache) or config.return_dict_in_generate)


def window_of(cache: Any, layer: int) -> int | None:
    """Of the keys that this layer of the cache gives back."""
    return (
        getattr(cache.layers[layer], "sliding_window", None) if layer < len(cache.layers) else None
    )


# Processors and criteria


def _name_of(instance: Any, home: str = _PROCESSORS) -> str | None:
    """That of its class, if that is one of theirs."""
    return (
        type(instance).__name__
        if _home(type(instance).__call__) == type(instance).__module__ == home
        else None
    )


def are_pure(processors: Any) -> bool:
    """Whether it does no harm to call them for tokens that are then dropped."""
    return _name_of(processors) == "LogitsProcessorList" and all(
        _name_of(x) in _PURE for x in processors
    )


def split_off_filters(processors: Any) -> tuple[list[Any], dict[str, Any]]:
    """The others, and the arguments of `rl.sample` that stand for the last ones."""
    rest, filters = [*processors], {}
    for name, argument in reversed(_FILTERS.items()):
        last = rest[-1] if rest else None
        is_usual = getattr(last, "filter_value", -math.inf) == -math.inf
        if _name_of(last) == name and is_usual and getattr(last, "min_tokens_to_keep", 1) == 1:
            value = getattr(rest.pop(), argument)
            filters[argument] = int(value) if argument == "top_k" else float(value)
    return rest, filters


def shortest_text(processor: Any) -> int | None:
    """If all that it does is to rule out the end tokens until the text has this length."""
    if (name := _name_of(processor)) == "MinNewTokensLengthLogitsProcessor":
        return int(processor.prompt_length_to_skip + processor.min_new_tokens)
    return processor.min_length if name == "MinLengthLogitsProcessor" else None


class Stops(NamedTuple):
    length: int
    ends: list[int]
    pad: int | None  # for rows that have ended
    are_known: bool  # whether the length and the end tokens are all that the criteria look at


def pad_of(criteria: Any, config: Any, rows: int) -> int | None:
    """The token that a row goes on with after its end. A single row never does."""
    pads = rows > 1 and any(hasattr(x, "eos_token_id") for x in criteria)
    return int(config._pad_token_tensor) if pads else None


def stops_of(criteria: Any, config: Any, rows: int) -> Stops:
    home = "transformers.generation.stopping_criteria"
    names = [_name_of(x, home) for x in criteria]
    ends = [
        x.eos_token_id
        for x, name in zip(criteria, names, strict=True)
        if name == "EosTokenCriteria"
    ]
    are_known = sorted(map(str, names)) == [*["EosTokenCriteria"] * len(ends), "MaxLengthCriteria"]
    listed = [token for x in ends for token in x.flatten().tolist()]
    return Stops(length_limit(criteria), listed, pad_of(criteria, config, rows), are_known)


def output(sequences: Any, scores: Any, logits: Any, cache: Any) -> Any:
    kind = sys.modules[_UTILS].GenerateDecoderOnlyOutput
    return kind(sequences=sequences, scores=scores, logits=logits, **{cache_name(): cache})
