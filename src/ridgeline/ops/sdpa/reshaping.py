"""Other calls that do a call's work or stand for it: under `vmap`, on shards, and for packs."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from ...arrays.batching import Batch, Batched, reshaped
from ...arrays.plan import Array
from ...arrays.resizing import with_extents
from ...arrays.shards import Axes
from .arguments import VECTORS, Call

_BY_TOKEN = ("q", "out", "lse", "dout", "dlse", "dq")
_BY_KEY = ("k", "v", "dk", "dv")
_BY_HEAD = ("sinks", "dsinks")

# Enough to reach each choice in heuristics.py.
_LENGTHS = (0, 1, 4, 16, 64, 512, 2**12, 2**15)
_BATCHES = (1, 256)


def _arrays(call: Call, *names: str) -> dict[str, Array]:
    return {name: x for name in names if isinstance(x := getattr(call, name), Array)}


def batched(batch: Batch, call: Call) -> Batched | None:
    """The items of a `vmap` join the batch."""
    if call.offsets or (call.sinks and (call.dout or call.sinks.slot in batch.mapped)):
        return None
    arrays = _arrays(call, *_BY_TOKEN, *_BY_KEY, *VECTORS)
    joined = {
        name: reshaped(x, (batch.size * x.shape[0], *x.shape[1:])) for name, x in arrays.items()
    }
    return Batched(call._replace(**joined))


def shards(call: Call) -> Axes:
    """Items are independent, and so are key heads, each with its query heads."""
    leading = ["batch"] * (call.offsets is None)
    head = "head" if call.q.shape[-2] == call.k.shape[-2] else None
    labels = [(x, [*leading, None, head]) for x in _arrays(call, *_BY_TOKEN, *_BY_KEY).values()]
    labels += [(x, [*leading]) for x in _arrays(call, *VECTORS).values()]
    labels += [(x, [head]) for x in _arrays(call, *_BY_HEAD).values()]
    return Axes({x.slot: axes for x, axes in labels}, sums=bool(call.dsinks))


def other_sizes(*args: Any) -> Iterator[Call]:
    call = Call(*args)
    for count, tokens, keys in product(_BATCHES, _LENGTHS, _LENGTHS):
        if call.offsets and tokens != keys:
            continue
        groups = (_BY_TOKEN, (count, tokens)), (_BY_KEY, (count, keys))
        resized = {name: with_extents(x, {0: count}) for name, x in _arrays(call, *VECTORS).items()}
        for names, sizes in groups:
            extents = dict(enumerate(sizes[bool(call.offsets) :]))
            resized |= {name: with_extents(x, extents) for name, x in _arrays(call, *names).items()}
        for repeats in (False, True) if call.dout else (None,):
            yield call._replace(**resized, repeats=repeats)
