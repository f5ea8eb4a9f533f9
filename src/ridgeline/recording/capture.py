"""Captures a CUDA graph in the middle of a program that knows nothing of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .garbage import uncollected

# While a graph is captured, PyTorch's generator refuses to draw on any other thread.
CAPTURING = threading.RLock()
_SPOILT: list[Any] = []  # the allocator of pinned memory may still point at these graphs


@contextmanager
def forked(stream: Any) -> Iterator[None]:
    """Work inside goes to that stream, after what the current one has so far."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield


def _end(graph: Any, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch 2.11 would go on allocating for this capture, and never empty its cache again.
        _SPOILT.append(graph)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        raise


@contextmanager
def _begun(graph: Any, pool: Any) -> Iterator[None]:
    with uncollected():  # to free another graph would spoil this one
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            yield
        finally:
            if torch.cuda.is_current_stream_capturing():
                _end(graph, pool)


@contextmanager
def capturing(graph: Any, pool: Any = None) -> Iterator[None]:
    """The launches on the current stream. Unlike `torch.cuda.graph`, it waits for nothing."""
    with CAPTURING:
        try:
            with _begun(graph, pool or torch.cuda.graph_pool_handle()):
                yield
        except BaseException:
            # Only a capture that ends well lets PyTorch's generator draw again.
            with (
                suppress(RuntimeError),
                _begun(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()),
            ):
                torch.zeros(1, device="cuda")
            raise
