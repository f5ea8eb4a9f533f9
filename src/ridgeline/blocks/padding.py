"""Lays the tokens of a padded batch that count end to end in one row, and puts them back."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..errors import UnsupportedError
from .host import on_device, spans
from .lazy import Cell, LazyTensor, Source
from .masks import Ranges, padded_ranges

STEP = 128  # of the row's length, so that batches share their plans
_LEAST_SAVING = 0.1
_REMEDY = 'pass exclude="Padding" to rl.kernelize'


class NeedsTheBatch(UnsupportedError):
    """Something wants to read a mask, which has no matrix for the one row."""


class Packing(Source):
    """Of each item it keeps a span. The rest of the row repeats a token, and attends to nothing.

    Args:
        real: (batch, tokens), on the host. Attention sees these tokens.
        wanted: Likewise, the tokens whose outputs are needed even if they are padding.
    """

    def __init__(self, real: Any, wanted: Any, device: torch.device) -> None:
        self._device, self.shape = device, real.shape
        (self._start, end), (first, last) = spans(real | wanted), spans(real)
        self._lengths = end - self._start
        self._keys = np.maximum(first - self._start, 0), np.maximum(last - self._start, 0)
        self.count = int(self._lengths.sum())
        self.length = (self.count // STEP + 1) * STEP
        self.has_holes = (real.sum(1) != last - first).any()
        saved = real.size - self.length
        is_worth_it = saved >= max(STEP, _LEAST_SAVING * real.size)
        self.pays = self.count > 0 and is_worth_it and not self.has_holes
        self.is_masked = False  # whether a maker of masks has asked for the ranges

    def upload(self) -> None:
        """Gives the device what it needs to pack and unpack."""
        columns = np.arange(self.shape[1]) - self._start[:, None]
        is_kept = ((columns >= 0) & (columns < self._lengths[:, None])).ravel()
        sources = np.flatnonzero(is_kept)
        filled = np.pad(sources, (0, self.length - self.count), "edge")
        places = np.where(is_kept, is_kept.cumsum() - 1, 0)
        parts = [filled, places, np.flatnonzero(~is_kept)]
        whole = on_device(np.concatenate(parts), self._device, np.int64)
        self.sources, self.places, self.skipped = whole.split([*map(len, parts)])

    def pack(self, x: Tensor) -> Tensor:
        """(batch, tokens, ...) to (1, length, ...)."""
        return x.flatten(0, 1).index_select(0, self.sources)[None]

    def pack_positions(self, positions: Tensor) -> Tensor:
        """Some rotary tables depend on the highest position, so the row ends with that."""
        packed = self.pack(positions.expand(self.shape))
        packed[0, -1] = positions.max()
        return packed

    def unpack(self, x: Tensor) -> Tensor:
        """(1, length, width) to (batch, tokens, width). Skipped tokens may take no gradient."""
        whole: Tensor = _Unpacked.apply(self, x)  # type: ignore[no-untyped-call]
        return whole

    def ranges(self, causal: bool, window: int | None) -> Ranges:
        self.is_masked = True
        (start, end), ranges = self._keys, Ranges(causal, window)
        if (end - start != self._lengths).any():
            ranges = padded_ranges(causal, window, self._keys, 0, self._lengths - 1, self._device)
        return ranges._replace(offsets=on_device(self._lengths.cumsum(), self._device))

    def mask(self, dtype: torch.dtype) -> Tensor:
        """What stands for the padding mask, and has no values."""
        return LazyTensor(Cell(self), (1, self.length), dtype, self._device)

    def refuse(self) -> NoReturn:
        raise NeedsTheBatch(f"a mask is read where padding was skipped; {_REMEDY}")

    compute = refuse


def _checked(rows: Tensor, skipped: Tensor) -> Tensor:
    """The gradient of all tokens, if the skipped ones have none."""
    is_reached = (rows.index_select(0, skipped).abs() > 0).any()  # no NaN is
    if torch._C._functorch.is_legacy_batchedtensor(rows):  # whose values cannot be read
        return rows.masked_fill(is_reached, torch.nan)
    if is_reached:
        raise UnsupportedError(
            "a loss depends on the outputs at padded positions that have no label, which a "
            f"kernelized model does not compute in training; mask them, or {_REMEDY}"
        )
    return rows


class _Unpacked(torch.autograd.Function):
    """Skipped tokens get some real values: at zeros, a loss on them could have no gradient."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, x: Tensor) -> Tensor:
        ctx.packing = packing
        whole = x.new_empty(*packing.shape, x.shape[-1])
        torch.index_select(x[0], 0, packing.places, out=whole.flatten(0, 1))
        return whole

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor]:
        packing, rows = ctx.packing, dy.reshape(-1, dy.shape[-1])
        rows = _checked(rows, packing.skipped) if len(packing.skipped) else rows
        dx = rows.index_select(0, packing.sources)
        dx[packing.count :] = 0
        return None, dx.unsqueeze(0)


def packing_of(mask: Any) -> Packing | None:
    """The one whose `mask` this is."""
    source = mask.cell.source if type(mask) is LazyTensor else None
    return source if type(source) is Packing else None
