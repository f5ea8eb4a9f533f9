"""A call of one of transformers' attention functions, or of PyTorch's own."""

import inspect
import operator
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..arrays.interception import unseen
from ..arrays.library import autocast_dtype
from ..blocks.attention import attend, can_attend, is_faster, lazy_weights
from ..blocks.masks import LazyMask, Ranges, builder_of, ranges_of
from ..integrations.attention import (
    SETTINGS,
    Meaning,
    eager_weights,
    is_look_up,
    meaning_of,
    settings_of,
)
from ..integrations.transformers import is_theirs
from ..ops.sdpa.arguments import WIDEST
from ..recording.callees import home_of
from ..recording.graph import Node, Role, Starred, apply, constant, map_nodes
from ..recording.rewriting import Replacement
from .fusion import SOFTMAX_ATTENTION, Draw, Fusion, Sample, fit, fixed, is_ordinary
from .patterns import Reader, bound
from .probing import is_probing

_SDPA_NAME = "scaled_dot_product_attention"
# Some libraries put a function of their own in its place.
_SDPA: Any = next(filter(inspect.isbuiltin, [getattr(functional, _SDPA_NAME)]), None)
_SOFTMAX, _MATMUL = functional.softmax, torch.matmul
_NUMBERS = (int, float)
_UNMASKED = {False: Ranges(), True: Ranges(causal=True)}
_PROBED_TOKENS, _USUAL_WIDTH = 48, 64

# Running


def _takes(q: Any, k: Any, v: Any, scale: Any, dropout: Any) -> bool:
    if not (is_ordinary(q) and is_ordinary(k) and is_ordinary(v)) or q.is_nested:
        return False
    is_scaled = scale is None or (type(scale) in _NUMBERS and scale > 0)
    is_kept = type(dropout) in _NUMBERS and dropout == 0
    return is_scaled and is_kept and q.dtype != torch.float64 and can_attend(q, k, v) and fit(q)


def _ranges_for(q: Tensor, k: Tensor, mask: Tensor, has_sinks: bool) -> Ranges | None:
    ranges = ranges_of(mask)
    if ranges is None or mask.shape != (q.shape[0], 1, q.shape[2], k.shape[2]):
        return None
    # An added mask spreads such a query over all keys, unless a sink takes all of it.
    if ranges.has_blind_queries and mask.dtype != torch.bool and not has_sinks:
        return None
    return ranges if mask.device == q.device else None


def _by_sdpa(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any) -> Tensor | None:
    ranges, tokens = None, q.shape[2]
    if mask is not None and (causal or (ranges := _ranges_for(q, k, mask, False)) is None):
        return None
    if causal and k.shape[2] != tokens:  # PyTorch aligns the first query with the first key
        if k.shape[2] < tokens:
            return None
        k, v = k[:, :, :tokens], v[:, :, :tokens]
    if not (is_faster(q, ranges) or is_probing()):
        return None
    return attend(q, k, v, _UNMASKED[causal] if ranges is None else ranges, scale)


def run_sdpa(
    q: Any, k: Any, v: Any, mask: Any, dropout: Any, causal: Any, scale: Any, has_groups: Any
) -> Any:
    if not _takes(q, k, v, scale, dropout) or (q.shape[1] != k.shape[1] and not has_groups):
        return None
    # PyTorch's result lies like the queries, and the code may count on that.
    if not q.stride(3) < q.stride(1) < q.stride(2) < q.stride(0) or type(causal) is not bool:
        return None
    y = _by_sdpa(q, k, v, mask, causal, scale)
    return None if y is None else (y.transpose(1, 2),)


def run_function(function: Any, expected: Any, meaning: Meaning, call: Any, options: Any) -> Any:
    found = unseen(_by_function, function, meaning, call, options) if function is expected else None
    if found is None and not torch.compiler.is_compiling() and type(call[4]) is LazyMask:
        found = function(*call[:4], call[4].matrix, **options)
    return None if found is None else (found,)


