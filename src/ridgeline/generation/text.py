"""The growing text. The GPU appends to it and pads it, and the host follows a few tokens behind."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .kernels.launching import gpu_of, launch

MOST_AHEAD = {"cuda": 6, "cpu": 1}  # tokens that the host has not seen
_THREADS = 256


@contextmanager
def lent(tokens: Tensor) -> Iterator[Tensor]:
    """A dense copy for code of the user's, which may keep it. Its edits count, as on stock's."""
    yield (own := tokens.clone(memory_format=torch.contiguous_format))
    tokens.copy_(own)


class Text:
    def __init__(self, prompt: Tensor, ends: list[int], pad: int | None) -> None:
        """Rows that have ended get `pad`, or with None go on."""
        self._tokens, self._pad, self._ends = prompt.long(), pad, np.array(ends, np.int64)
        self.length = self.seen = prompt.shape[1]
        self._device_ends = torch.from_numpy(self._ends).to(prompt.device, non_blocking=True)
        self._device_ended = prompt.new_zeros(len(prompt), dtype=torch.bool)
        self._ended = np.zeros(len(prompt), bool)
        self.most_ahead = MOST_AHEAD[prompt.device.type]
        shape = self.most_ahead + 1, len(prompt)
        self._slots = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=prompt.is_cuda)
        self._events: deque[Any] = deque()

    @property
    def has_ended(self) -> bool:
        return bool(self._ended.all())

    def so_far(self, length: int | None = None) -> Tensor:
        return self._tokens[:, : length or self.length]

    def reserve(self, count: int) -> None:
        self._tokens = torch.nn.functional.pad(self.so_far(), (0, count)).contiguous()

    def append(self, chosen: Tensor, fed: Tensor) -> None:
        """It also writes the tokens to `fed`, which is (rows, 1)."""
        column, slot = self._tokens[:, self.length], self._slots[self.length % len(self._slots)]
        if gpu_of(chosen):
            pad = self._pad, self._pad is not None
            given = chosen, self._device_ends, len(chosen), len(self._ends), pad, self._device_ended
            written = column, self._tokens.stride(0), fed, slot
            launch("append", chosen, 1, {"THREADS": _THREADS}, given, written)
        else:
            slot[:] = (
                chosen if self._pad is None else chosen.masked_fill(self._device_ended, self._pad)
            )
            self._device_ended |= torch.isin(slot, self._device_ends)
            column[:] = fed[:, 0] = slot.clamp(min=0)
        self._events.append(torch.cuda.current_stream().record_event() if chosen.is_cuda else None)
        self.length += 1

    def has_news(self) -> bool:
        return bool(self._events) and (self._events[0] is None or self._events[0].query())

    def see_next(self) -> np.ndarray[Any, Any]:
        """Waits for the first token of each row that the host has not seen."""
        if event := self._events.popleft():
            event.synchronize()
        tokens: np.ndarray[Any, Any] = self._slots.numpy()[self.seen % len(self._slots)].copy()
        self._ended |= (tokens[:, None] == self._ends).any(1)
        self.seen += 1
        return tokens

    def end(self, rows: Tensor) -> None:
        self._device_ended |= rows
        self._ended = self._device_ended.cpu().numpy().copy()
