"""Launches a kernel of `device/`. Each takes one struct, whose fields are given in their order."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...blocks import Norm
from ...kernel import Cuda, Kernel
from ...spec import Tensor as Declared
from ...spec import Var
from ...spec.dtypes import ELEMENTS, dtype_name
from ...spec.interface import Struct
from ...system import cuda
from ...system.threads import side_by_side

HALVES = (torch.bfloat16, torch.float16)
PIECE = 8  # elements in 16 bytes

_FOLDERS = [Path(__file__).parent / "device", Path(__file__).parents[2] / "fusion"]
_REHEARSED: ContextVar[dict[Any, None] | None] = ContextVar("rehearsed", default=None)


def gpu_of(x: Tensor) -> cuda.Gpu | None:
    return cuda.gpu(x.device.index) if x.is_cuda else None


def has_kernels(x: Tensor) -> bool:
    return x.dtype in HALVES and gpu_of(x) is not None


def is_aligned(x: Tensor) -> bool:
    """Whether its rows can be read 16 bytes at a time."""
    steps = (stride for stride, n in zip(x.stride()[:-1], x.shape, strict=False) if n > 1)
    offsets = (x.data_ptr() // x.itemsize, x.shape[-1], *steps)
    return x.stride(-1) == 1 and all(offset % PIECE == 0 for offset in offsets)


def dense(x: Tensor) -> Tensor:
    """`x`, or a contiguous copy that starts on 16 bytes."""
    return (
        x if x.is_contiguous() and is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
    )


def floats(x: Tensor | None) -> tuple[Any, ...]:
    """The fields of a `Floats`."""
    return x, x is not None and x.dtype == torch.float32


def norm_fields(norm: tuple[Any, ...] | None) -> tuple[Any, ...]:
    weight, bias, eps, offset, *_ = Norm(*norm or (None, None, 0))
    return weight, bias, float(eps), float(offset)


def norm_kind(norm: tuple[Any, ...] | None) -> int:
    """The constant that operands.cuh describes."""
    if norm is None:
        return 0
    weight, bias, _, _, is_centered, _ = Norm(*norm)
    return 1 + 2 * is_centered + 4 * (weight is not None) + 8 * (bias is not None)


def _words(fields: Iterable[Any]) -> list[int]:
    words: list[int] = []
    for field in fields:
        if field is None or type(field) is int:  # as most are
            words.append(field or 0)
        elif isinstance(field, (tuple, list)):
            words += _words(field)
        elif isinstance(field, float):
            words += struct.unpack("I", struct.pack("f", field))
        else:
            words.append(field.data_ptr() if isinstance(field, Tensor) else int(field or 0))
    return words


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    name: str
    dtype: torch.dtype
    constants: tuple[tuple[str, int], ...]
    words: int


@cache
def kernel(variant: Variant) -> Kernel:
    name, dtype, constants, count = variant
    blocks, threads, shared = (Var(x, "int64") for x in ("blocks", "threads", "shared"))
    words = [Var(f"word{at}", "int64") for at in range(count)]
    source = f'typedef {ELEMENTS[dtype_name(dtype)].c_type} T;\n#include "{name}.cuh"\n'
    return Kernel(
        f"decode_{name}",
        [Declared("place", [0], "uint8"), blocks, threads, shared, *words],
        [Struct("p", "Params", tuple(words))],
        cuda=Cuda(source, grid=blocks, block=threads, shared_memory=shared, pdl=True),
        constants=dict(constants),
        include_dirs=_FOLDERS,
    )


@cache
def _place(device: torch.device) -> Tensor:
    """The launcher takes its device and its stream from an array."""
    return torch.empty(0, dtype=torch.uint8, device=device)


def run(variant: Variant, device: torch.device, blocks: int, words: list[int]) -> None:
    constants = dict(variant.constants)
    geometry = blocks, constants["THREADS"], constants.get("SHARED_BYTES", 0)
    kernel(variant)(_place(device), *geometry, *words)


def launch(name: str, like: Tensor, blocks: int, constants: dict[str, int], *fields: Any) -> None:
    """`like` has the device and the dtype T. A tensor stands for its address, and None for 0."""
    words = _words(fields)
    dtype = like.dtype if like.dtype in HALVES else HALVES[0]
    variant = Variant(name, dtype, tuple(constants.items()), len(words))
    if (rehearsed := _REHEARSED.get()) is None:
        run(variant, like.device, blocks, words)
    else:
        rehearsed[variant, like.device] = None


@contextmanager
def rehearsal() -> Iterator[None]:
    """No kernel of these runs inside. At its end they are compiled side by side, and loaded."""
    rehearsed: dict[Any, None] = {}
    token = _REHEARSED.set(rehearsed)
    try:
        yield
    finally:
        _REHEARSED.reset(token)
    if loads := [partial(run, x, device, 0, [0] * x.words) for x, device in rehearsed]:
        side_by_side(*loads)
