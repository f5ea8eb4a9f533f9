"""Linear layers, as the operands of larger fusions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arrays.library import autocast_dtype
from ..blocks import Adapter, Linear, product_dtype, projected
from ..integrations.linears import is_wrapper, linear_of, obstacle_to_record
from ..recording.graph import Node
from .fusion import Draw, Sample, fit, fixed, is_ordinary
from .patterns import Reader, bound, is_state_tensor

_RANK = 16  # of the probe's adapters


class Projection(NamedTuple):
    """`x @ weight.T + bias`, or with `is_transposed`, `x @ weight + bias`."""

    x: Node
    weight: Node
    bias: Node | None
    is_transposed: bool = False
    is_added: bool = False  # the bias, by an operation of its own, which autocast does not round

    @property
    def operand(self) -> tuple[Any, ...]:
        return self[1:]

    @property
    def record(self) -> Linear | None:
        """Where `weight` is a module that has adapters or a format."""
        return linear_of(self.weight.value) if isinstance(self.weight.value, nn.Module) else None

    @property
    def outputs(self) -> int | None:
        """Where the module holds the weight."""
        shape = getattr(self.record.weight if self.record else self.weight.value, "shape", ())
        return int(shape[self.is_transposed]) if len(shape) == 2 else None

    def sample(self, draw: Draw, inputs: int, outputs: int) -> Sample:
        weight = draw((outputs, inputs), (inputs**-0.5,) * 2)
        if record := self.record:
            factors = [(draw((_RANK, inputs), (inputs**-0.5,) * 2), draw((outputs, _RANK)))]
            adapters = tuple(Adapter(a, b, 1 / 8) for a, b in factors * bool(record.adapters))
            bias = None if record.bias is None else draw((outputs,))
            return {self.weight: Linear(fixed(weight), bias, adapters=adapters)}
        found = {self.weight: weight.T.contiguous() if self.is_transposed else weight}
        return found | ({self.bias: draw((outputs,))} if self.bias else {})


def linear(x: Any, layer: Any) -> Any:
    """In a recording, a call of a module that has adapters or a format. A probe gives a record."""
    if type(layer) is Linear:
        return layer.forward(x)
    if fit(x) and x is not None and x.ndim and (record := layer_for(x, layer, None, False)):
        return projected(x, (record,))[0].to(output_dtype(x, record))
    return layer(x)


class _Excerpt(Linear):
    """Stands for the module that it was read from."""


def excerpt_of(module: nn.Module) -> Linear:
    return _Excerpt._make(linear_of(module))  # type: ignore[arg-type]


def operation_for(module: nn.Module) -> Any:
    """What a recording has in place of a call of it: `linear`, False for now, or None for good."""
    return (obstacle_to_record(module) is None and linear) if is_wrapper(module) else None


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """Like its `modules`, but one that `linear` stands for has no members."""
    yield module
    for child in () if operation_for(module) else module.children():
        yield from parts_of(child)


def projection(reader: Reader, node: Any) -> Projection | None:
    if given := bound(node, "linear", "input", "weight", bias=None):
        return Projection(*given)
    if given := bound(node, "addmm", "input", "mat1", "mat2"):
        return Projection(given[1], given[2], given[0], True)
    if (given := bound(node, "matmul", "input", "other")) and type(weight := given[1]) is Node:
        if is_state_tensor(weight):
            return Projection(given[0], weight, None, True)
        if weight.target == "t" or (weight.target is getattr and weight.args[1:] == ("T",)):
            return Projection(given[0], weight.args[0], None)
    if (given := bound(node, "add", "input", "other")) and _is_a_bias(given[1]):
        inner = projection(reader, given[0])
        if inner and inner.bias is None and not isinstance(inner.weight.value, nn.Module):
            return inner._replace(bias=given[1], is_added=True)
    return None


def _is_a_bias(node: Any) -> bool:
    """One row that the module holds, which the code may move to a device first."""
    moved = bound(node, "to", "input", "device")
    if moved and type(moved[1]) is Node and moved[1].args[1:] == ("device",):
        node = moved[0]
    return is_state_tensor(node) and node.value.ndim > 0 and node.value.shape[:-1] in ((), (1,))


def output_dtype(x: Tensor, layer: Linear) -> torch.dtype:
    """bitsandbytes gives its result the dtype of its input, under autocast too."""
    return product_dtype(x) if layer.format is None else x.dtype


def _is_taken(x: Tensor, layer: Linear) -> bool:
    if not fit(*[factor for adapter in layer.adapters for factor in adapter[:2]]):
        return False
    if layer.format is None:
        return layer_for(x, layer.weight, layer.bias, False) is not None
    return getattr(layer.format, "dtype", None) is product_dtype(x)


def linear_for(x: Tensor, *operand: Any) -> Linear | None:
    """`layer_for`, for a block whose result has the dtype of its product."""
    layer = layer_for(x, *operand)
    return layer if layer is None or output_dtype(x, layer) is product_dtype(x) else None


def layer_for(
    x: Tensor, weight: Any, bias: Any, is_transposed: bool, is_added: bool = False
) -> Linear | None:
    """None unless a block takes it as a layer for rows like those of `x`."""
    if isinstance(weight, (Linear, nn.Module)):
        layer = weight if isinstance(weight, Linear) else linear_of(weight)
        return layer if layer is not None and _is_taken(x, layer) else None
    if not is_ordinary(weight) or weight.layout is not torch.strided or weight.ndim != 2:
        return None
    weight, dtype = weight.T if is_transposed else weight, x.dtype
    if bias is not None:
        bias = bias.squeeze(0) if is_ordinary(bias) and bias.ndim == 2 <= x.ndim else bias
        if not fit(bias) or bias.shape != weight.shape[:1]:
            return None
        if is_added and bias.dtype != product_dtype(x):
            return None
    is_alike = weight.dtype is dtype and (bias is None or bias.dtype is dtype)
    return Linear(weight, bias) if is_alike or (autocast_dtype(x) and fit(weight)) else None
