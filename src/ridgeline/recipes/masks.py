"""transformers' masks, as ranges of keys.

To look at the padding or the positions is to wait for the GPU, which torch.compile and a CUDA graph
cannot. Often a recording shows that there is nothing to see: the model has just counted them.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..arrays.interception import current_tracer
from ..blocks.lazy import is_capturing
from ..blocks.masks import with_ranges
from ..blocks.padding import packing_of
from ..integrations import transformers
from ..integrations.masks import ranged_mask, step_mask
from ..recording.graph import MORE, Node, Role
from ..recording.rewriting import Replacement
from .fusion import ATTENTION_MASK, Fusion, is_ordinary
from .patterns import Reader, bound

CACHES = ("past_key_values", "cache")  # releases differ in this argument's name
_PLAIN = ("config", "inputs_embeds", "position_ids", *CACHES)


def _is_readable(x: Any) -> bool:
    return is_ordinary(x) and x.ndim == 2 and (x.is_cuda or x.is_cpu)


def _compiled_mask(maker: Any, given: Any, cache: Any, test: Any, kind: Any) -> Any:
    (causal, has_window), config = kind, given["config"]
    for name, x in given.items():
        if x is not None and (name not in _PLAIN or name == "position_ids"):
            return None
    window = config.sliding_window if has_window else None
    if not causal or not test(config, cache) or (has_window and type(window) is not int):
        return None
    is_short = window is None or given["inputs_embeds"].shape[1] < window
    if is_short and config._attn_implementation == "sdpa":
        return (None,)
    return (with_ranges(maker(**given), True, None if is_short else window),)


def run_mask(maker: Any, given: Any, cache: Any, first: Any, seen: Any, *known: Any) -> Any:
    """`first` is where the positions were counted from, if they were."""
    if type(first) is int and "position_ids" in given:
        given = {**given, "position_ids": None}
    if torch.compiler.is_compiling():
        return _compiled_mask(maker, given, cache, *known)
    if tracer := current_tracer():
        return (tracer.unseen(step_mask, maker, given, tracer.mask, tracer.is_padded),)
    x, mask = given["inputs_embeds"], given.get("attention_mask")
    read = [y for y in (mask, given.get("position_ids")) if y is not None]
    if not packing_of(mask):
        if not (isinstance(x, Tensor) and (x.is_cuda or x.is_cpu) and all(map(_is_readable, read))):
            return None
        if (read or cache is not None) and is_capturing(x.device):
            return None
    return (ranged_mask(maker, given, seen),)


def first_position(reader: Reader, positions: Any) -> Any:
    """`first`, from `(arange(n) + first).unsqueeze(0)`. None if they are anything else."""
    row = bound(positions, "unsqueeze", "input", "dim")
    if not row or not reader.are(row[1:], 0):
        return None
    counted, first = bound(row[0], "add", "input", "other") or (row[0], 0)
    return first if bound(counted, "arange", "end", device=None, dtype=None) else None


def _arguments(node: Node) -> dict[str, Any] | None:
    """By name, if the maker takes them without the help of its decorators."""
    signature = inspect.signature(inspect.unwrap(node.target.value))
    given = dict(zip(signature.parameters, node.args, strict=False)) | node.kwargs
    is_whole = MORE not in given and len(given) == len(node.args) + len(node.kwargs)
    is_named = {"config", "inputs_embeds"} <= given.keys() <= signature.parameters.keys()
    return given if is_whole and is_named else None


def masks(reader: Reader) -> list[Fusion]:
    makers, found, is_written = transformers.mask_makers(), [], False
    seen = None  # the tensors that have been read, for as long as nothing can have changed them
    for node in [*reader.graph.nodes]:
        is_written |= node.role is Role.IN_PLACE
        seen = None if node.role in (Role.IN_PLACE, Role.OPAQUE) else seen
        maker = getattr(node.target, "value", None)
        if not (inspect.isfunction(maker) and maker in makers and (given := _arguments(node))):
            continue
        if seen is None:
            seen = Node(dict, role=Role.PURE, kind=object, scopes=node.scopes, epoch=node.epoch)
            reader.insert(seen, before=node)
            reader.users = reader.graph.users()
        cache = next(filter(None, map(given.get, CACHES)), None)
        first = None if is_written else first_position(reader, given.get("position_ids"))
        known = transformers.plain_mask_test(), makers[maker]
        operands = node.target, given, cache, first, seen, *known
        replaced = Replacement(run_mask, operands, (node,), [node], {node})
        found.append(Fusion(ATTENTION_MASK, replaced, lambda _: iter(())))
    return found
