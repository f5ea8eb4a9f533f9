"""Lets a tracer see the calls that PyTorch's own modes cannot, on the thread that it runs in."""

from collections.abc import Callable
from threading import get_ident
from typing import Any, Protocol

from . import dynamo_is_tracing


class Tracer(Protocol):
    mask: Any  # stands for the padding of the step that it traces
    is_padded: bool

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Notes a call of a routine or a block as a single step, and gives its results."""

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs it, and notes none of its PyTorch operations."""


TRACERS: dict[int, Tracer] = {}


def current_tracer() -> Tracer | None:
    return TRACERS.get(get_ident()) if not dynamo_is_tracing() and TRACERS else None


def unseen(function: Callable[..., Any], *args: Any) -> Any:
    """For code that only decides what to call. A tracer notes those calls, and no more."""
    tracer = current_tracer()
    return tracer.unseen(function, *args) if tracer else function(*args)