def _by_function(function: Any, meaning: Meaning, call: Any, options: Any) -> Any:
    module, q, k, v, mask = call
    for name in meaning.others:
        if options.get(name) is not None and options[name] is not False:
            return None
    scale = options.get("scaling")
    if not _takes(q, k, v, scale, options.get("dropout", 0)):
        return None
    if meaning.is_eager:
        is_stock = functional.softmax is _SOFTMAX and torch.matmul is _MATMUL
        return _by_eager(function, meaning, call, options) if is_stock else None
    if functional.scaled_dot_product_attention is not _SDPA:
        return None
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    # A row may stand for a batch that would have had no mask, and so have followed this flag.
    if (ranges := ranges_of(mask)) and ranges.offsets is not None and ranges.causal != bool(causal):
        return None
    y = _by_sdpa(q, k, v, mask, bool(mask is None and causal and q.shape[2] > 1), scale)
    return None if y is None else (y, None)


def _by_eager(function: Any, meaning: Meaning, call: Any, options: Any) -> Any:
    module, q, k, v, mask = call
    scale, softcap = options.get("scaling"), options.get("softcap") if meaning.has_softcap else None
    sinks = module.sinks if meaning.has_sinks else None
    if scale is None or getattr(getattr(module, "config", None), "output_attentions", False):
        return None
    if not (softcap is None or (type(softcap) in _NUMBERS and softcap > 0)):
        return None
    if sinks is not None and not (is_ordinary(sinks) and sinks.shape == (q.shape[1],)):
        return None
    ranges: Any = _UNMASKED[False]
    if mask is not None:
        ranges = None if mask.dtype == torch.bool else _ranges_for(q, k, mask, sinks is not None)
    if ranges is None:
        return None
    y = attend(q, k, v, ranges, scale, softcap, sinks)
    if torch.compiler.is_compiling():  # which drops them if nothing reads them
        return y, function(*call, **options)[1]
    return y, _weights_of(function, call, options, sinks)


class _Excerpt(NamedTuple):
    """Stands for a module or its config in a trace, which fails if it reads more of them."""

    names: tuple[str, ...]
    held: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name in self.names and name not in self.held:
            raise AttributeError(name)
        return self.held[name]

    @classmethod
    def of(cls, owner: Any, *names: str, **more: Any) -> "_Excerpt":
        held = {name: x for name in names if (x := getattr(owner, name, cls)) is not cls}
        return cls(names, held | more)


def _callees_of(function: Any) -> list[Any]:
    named = map(function.__globals__.get, function.__code__.co_names)
    return [functional.softmax, torch.matmul, getattr(functional, _SDPA_NAME), *named]


def _excerpt_of(function: Any, callees: list[Any], module: nn.Module) -> _Excerpt:
    if any(map(operator.is_not, _callees_of(function), callees)):
        raise LookupError(f"something that {function.__name__} calls has been replaced")
    config = _Excerpt.of(getattr(module, "config", None), "output_attentions")
    return _Excerpt.of(module, *SETTINGS, "is_causal", "sinks", config=config)


def _weights_of(function: Any, call: Any, options: Any, sinks: Tensor | None) -> Tensor:
    module, q, k, v, mask = call
    dtype = q.dtype
    if autocast_dtype(q):  # each function has its own casts, which a batch of no items shows
        empty = None if mask is None else q.new_empty(0, 1, 1, 1, dtype=mask.dtype)
        with torch.no_grad():
            dtype = function(module, q[:0], k[:0], v[:0], empty, **options)[1].dtype
    # Before they are read, a cache may overwrite the keys, and an optimizer the sinks.
    kept = k.to(q.dtype, copy=True), *([] if sinks is None else [sinks.clone()])
    weigh = partial(eager_weights, function, settings_of(module), options, builder_of(mask))
    return lazy_weights(weigh, dtype, q, *kept)


# The probe


