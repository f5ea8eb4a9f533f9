"""Latent attention (MLA), whose model expands all of its cache in each step.

A step attends to the latents themselves. So the trace leaves the expansion out, once it has seen
that to be one product whose heads hold `[keys, values]`, with a shared part after each key.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_VIEWS = ("__get__", "__getitem__", "dim", "expand", "size", "split", "transpose", "view")
# The traced cache has one token, so a further look at its shape could be for the text's length.
_MOST_LOOKS = 3


def _columns(x: Tensor, whole: Tensor, first: int = 0, step: int | None = None) -> tuple[int, bool]:
    """The width of `x`, and whether each of its heads starts at that column of one of `whole`."""
    step = whole.shape[-1] // x.shape[1] if step is None else step
    strides = (whole.stride(0), step, 0, whole.stride(-1))
    is_laid_so = all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True))
    return x.shape[3], is_laid_so and x.data_ptr() == whole[..., first:].data_ptr()


class Expansion:
    """What one layer does to its cached latents, and to the part that all heads share."""

    def __init__(self, latents: Tensor, shared: Tensor) -> None:
        self.latents, self._shared = latents, shared
        self.weight: Any = None
        self._product: Any = None
        self._copies: list[Sequence[Tensor]] = []
        self._looks, self.has_begun = 0, False

    def allows(self, name: str, args: Sequence[Any], given: Sequence[Tensor]) -> bool:
        """`given` are the tensors among the arguments."""
        if name == "linear":
            is_first = self.weight is None and args[0] is self.latents
            return is_first and len(given) == 2 and given[1].ndim == 2
        return len(given) == (2 if name == "copy_" else name in (*_VIEWS, "new_empty"))

    def note(self, name: str, given: Sequence[Tensor], result: Any) -> None:
        self._looks, self.has_begun = self._looks + (name in ("__get__", "size")), True
        if name == "linear":
            self.weight, self._product = given[1], result
        elif name == "copy_":
            self._copies.append(given)

    def gives(self, k: Tensor, v: Tensor) -> bool:
        """Whether those are the keys and values that the top of this file describes."""
        if self._product is None or len(self._copies) != 2 or not k.is_contiguous():
            return False
        ((of_own, own), (of_shared, shared)), width = self._copies, k.shape[3]
        if any(x.shape[:-1] != k.shape[:-1] for x in (of_own, own, of_shared, shared, v)):
            return False
        first, rest = own.shape[3], self._shared.shape[3]
        found = [_columns(own, self._product), _columns(of_own, k, 0, width)]
        found += [_columns(shared, self._shared, 0, 0), _columns(of_shared, k, first, width)]
        found += [_columns(v, self._product, first)]
        widths = first, first, rest, rest, len(self.weight) // k.shape[1] - first
        return (
            self._looks <= _MOST_LOOKS
            and first + rest == width
            and found == [(x, True) for x in widths]
        )
