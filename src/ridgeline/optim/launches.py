"""AdamW's two passes. Each is one launch over a table of many tensors."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernel import Cuda, Kernel
from ..spec import Tensor as Declared
from ..spec import Var
from ..spec.dtypes import ELEMENTS, dtype_name
from ..spec.interface import Struct
from ..system import cpu

_HERE = Path(__file__).parent
_CHUNK, _THREADS = 2**14, 256
_DIGITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}
_NUMBERS = ("lr", "sign", "beta1", "beta2", "log_beta1", "log_beta2", "eps", "weight_decay")
DTYPES = tuple(_DIGITS)


class Entry(NamedTuple):
    """A parameter's arrays on this rank, all dense in one order. `number` seeds its rounding."""

    number: int
    weight: Tensor
    gradient: Tensor
    first: Tensor
    second: Tensor
    highest: Tensor | None
    step: Tensor


@cache
def kernel(name: str, dtypes: tuple[torch.dtype, ...], amsgrad: bool) -> Kernel:
    """For weights, gradients and moments of these dtypes."""
    tensors, chunks = Var("tensors", "int64"), Var("chunks", "int64")
    table = Declared("table", [tensors, len(Entry._fields) + 2], "int64")
    numbers = Declared("numbers", [Var("count", "int64")], "float64", access="update")
    rest = [*(Var(x, "float64") for x in _NUMBERS), Var("threads", "int64"), Var("pool", "handle")]
    types = zip("WGM", (ELEMENTS[dtype_name(x)].c_type for x in dtypes), strict=True)
    head = "".join(f"typedef {c_type} {letter};\n" for letter, c_type in types)
    return Kernel(
        name,
        [table, numbers, chunks, *rest],
        [Struct("given", "job", (table, numbers, tensors, chunks, *rest))],
        cuda=Cuda(f'{head}#include "adamw.cuh"\n', grid=chunks, block=_THREADS),
        cpu=f'{head}#include "adamw.c"\n',
        constants={
            "CHUNK": _CHUNK,
            "THREADS": _THREADS,
            "AMSGRAD": amsgrad,
            "DOUBLES": dtypes[0] is torch.float64,
            "WEIGHT_DIGITS": _DIGITS[dtypes[0]],
            "MOMENT_DIGITS": _DIGITS[dtypes[2]],
        },
        include_dirs=[_HERE, _HERE.parent / "ops" / "rows" / "cpu"],
    )


class Table:
    """Entries of one device and one set of dtypes, as update.h reads them."""

    def __init__(self, entries: Sequence[Entry], kept: list[Tensor]) -> None:
        """`kept` gets what a CUDA graph that is being captured will read when it is replayed."""
        rows, self.chunks = [], 0
        for number, *arrays in entries:
            count = arrays[0].numel()  # type: ignore[union-attr]
            rows.append(
                [self.chunks, count, number, *(0 if x is None else x.data_ptr() for x in arrays)]
            )
            self.chunks += -(-count // _CHUNK)
        self.entries, (_, weight, gradient, first, _, highest, _) = entries, entries[0]
        self.device, self._variant = (
            weight.device,
            ((weight.dtype, gradient.dtype, first.dtype), highest is not None),
        )
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            kept.append(table := table.pin_memory())
        self._table = table.to(self.device, non_blocking=True)

    def _launch(self, name: str, numbers: Tensor, settings: Sequence[float]) -> None:
        host = cpu.thread_count(), cpu.openmp_pool()
        kernel(name, *self._variant)(self._table, numbers, self.chunks, *settings, *host)

    def sum_squares(self) -> Tensor:
        """Of the gradients, in float64 and in a fixed order."""
        sums = self._table.new_empty(self.chunks, dtype=torch.float64)
        self._launch("sum_squares", sums, [0.0] * len(_NUMBERS))
        return sums.sum()

    def update(self, group: dict[str, Any], factor: Tensor, skips: Tensor) -> None:
        """Takes a step with the gradients times `factor`, unless `skips` is 1."""
        factor, skips = factor.to(self.device), skips.to(self.device)
        lr, lr_factor = group["lr"], torch.ones_like(factor)
        if isinstance(lr, Tensor) and lr.device.type != "cpu":
            lr_factor, lr = lr.reshape(()).to(factor), 1.0
        steps = [entry.step for entry in self.entries]
        torch._foreach_add_(steps, [1 - skips.float()] * len(steps))
        betas = [*map(float, group["betas"])]
        logs = [math.log(beta) if beta else -math.inf for beta in betas]
        sign = -1.0 if group["maximize"] else 1.0
        settings = float(lr), sign, *betas, *logs, float(group["eps"]), float(group["weight_decay"])
        self._launch("update", torch.stack([lr_factor, factor, skips]), settings)
