"""Captures a CUDA graph in the middle of a program that knows nothing of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .garbage import uncollected

# While a graph is captured, PyTorch's generator refuses to draw on any other thread.
CAPTURING = threading.RLock()


@contextmanager
def _capturing(graph: Any, pool: Any) -> Iterator[None]:
    with uncollected():  # to free another graph would spoil this one
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()


@contextmanager
def capturing(graph: Any, pool: Any = None) -> Iterator[None]:
    """The launches on the current stream. Unlike `torch.cuda.graph`, it waits for nothing."""
    with CAPTURING:
        try:
            with _capturing(graph, pool):
                yield
        except BaseException:
            # Only a capture that ends well lets PyTorch's generator draw again.
            with suppress(RuntimeError), _capturing(torch.cuda.CUDAGraph(), None):
                torch.zeros(1, device="cuda")
            raise
