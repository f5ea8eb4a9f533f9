"""Makes up arguments for a forward that we know only by its signature and its module."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..accuracy import random_rows

Shape = tuple[int, ...]

_USUAL_WIDTH, _WIDEST, _MOST_WIDTHS = 64, 2**16, 8
_SCALARS = {"int": 1, "float": 0.5, "bool": False}
_VECTORS = ("weight", "bias", "gamma", "beta", "w")
_INDICES = ("ids", "idx", "index", "indices", "labels", "positions", "target", "targets", "tokens")
TABLES = ("cos", "sin")


def _widths(module: nn.Module) -> list[int]:
    tensors = [t for t in (*module.parameters(), *module.buffers()) if t.ndim]
    sizes = [size for tensor in tensors for size in (tensor.shape[-1], *tensor.shape[:2])]
    numbers = [value for value in vars(module).values() if type(value) is int]
    found = [*sizes[:4], _USUAL_WIDTH, *numbers, *(2 * size for size in (*sizes[:1], *numbers))]
    plausible = [width for width in dict.fromkeys(found) if 1 < width <= _WIDEST]
    return sorted(plausible, key=lambda width: width < 8)[:_MOST_WIDTHS]


def shapes_for(module: nn.Module) -> Iterator[Shape]:
    """Of the main input: tokens, rows, heads, and channels first."""
    is_rotary = set(TABLES) <= set(inspect.signature(type(module).forward).parameters)
    for width in _widths(module):
        if is_rotary:
            yield 2, 4, 16, width
        yield from ((2, 16, width), (32, width), (2, 4, 16, width))
        if width <= 4096:
            yield from ((2, width, 16), (2, width, 8, 8))


@dataclass
class Draw:
    dtype: torch.dtype
    device: torch.device
    generator: torch.Generator

    def __call__(self, shape: Shape, scales: tuple[float, float] = (1, 1)) -> Tensor:
        return random_rows(shape, self.dtype, self.device, self.generator, scales)

    def indices(self, shape: Shape) -> Tensor:
        """Zeros and ones, since an index out of range on a GPU would end the CUDA context."""
        return torch.randint(2, shape, generator=self.generator, device="cpu").to(self.device)


def arguments_for(
    forward: Callable[..., Any], shape: Shape, scales: tuple[float, float], draw: Draw
) -> Iterator[tuple[inspect.Parameter, Any]]:
    """A value for each parameter that has no default, going by its name and annotation."""
    _, *parameters = inspect.signature(forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    # Rotary tables repeat their first half, and kernels rely on that.
    angles = draw((shape[0], *shape[1:-1][-1:], shape[-1] // 2)).float().tile(2) * 3
    for position, parameter in enumerate(required):
        name, annotation = parameter.name, parameter.annotation
        if position and parameter.kind == parameter.VAR_POSITIONAL:
            continue
        if (kind := str(getattr(annotation, "__name__", annotation))) in _SCALARS:
            yield parameter, _SCALARS[kind]
        elif name in TABLES:
            yield parameter, getattr(angles, name)().to(draw.dtype)
        elif name.rpartition("_")[2] in _INDICES:
            yield parameter, draw.indices(shape[:-1])
        elif position and name in _VECTORS:
            yield parameter, draw(shape[-1:])
        elif position and name in ("eps", "epsilon"):
            yield parameter, 1e-5
        else:
            yield parameter, draw(shape, scales)
