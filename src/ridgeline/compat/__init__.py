"""Opens what earlier releases, and this one, have pickled.

`load` is the one name of Ridgeline's that a pickle holds. `format_1.py` opens those of 0.1.0.
"""

from typing import Any

from ..errors import UnsupportedError
from ..swap import functions, patch, repositories
from ..swap.pickling import FORMAT


def _layer(settings: dict[str, Any], make: Any, arguments: tuple[Any, ...]) -> Any:
    """The module is still empty. It is recorded when it is first called."""
    module = make(*arguments)
    if settings.get("passed"):
        patch.install_aside(module)
    else:
        patch.install(module, patch.stand_in_from(settings, type(module)))
    return module


def _forward(settings: dict[str, Any], module: Any) -> Any:
    return patch.patch_of(module) or patch.Patch(
        module, patch.stand_in_from(settings, type(module))
    )


_KINDS: dict[str, Any] = {
    "layer": _layer,
    "forward": _forward,
    "function": functions.copy_of,
    "repository": repositories.unpickled,
    "value": lambda value: value,
}


def load(format: int, kind: str, *settings: Any) -> Any:
    """Rebuild a part of a kernelized model. Only `pickle` and `copy` call it.

    Args:
        format: The version of the pickle's format.
        kind: "layer", "forward", "function", "repository" or "value".
        settings: Plain values that describe it.

    Returns:
        That part.
    """
    if format > FORMAT:
        raise UnsupportedError(
            f"this pickle has format {format}, and this release of Ridgeline reads up to {FORMAT}"
        )
    return _KINDS[kind](*settings)
