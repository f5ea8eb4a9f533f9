"""Runs transformers' own makers of masks, up to where they would build the matrix.

A maker works out the lengths, the offsets and a rule for each pair of positions, and hands those
to a builder. A copy of it that sees other globals hands them to `_describe`.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..blocks.host import mirrored, on_device, on_host, spans
from ..blocks.lazy import is_capturing
from ..blocks.masks import Ranges, lazy_mask, padded_ranges, ranges_of
from ..blocks.padding import Packing, packing_of
from ..errors import UnsupportedError
from .transformers import MASKING, is_defined_in

_BUILDERS = ("sdpa_mask", "eager_mask")
_SIZES = ("batch_size", "q_length", "kv_length", "q_offset", "kv_offset")


def _rules(function: Any) -> Iterator[tuple[str, Any]]:
    """The name of each rule that it requires, and the value that this was made with."""
    if type(function) is not FunctionType or function.__globals__.get("__name__") != MASKING:
        yield "", None
        return
    name = function.__qualname__.partition(".")[0]
    cells = (x.cell_contents for x in function.__closure__ or ())
    held = dict(zip(function.__code__.co_freevars, cells, strict=True))
    if name == "and_masks":
        for part in held["mask_functions"]:
            yield from _rules(part)
    elif name == "remap_positions_for_packed_sequence":  # distances inside a sequence stay
        yield from _rules(held["mask_function"])
    else:
        yield name, next(iter(held.values()), None)


def _pattern(function: Any) -> tuple[bool, int | None, Tensor | None] | None:
    """Whether it is causal, its window, and each token's sequence. None for any other rule."""
    rules = dict(listed := [*_rules(function)])
    if len(rules) < len(listed):
        return None
    sequences = rules.pop("packed_sequence_mask_function", None)
    if causal := "causal_mask_function" in rules:
        window, own = rules.pop("sliding_window_overlay", None), 0
    else:
        window, own = rules.pop("sliding_window_bidirectional_overlay", None), 1
    if [*rules] not in (["causal_mask_function"], ["bidirectional_mask_function"]):
        return None
    if window is None:
        return causal, None, sequences
    return (causal, window + own, sequences) if type(window) is int and window + own > 0 else None


class _Globals(dict[str, Any]):
    """Those of `masking_utils` as they are now, for one call of a maker."""

    def __init__(self, real: dict[str, Any], mask: Any, seen: dict[Any, Any]) -> None:
        self._real, self._mask, self._seen = real, mask, seen

    def __missing__(self, name: str) -> Any:
        found = self._real[name]
        if name == "find_packed_sequence_indices":
            return partial(self._sequences, found)
        if name == "ALL_MASK_ATTENTION_FUNCTIONS":
            return _Builders(found, self._describe)
        if name == "LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING":
            return {kind: self._ours(maker) for kind, maker in found.items()}
        is_step = name.startswith("create_") or name == "_preprocess_mask_arguments"
        return self._ours(found) if is_step else found

    def _ours(self, function: Any) -> Any:
        return self.copy_of(function) if is_defined_in(function, MASKING) else function

    def copy_of(self, function: Any) -> Any:
        inner = inspect.unwrap(function)
        return FunctionType(inner.__code__, self, None, inner.__defaults__, inner.__closure__)

    def _sequences(self, find: Any, positions: Tensor) -> Tensor | None:
        found = find(*on_host(self._seen, positions))
        return None if found is None else mirrored(found, positions.device)

    def _pattern_for(self, build: Any, given: dict[str, Any]) -> Any:
        is_stock = any(build is self._real[name] for name in _BUILDERS)
        is_known = is_stock and is_defined_in(build, MASKING) and given.keys() >= {*_SIZES}
        return is_known and _pattern(given["mask_function"])

    def _describe(self, build: Any, **given: Any) -> Any:
        if not (pattern := self._pattern_for(build, given)):
            return build(**given)
        (causal, window, sequences), device = pattern, given["device"]
        *sizes, mask, sequences = on_host(
            self._seen, *map(given.get, _SIZES), self._mask, sequences
        )
        batch, tokens, keys, _, _ = sizes = [*map(int, sizes)]
        given |= zip(_SIZES, sizes, strict=True)  # a static cache advances its offset in place
        if type(mask) is Packing:
            ranges, matrix, mask = mask.ranges(causal, window), mask.refuse, None
            given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        elif not (batch and tokens and keys) or (mask is not None and len(mask) != batch):
            return build(**given)
        else:
            mask, ranges = None if mask is None else mask.bool(), None
            matrix = partial(_matrix, build, given, mask)

        # For no items, the builder does nothing but decide whether a mask is needed.
        rule = self._real["bidirectional_mask_function"]
        none = {"batch_size": 0, "mask_function": rule, "attention_mask": mask, "device": "cpu"}
        if (empty := build(**given | none)) is None:
            return None
        ranges = ranges or _ranges(causal, window, sequences, mask, sizes, device)
        if ranges is None:
            return build(**given)
        return lazy_mask(matrix, ranges, (batch, 1, tokens, keys), empty.dtype, device)


