"""Module-level functions that a recipe stands in for. People patch them, at any time."""

from importlib import import_module
from typing import Any

from ..guards import is_from

_AUTHORS = ("transformers", "torch", "kernels")


class Home:
    """A module, held so that torch.compile need not search sys.modules. It pickles by name."""

    def __init__(self, name: str) -> None:
        self.module: Any = import_module(name)

    def __reduce__(self) -> Any:
        return Home, (self.module.__name__,)


class Helpers:
    """Takes pairs of a module's name and a function's, and remembers what they are now."""

    def __init__(self, *names: tuple[str, str]) -> None:
        self._names = names
        homes = [(import_module(home), name) for home, name in names]
        self._found = [(home, name, getattr(home, name, None)) for home, name in homes]

    def __reduce__(self) -> Any:
        return Helpers, self._names

    def changed(self) -> str | None:
        """The name of one that has been replaced since."""
        for home, name, function in self._found:
            if getattr(home, name, None) is not function:
                return name
        return None

    def patched(self, forward: Any) -> str | None:
        """The name of one that is someone else's code, which may do what no probe would see."""
        functions = [("forward", forward), *(found[1:] for found in self._found)]
        return next((name for name, x in functions if not is_from(_AUTHORS, x)), None)