def _probed_call(function: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Any:
    """The arguments and the options, with a module that has all that the functions read."""
    module = SimpleNamespace(num_key_value_groups=1, training=True, sinks=sinks)
    meaning: Any = meaning_of(function)
    options = {"scaling": q.shape[-1] ** -0.5} | ({"softcap": 2.0} if meaning.has_softcap else {})
    return (module, q, k, v, None), options


def _our_function(function: Any, *tensors: Tensor) -> Any:
    meaning: Any = meaning_of(function)
    found = _by_function(function, meaning, *_probed_call(function, *tensors))
    return found and found[:1]


def _their_function(function: Any, *tensors: Tensor) -> Any:
    call, options = _probed_call(function, *tensors)
    return function(*call, **options)[0]


def _fusion(node: Node, call: Any, module: nn.Module, probed: tuple[Any, ...]) -> Fusion:
    """`probed` is our function, theirs, and the constants that both take before the tensors."""
    ours, theirs, *constants = probed
    width = getattr(module, "head_dim", None)
    width = width if type(width) is int and width % 8 == 0 and width <= WIDEST else _USUAL_WIDTH
    like = torch.empty(width, device="meta")
    heads = [Node(None, role=Role.EARLY, value=like, kind=Tensor) for _ in range(4)]
    operands = (*constants, *heads)
    result = Node(theirs, operands, role=Role.PURE, kind=Tensor)

    def samples(draw: Draw) -> Iterator[Sample]:
        given = [draw((2, _PROBED_TOKENS, 2, width)).transpose(1, 2) for _ in range(3)]
        if can_attend(*given):
            yield dict(zip(heads, (*given, fixed(draw((1, 2))[0])), strict=True))

    return Fusion(
        SOFTMAX_ATTENTION,
        Replacement(call[0], call[1:], (node,), [node], {node}),
        samples,
        probed=Replacement(ours, operands, (result,), [result], {result}),
    )


def _our_sdpa(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Any:
    return run_sdpa(q, k, v, None, 0, True, None, False)


def _their_sdpa(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Any:
    return _SDPA(q, k, v, is_causal=True)


# Recognising


def _function_of(callee: Any) -> Any:
    """What it is now. Each call checks that it still is."""
    if type(callee) is not Node:
        return None
    is_looked_up = callee.role is Role.OPAQUE and is_look_up(getattr(callee.target, "value", None))
    if is_looked_up and all(x.role is Role.STATE for x in callee.inputs):
        with suppress(KeyError):
            return apply(*map_nodes((callee.target, callee.args, callee.kwargs), lambda x: x.value))
    return callee.value


def is_known_function(callee: Any) -> bool:
    return inspect.isfunction(function := _function_of(callee)) and bool(meaning_of(function))


def may_return_weights(reader: Reader, node: Node) -> bool:
    """Whether it calls an eager function. Another implementation then means another recording."""
    for x in getattr(node.target, "inputs", ()):
        reader.value(x)
    return getattr(_function_of(node.target), "__name__", "") == "eager_attention_forward"


def _function_at(reader: Reader, node: Node) -> Fusion | None:
    function = _function_of(node.target) if node.role is Role.OPAQUE else None
    if not (inspect.isfunction(function) and (meaning := meaning_of(function))):
        return None
    options, call = dict(node.kwargs), node.args
    call += (options.pop(meaning.mask_name),) if meaning.mask_name in options else ()
    if len(call) != 5 or Starred in map(type, call) or not reader.is_handed_its_module(node):
        return None
    if any(type(options.get(name)) is Node for name in meaning.others):  # such as a bias
        return None
    operands = run_function, node.target, constant(function), constant(meaning), call, options
    probed = _our_function, _their_function, function
    found = _fusion(node, operands, call[0].value, probed)
    callees = _callees_of(function)
    helpers = (home_of(x) for x in callees[3:] if callable(x))
    if callees[:3] != [_SOFTMAX, _MATMUL, _SDPA] or not all(map(is_theirs, helpers)):
        return found
    look_up = (node.target, function) if node.target.is_dynamic else None
    return found._replace(look_up=look_up, excerpt=partial(_excerpt_of, function, callees))


def _sdpa_at(reader: Reader, node: Node) -> Fusion | None:
    if node.target is not _SDPA:
        return None
    later: Any = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}
    given = bound(node, _SDPA_NAME, "query", "key", "value", **later, enable_gqa=False)
    if not given:
        return None
    return _fusion(node, (run_sdpa, *given), reader.graph.module.value, (_our_sdpa, _their_sdpa))


def attentions(reader: Reader) -> list[Fusion]:
    found = (_function_at(reader, x) or _sdpa_at(reader, x) for x in reader.graph.nodes)
    return [x for x in found if x]
