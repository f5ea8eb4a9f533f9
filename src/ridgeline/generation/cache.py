"""The keys and values of a call.

Their head stays in transformers' own cache, where the prompt has left it. Steps write to a short
tail, which is then appended there. So the cache grows with the text, and keeps only its windows.
The kernels find both through a table on the device, so a graph holds no memory of a call's.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

LONGEST_TAIL = 256
_TABLE_WORDS = 8  # of a `Cache` in attend.cuh


class Parts(NamedTuple):
    """Each is (items, key heads, tokens, width)."""

    head: Tensor
    tail: Tensor


def _is_readable(keys: Tensor, values: Tensor) -> bool:
    """A window's are slices of the same shape."""
    is_alike = keys.stride() == values.stride() and keys.stride()[2:] == (keys.shape[3], 1)
    offsets = keys.data_ptr(), values.data_ptr(), *(keys.itemsize * n for n in keys.stride()[:2])
    return is_alike and not any(offset % 16 for offset in offsets)


class Cache:
    def __init__(self, items: int, layers: int, most_heads: int, device: torch.device) -> None:
        # Each step adds one to all of these.
        self.counts = torch.zeros(2 * items + 1, dtype=torch.int64, device=device)
        self.positions, self.earlier, self.in_tail = self.counts.split([items, items, 1])
        self.table = self.counts.new_zeros(layers, _TABLE_WORDS)
        self.arrivals = self.counts.new_zeros(items * most_heads, dtype=torch.int32)
        self.layers: dict[int, tuple[Parts, Parts]] = {}

    def open(self, heads: Mapping[int, tuple[Tensor, Tensor]], room: int, clears: bool) -> None:
        """Gives each layer's keys and values an empty tail, for so many tokens."""
        rows = [[0] * _TABLE_WORDS] * len(self.table)
        for layer, (keys, values) in heads.items():
            if not _is_readable(keys, values):
                keys, values = (
                    x.clone(memory_format=torch.contiguous_format) for x in (keys, values)
                )
            make = keys.new_zeros if clears else keys.new_empty
            tails = [make(*x.shape[:2], room, x.shape[3], dtype=x.dtype) for x in (keys, values)]
            self.layers[layer] = Parts(keys, tails[0]), Parts(values, tails[1])
            head = keys.data_ptr(), values.data_ptr(), *keys.stride()[:2], keys.shape[2]
            rows[layer] = [*head, tails[0].data_ptr(), tails[1].data_ptr(), room]
        self.table.copy_(torch.tensor(rows, device="cpu"), non_blocking=True)
        self.in_tail.zero_()

    def append_to(self, theirs: Any, count: int) -> None:
        """Moves the first so many tokens of each tail to transformers' cache, layer by layer."""
        for layer in [*self.layers]:
            keys, values = (part.tail[:, :, :count] for part in self.layers.pop(layer))
            theirs.update(keys, values, layer)
