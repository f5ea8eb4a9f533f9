"""What lies between two products: a norm, a residual sum, and another norm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import blocks
from .heuristics import ceil_div
from .launching import PIECE, dense, has_kernels, launch, norm_fields, norm_kind

_MOST_THREADS = 1024
WIDEST = 2**14


class Rows(NamedTuple):
    """total = first(x) + residual, and y = second(total). Norms are as in `blocks.Norm`."""

    residual: Any = None
    first: Any = None
    second: Any = None

    def formula(self, x: Tensor) -> tuple[Tensor, Tensor]:
        total = blocks.norm(x, blocks.Norm(*self.first)) if self.first else x
        total = total if self.residual is None else total + self.residual.reshape(x.shape)
        return blocks.norm(total, blocks.Norm(*self.second)) if self.second else total, total

    def constants(self, width: int) -> dict[str, int]:
        kinds = {"FIRST_NORM": norm_kind(self.first), "SECOND_NORM": norm_kind(self.second)}
        return {"WIDTH": width, **kinds}

    def fields(self, x: Tensor) -> tuple[tuple[Any, ...], Tensor | None]:
        """Those of a `Rows` in rows.cuh, and the total that it will write."""
        residual = None if self.residual is None else dense(self.residual)
        total = None if residual is None else torch.empty_like(residual)
        norms = norm_fields(self.first), norm_fields(self.second)
        return (x.shape[-2], x, residual, total, *norms), total


def normalize_parts(x: Tensor, dtype: torch.dtype, rows: Rows) -> tuple[Tensor, Tensor | None]:
    """`x` is (1, tokens, width), or has several float32 parts that add up to that."""
    (parts, tokens, width), (fields, total) = x.shape, rows.fields(x)
    vectors = ceil_div(width, PIECE * _MOST_THREADS)
    threads = 32 * ceil_div(width, PIECE * 32 * vectors)
    y = x.new_empty(tokens, width, dtype=dtype)
    constants = {"THREADS": threads, "PARTS": parts, **rows.constants(width)}
    launch("normalize", y, tokens, constants, fields, y)
    return y, total


def normalize(x: Tensor, rows: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    """y and the total, over the last axis."""
    if not has_kernels(x):
        return Rows(*rows).formula(x)
    return normalize_parts(dense(x).view(1, -1, x.shape[-1]), x.dtype, Rows(*rows))
