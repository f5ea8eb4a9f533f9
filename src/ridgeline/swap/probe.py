"""Compares a recipe with the forward that it would replace, in output and gradients.

The probe runs on a stand-in with random weights. The real ones may be trivial (all ones), huge,
sharded or absent, and the real module's hooks must not fire.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..accuracy import check_no_worse, random_rows
from .recipes import SWIGLU_MLP, Recipe

_ROWS = 32
_MLP_HIDDEN = 32
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def _settings(module: nn.Module) -> dict[str, Any]:
    """The attributes that a forward may read, besides parameters and submodules."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in MODULE_INTERNALS and not name.startswith("_") and name != "forward"
    }


def kind_of(module: nn.Module) -> Hashable:
    """Equal for modules that one probe speaks for."""
    plain = (bool, int, float, str, tuple, type(None))
    settings = [(k, v if isinstance(v, plain) else id(v)) for k, v in _settings(module).items()]
    weights = [(name, weight.shape) for name, weight in module.named_parameters(recurse=False)]
    return type(module), repr(settings), *weights


def stand_in(module: nn.Module, base: type[nn.Module], **parts: Any) -> nn.Module:
    """A `base` with the module's settings, none of its hooks, and `parts` as its members."""
    twin = base.__new__(base)
    nn.Module.__init__(twin)
    vars(twin).update(_settings(module))
    for name, part in parts.items():
        setattr(twin, name, part)
    return twin


def prepared(
    module: Any, recipe: Recipe, base: type[nn.Module], draw: Callable[..., Tensor]
) -> tuple[nn.Module, Tensor]:
    """The stand-in, and its input."""
    if recipe.layer_name != SWIGLU_MLP:
        shape = getattr(module, "normalized_shape", None) or module.weight.shape
        weight = None if module.weight is None else nn.Parameter(draw(shape, (1, 1)))
        x = draw((_ROWS, recipe.width(module)), (1e-3, 1e2)).view(2, _ROWS // 2, *shape)
        return stand_in(module, base, weight=weight), x

    def projection(inputs: int, outputs: int) -> nn.Linear:
        linear = nn.Linear(inputs, outputs, bias=False, device="meta")
        linear.weight = nn.Parameter(draw((outputs, inputs), (inputs**-0.5,) * 2))
        return linear

    width = recipe.width(module)
    twin = stand_in(
        module,
        base,
        gate_proj=projection(_MLP_HIDDEN, width),
        up_proj=projection(_MLP_HIDDEN, width),
        down_proj=projection(width, _MLP_HIDDEN),
        act_fn=type(module.act_fn)(),
    )
    return twin, draw((2, _ROWS // 2, _MLP_HIDDEN), (0.1, 10))  # float16 has to hold gate * up


def _results(
    forward: Callable[..., Tensor], twin: nn.Module, x: Tensor, dy: Tensor
) -> list[Tensor]:
    x = x.detach().requires_grad_()
    y = forward(twin, x)
    dx, *dweights = torch.autograd.grad(y, [x, *twin.parameters()], dy.to(y.dtype))
    return [y.reshape(_ROWS, -1), dx.reshape(_ROWS, -1), *(grad.flatten() for grad in dweights)]


@contextmanager
def plain_autograd(device: torch.device) -> Iterator[None]:
    """Undoes whichever modes the caller of `kernelize` is in."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, device:
        yield


def run_forward(
    module: nn.Module,
    recipe: Recipe,
    base: type[nn.Module],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Checks only that the recipe's kernels are there."""
    with plain_autograd(device), torch.no_grad():
        recipe.forward(
            *prepared(module, recipe, base, lambda shape, _: torch.ones(shape, dtype=dtype))
        )


def probe(
    module: nn.Module,
    recipe: Recipe,
    base: type[nn.Module],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Raises if the recipe differs. It leaves the global random state alone."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(shape: tuple[int, ...], scales: tuple[float, float]) -> Tensor:
        return random_rows(shape, dtype, device, generator, scales)

    with plain_autograd(device):
        twin, x = prepared(module, recipe, base, draw)
        dy = draw(x.shape, (1, 1))
        ours = _results(recipe.forward, twin, x, dy)
        original = _results(base.forward, twin, x, dy)
        precise = copy.deepcopy(twin, {id(value): value for value in _settings(twin).values()})
        reference = _results(base.forward, precise.double(), x.double(), dy)
    names = [
        "output",
        "input gradient",
        *(f"{name} gradient" for name, _ in twin.named_parameters()),
    ]
    for name, *results in zip(names, ours, original, reference, strict=True):
        check_no_worse(results[0], results[1], results[2], name)
