"""Recordings refer to their module and to themselves, and must not keep a deleted model alive."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from ..system.modules import imported

P = ParamSpec("P")
T = TypeVar("T")


@contextmanager
def uncollected() -> Iterator[None]:
    """The garbage collector does not run inside."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def leaving_no_cycles(function: Callable[P, T]) -> Callable[P, T]:
    """All that it makes stays in the youngest generation, which is then cheap to collect.

    torch.compile is kept out of it, too.
    """

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        disable = getattr(imported("torch._dynamo"), "disable", lambda function: function)
        with uncollected():
            try:
                result: T = disable(function)(*args, **kwargs)
                return result
            finally:
                gc.collect(0)

    return run
