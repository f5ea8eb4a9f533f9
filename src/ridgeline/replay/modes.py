"""PyTorch's modes around a segment: they are part of its key, and a backward may set them again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..arrays.routine import plans_forgotten

Casts: TypeAlias = tuple[tuple[str, torch.dtype], ...]  # where autocast is on
# How to read and to write those that code may set for a forward alone.
_SETTINGS: dict[Callable[[], Any], Callable[[Any], Any]] = {
    getattr(torch.backends.cuda, f"{name}_enabled"): getattr(torch.backends.cuda, f"enable_{name}")
    for name in ("flash_sdp", "mem_efficient_sdp", "cudnn_sdp", "math_sdp")
} | {torch.get_default_dtype: torch.set_default_dtype}


def settings_now() -> list[Any]:
    return [read() for read in _SETTINGS]


def casts_now() -> Casts:
    if not torch._C._is_any_autocast_enabled():
        return ()
    kinds = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
    return tuple([(kind, torch.get_autocast_dtype(kind)) for kind in kinds])


def cublas_settings() -> tuple[Any, ...]:
    """`torch.backends.cuda.matmul` is slow to tell them, since it goes through `__getattr__`."""
    return (
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_fp16_accumulation(),
    )


def modes_now() -> list[Any]:
    """All that a block or one of PyTorch's composite operations asks, besides its arguments."""
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        casts_now(),
        torch.are_deterministic_algorithms_enabled(),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        *settings_now(),
        plans_forgotten(),
    ]


@contextmanager
def casting(casts: Casts) -> Iterator[None]:
    """With no cache, whose casts would come from outside a trace, and outlive it."""
    cuda, cpu = (dict(casts).get(kind) for kind in ("cuda", "cpu"))
    with (
        torch.autocast("cuda", cuda, bool(cuda), cache_enabled=False),
        torch.autocast("cpu", cpu, bool(cpu), cache_enabled=False),
    ):
        yield


@contextmanager
def set_to(settings: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for (read, write), value in zip(_SETTINGS.items(), settings, strict=True):
            if (before := read()) != value:
                stack.callback(write, before)
                write(value)
        yield


@contextmanager
def rewound(generator: torch.Generator | None, state: Tensor | None) -> Iterator[None]:
    """Inside, it draws from that state. Afterwards it is as it was."""
    if generator is None or state is None:
        yield
        return
    before = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)
