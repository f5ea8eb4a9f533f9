"""Stand-ins for a layer, with inputs to try them on.

They have random weights. The real ones may be trivial (all ones), huge, sharded or absent, and the
real module's hooks must not fire.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .functions import COPIES
from .models import projections

Forward: TypeAlias = Callable[..., Any]
# Takes a shape, and the range of its rows' scales.
Draw: TypeAlias = Callable[[tuple[int, ...], tuple[float, float]], Tensor]

TOKENS, NARROW, UNIT = (2, 16), 32, (1.0, 1.0)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_FUSED_WIDTH = 4096


def _call_in_order(forward: Forward, layer: Any, **inputs: Tensor) -> dict[str, Any]:
    return {"output": forward(layer, *inputs.values())}


class Trial(nn.Module):
    """`run` calls a forward, and names all that came of it. It is a module to be copied and cast.

    Where our forward runs, the layer's members that are named in `swaps` are swapped too.
    """

    def __init__(
        self,
        layer: nn.Module,
        run: Callable[..., dict[str, Any]] = _call_in_order,
        swaps: Mapping[str, Forward] | None = None,
        **inputs: Tensor,
    ) -> None:
        super().__init__()
        self.inputs = nn.ParameterDict(list(inputs.items()))
        self.layer, self.run, self.swaps = layer, run, swaps or {}


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that a forward may read, besides parameters and submodules."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in MODULE_INTERNALS and not name.startswith("_") and name != "forward"
    }


def stand_in(module: nn.Module, base: type[nn.Module], **parts: Any) -> Any:
    """A `base` with the module's settings, none of its hooks, and `parts` as its members."""
    twin = base.__new__(base)
    nn.Module.__init__(twin)
    vars(twin).update(settings_of(module))
    vars(twin)[COPIES] = getattr(module, COPIES, {})  # `kernels` wraps a forward to read them
    for name, part in parts.items():
        setattr(twin, name, part)
    return twin


def vector(draw: Draw, *shape: int) -> nn.Parameter:
    return nn.Parameter(draw(shape, UNIT))


def projection(draw: Draw, inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False, device="meta")
    linear.weight = nn.Parameter(draw((outputs, inputs), (inputs**-0.5,) * 2))
    if bias:
        linear.bias = vector(draw, outputs)
    return linear


def norm_trials(module: Any, base: type[nn.Module], _: Forward, draw: Draw) -> Iterator[Trial]:
    shape = tuple(getattr(module, "normalized_shape", None) or module.weight.shape)
    affine = {
        name: None if getattr(module, name) is None else vector(draw, *shape)
        for name in ("weight", "bias")[: 1 + issubclass(base, nn.LayerNorm)]
    }
    x = draw((*TOKENS, torch.Size(shape).numel()), (1e-3, 1e2)).view(*TOKENS, *shape)
    yield Trial(stand_in(module, base, **affine), input=x)


def activation_twin(activation: nn.Module) -> nn.Module:
    twin: nn.Module = stand_in(activation, type(activation))
    return twin


def sizes_to_try(width: int, draw: Draw) -> Iterator[tuple[int, Tensor]]:
    """A projection's width and its input: the layer's own, and one that takes the fused GEMM."""
    x = draw((*TOKENS, NARROW), (0.1, 10))  # float16 has to hold gate * up
    yield width, x
    many = draw((2, projections.FEWEST_RESULTS // _FUSED_WIDTH // 2, NARROW), (0.1, 3))
    if projections.pays_to_fuse(many, many, _FUSED_WIDTH):
        yield _FUSED_WIDTH, many


def gated_trials(module: Any, base: type[nn.Module], _: Forward, draw: Draw) -> Iterator[Trial]:
    for width, x in sizes_to_try(module.intermediate_size, draw):
        twin = stand_in(
            module,
            base,
            gate_proj=projection(draw, NARROW, width),
            up_proj=projection(draw, NARROW, width),
            down_proj=projection(draw, width, NARROW),
            act_fn=activation_twin(module.act_fn),
            intermediate_size=width,
        )
        yield Trial(twin, input=x)
