"""Where a graph's inputs and results lie in its own memory, and the copies in and out."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays.plan import has_distinct_elements, span_of
from .steps import reinterpreted
from .tape import Place

ALIGNMENT = 512  # of PyTorch's allocations; cuBLAS picks its kernels by it


def is_as_allocated(place: Place) -> bool:
    return _is_dense(place) and not place.offset


def _is_dense(place: Place) -> bool:
    has_no_gaps = math.prod(place.shape) == len(span_of(*place[:2]))
    return has_no_gaps and has_distinct_elements(*place[:2])


class Bundle:
    """Tensors at these places, one after another in a single tensor of `size` bytes.

    To allocate, copy and save that one costs the host far less than they would. In a list that
    starts with them, it may stand for the first, and None for the others.
    """

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places
        sizes = [(x.offset + len(span_of(*x[:2]))) * x.dtype.itemsize for x in places]
        self._sizes = [size + -size % ALIGNMENT for size in sizes]
        self.size = sum(self._sizes)

    def opened(self, memory: Tensor) -> list[Tensor]:
        parts = zip(memory.split(self._sizes), self.places, strict=True)
        return [reinterpreted(part.view(x.dtype), *x[:3]) for part, x in parts]

    def is_in(self, tensors: list[Any]) -> bool:
        return len(self.places) > 1 and tensors[1] is None

    def open_in(self, tensors: list[Any]) -> list[Any]:
        """In place."""
        if self.is_in(tensors):
            tensors[: len(self.places)] = self.opened(tensors[0])
        return tensors


class Copier:
    """Between lists of tensors that lie at these places, with a launch for each dtype."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._spans = {at: len(span_of(*x[:2])) for at, x in enumerate(places) if not _is_dense(x)}
        # PyTorch's flash attention saves its seed in a dtype that the copies do not take.
        self._unsigned = [at for at, x in enumerate(places) if x.dtype is torch.uint64]
        self._groups: dict[torch.dtype, list[int]] = {}
        for at, place in enumerate(places):
            self._groups.setdefault(place.dtype, []).append(at)

    def grouped(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """One that has gaps, or repeats its elements, is taken as the run that holds them."""
        runs = [*tensors]
        for at, span in self._spans.items():
            runs[at] = reinterpreted(runs[at], (span,), (1,), 0)
        for at in self._unsigned:
            runs[at] = runs[at].view(torch.int64)
        return [[runs[at] for at in group] for group in self._groups.values()]


def copy(targets: list[list[Tensor]], sources: list[list[Tensor]]) -> None:
    for pair in zip(targets, sources, strict=True):
        torch._foreach_copy_(*pair)
