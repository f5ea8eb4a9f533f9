"""Checks of an array's values, which a traced program can make only when it runs."""

from typing import Any

from ...errors import ArgumentValueError
from ...system.modules import imported
from .torch_rules import has_values


def _is_of(framework: str, array_type: str, array: Any) -> bool:
    return isinstance(array, getattr(imported(framework), array_type, ()))


def is_inspected(array: Any) -> bool:
    """Whether a plan's `Inspect` steps see this array. Under JAX they never do."""
    if _is_of("torch", "Tensor", array):
        return has_values(array)
    return not _is_of("jax", "Array", array)


def require(condition: Any, message: str) -> None:
    """Makes the program fail unless `condition`, a scalar that is not inspected, is true."""

    def check(value: Any) -> None:
        if not value:
            raise ArgumentValueError(message)

    if _is_of("torch", "Tensor", condition):
        torch = imported("torch")  # vmap has no rule for an assertion, so it gets all items at once
        torch._assert_async(torch.func.debug_unwrap(condition).all(), message)
    else:
        imported("jax").debug.callback(check, condition)
