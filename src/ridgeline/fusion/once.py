"""`@rl.epilogue`: a function whose trace is kept for as long as it cannot be stale."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial, update_wrapper
from typing import Any

from ..errors import ArgumentTypeError
from .surroundings import Surroundings

_MAX_TRACES = 256


class Epilogue:
    """What `@rl.epilogue` returns. Calling it calls the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self._traces: dict[Hashable, Any] = {}
        self._surroundings: Surroundings | None = None

    def kept(self, key: Hashable) -> Any:
        """What `keep` was given, unless something that the function reads has changed since."""
        surroundings = self._surroundings  # once, since another thread may drop it
        if surroundings and not surroundings.are_unchanged():
            self._traces, self._surroundings = {}, None
        return self._traces.get(key)

    def keep(self, key: Hashable, trace: Any, captured: Sequence[Any]) -> None:
        # Looked at after the run, so that a function that counts its runs does not outdate itself.
        self._surroundings = surroundings = Surroundings(self.function)
        if surroundings.explain(captured):
            if len(self._traces) >= _MAX_TRACES:
                self._traces = {}
            self._traces[key] = trace

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.function(*args, **named)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """A method can read anything from its instance, so it is traced on each call."""
        return self if instance is None else partial(self.function, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(self.__module__)
        return name if getattr(module, name, None) is self else (Epilogue, (self.function,))


def epilogue(function: Callable[..., Any]) -> Epilogue:
    """Traces `function` once instead of on each call. It should take what varies in `args`."""
    if not callable(function):
        raise ArgumentTypeError(f"epilogue: expected a function, got {type(function).__name__}")
    return function if isinstance(function, Epilogue) else Epilogue(function)