class _StepGlobals(_Globals):
    """For one new token after a text of any length. `_mask` says whether that is padded."""

    def _describe(self, build: Any, **given: Any) -> Any:
        causal, window, sequences = self._pattern_for(build, given) or (False, None, None)
        if not causal or sequences is not None:  # a model may make one that no layer takes
            return lazy_mask(
                _refuse, None, (given["batch_size"], 1, 1, 1), torch.bool, given["device"]
            )
        is_added = build is self._real["eager_mask"]
        if not (is_added or window or self._mask):
            return None
        shape, dtype = (given["batch_size"], 1, 1, 1), given["dtype"] if is_added else torch.bool
        return lazy_mask(_refuse, Ranges(True, window), shape, dtype, given["device"])


def _refuse() -> NoReturn:
    raise UnsupportedError("the model's attention or its mask is not one that kernelize fuses")


def step_mask(maker: Any, arguments: dict[str, Any], own: Any, is_padded: bool) -> Any:
    """For tracing a step of decoding: a mask that has its rule, and no matrix.

    `own` is the padding that the model was given.
    """
    if (mask := arguments.get("attention_mask")) is not own and (is_padded or mask is not None):
        _refuse()
    return _StepGlobals(inspect.unwrap(maker).__globals__, is_padded, {}).copy_of(maker)(
        **arguments
    )


def _ranges(
    causal: bool, window: int | None, sequences: Any, mask: Any, sizes: list[int], device: Any
) -> Ranges | None:
    """From tensors on the host. None if the padding has holes."""
    batch, tokens, keys, first, skipped = sizes
    first -= skipped
    last = first + tokens - 1
    window = None if window is None or window > max(last, keys - 1 - first) else window
    if sequences is not None:
        if sequences.shape != (batch, keys) or keys != tokens or mask is not None:
            return None
        is_last = np.diff(sequences.numpy(), append=-1) != 0
        return Ranges(causal, window, on_device(np.flatnonzero(is_last) + 1, device))
    kept = np.full((batch, keys), mask is None)
    if mask is not None:
        part = mask.numpy()[:, skipped : skipped + keys]
        kept[:, : part.shape[1]] = part
    is_aligned = (first >= 0 and last == keys - 1) or not (causal or window)
    if is_aligned and kept.all():
        return Ranges(causal, window)
    start, end = spans(kept)
    if (kept.sum(1) != end - start).any() or first < 0 or is_capturing(device):
        return None
    return padded_ranges(causal, window, (start, end), first, last, device)


def _matrix(build: Any, given: dict[str, Any], mask: Tensor | None) -> Any:
    padding = None if mask is None else mask.to(given["device"], non_blocking=True)
    return build(**given | {"attention_mask": padding})


class _Builders:
    def __init__(self, real: Any, describe: Callable[..., Any]) -> None:
        self._real, self._describe = real, describe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, name: str) -> Any:
        return partial(self._describe, self._real[name])


def ranged_mask(maker: Any, arguments: dict[str, Any], seen: dict[Any, Any]) -> Any:
    """What `maker(**arguments)` gives, but lazy and with its ranges where there are such.

    `seen` holds the tensors that this forward has read already.
    """
    real, mask = inspect.unwrap(maker).__globals__, arguments.get("attention_mask")
    if packing := packing_of(mask):
        arguments |= {
            name: None for name in ("attention_mask", "position_ids") if name in arguments
        }
    found = _Globals(real, packing or mask, seen).copy_of(maker)(**arguments)
    if not packing:
        return found
    return tree_map(lambda x: x if ranges_of(x) else packing.mask(torch.bool), found)
