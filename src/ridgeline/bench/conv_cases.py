"""The convolutions of `ridgeline bench conv`."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..accuracy import Reference, check_close, random_rows
from ..errors import ArgumentValueError
from ..ops.matmul.planning.cost_model import Workload
from ..ops.matmul.planning.im2col import Unfolding
from ..ops.matmul.planning.traits import OperandTraits
from .gemm_cases import GemmCase, Kind
from .machine import with_cudnn
from .ops import parse_shape
from .suites import OURS


class Layer(NamedTuple):
    """Its images and its filter are square, and it pads by half a filter."""

    batch: int
    channels: int
    side: int
    out: int
    filter: int
    stride: int
    groups: int = 1

    @property
    def padding(self) -> int:
        return self.filter // 2

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the input, the filter and the output, with the channels last."""
        side = (self.side + 2 * self.padding - self.filter) // self.stride + 1
        return [
            (self.batch, self.side, self.side, self.channels),
            (self.out, self.filter, self.filter, self.channels // self.groups),
            (self.batch, side, side, self.out),
        ]


LAYERS = (
    Layer(64, 64, 56, 64, 3, 1),
    Layer(64, 128, 28, 128, 3, 1),
    Layer(64, 256, 14, 256, 3, 1),
    Layer(64, 256, 56, 64, 1, 1),
    Layer(8, 320, 64, 320, 3, 1),
    Layer(64, 128, 56, 128, 3, 2),
)
CPU_LAYER = Layer(4, 32, 28, 32, 3, 1)

# Which of a layer's shapes each kind makes.
_MADE = {"dgrad": 0, "wgrad": 1, "forward": 2, "bias_residual_relu": 2}
# Tensor cores truncate a sum after each 16 terms, so its error may grow by a last bit each time.
_TRUNCATION = 2**-23 / 16


def _ours(
    kind: Kind, layer: Layer, x: Tensor, weight: Tensor, y: Tensor, bias: Tensor, **options: Any
) -> Any:
    """`y` is the output's gradient, or the residual."""
    window = layer.stride, layer.padding, 1, layer.groups
    if kind == "dgrad":
        return ops.conv2d_dgrad(x.shape, weight, y, *window, **options)
    if kind == "wgrad":
        return ops.conv2d_wgrad(x, weight.shape, y, *window, **options)
    if kind == "forward":
        return ops.conv2d(x, weight, None, *window, **options)
    return ops.conv2d(x, weight, bias, *window, c=y, activation="relu", **options)


def _eager(kind: Kind, layer: Layer, x: Tensor, weight: Tensor, y: Tensor, bias: Tensor) -> Any:
    window, groups = ([layer.stride] * 2, [layer.padding] * 2, [1, 1]), layer.groups
    if kind == "forward":
        return functional.conv2d(x, weight, None, *window, groups)
    if kind == "bias_residual_relu":
        return functional.conv2d(x, weight, bias, *window, groups).add_(y).relu_()
    # torch.nn.grad's stand-in for the unused operand would cost cuDNN a copy.
    wanted = [kind == "dgrad", kind == "wgrad", False]
    found = torch.ops.aten.convolution_backward(
        y, x, weight, None, *window, False, [0, 0], groups, wanted
    )
    return found[_MADE[kind]]


@dataclass(frozen=True)
class ConvCase(GemmCase):
    """Its shape is that of the forward as a product: pixels, channels out, taps times channels."""

    layer: Layer

    @property
    def label(self) -> tuple[str, str, Sequence[int]]:
        return self.name, "nhwc", self.layer if self.layer.groups > 1 else self.layer[:-1]

    @property
    def contenders(self) -> dict[str, Callable[..., Any]]:
        given = self.kind, self.layer
        return {OURS: partial(_ours, *given), "eager": partial(_eager, *given)}

    @property
    def workload(self) -> Workload:
        (pixels, out, terms), layer = self.shape, self.layer
        image, taps = OperandTraits(unfolded=True), layer.filter**2
        if self.kind == "wgrad":
            sides = OperandTraits(transposed=True), image._replace(transposed=True)
            return Workload(1, out, terms, pixels, *sides, unfolding=Unfolding.OF_K)
        if self.kind != "dgrad":
            return Workload(1, pixels, out, terms, image, unfolding=Unfolding.OF_ROWS)
        sizes = pixels * layer.stride**2, layer.channels, -(-taps // layer.stride**2) * out
        unfolding = Unfolding.OF_PHASES if layer.stride > 1 else Unfolding.OF_ROWS
        weight = OperandTraits(transposed=True)
        return Workload(1, *sizes, image, weight, can_swap=layer.stride == 1, unfolding=unfolding)

    @property
    def bytes_moved(self) -> int:
        sizes = [math.prod(shape) for shape in self.layer.shapes]
        return (sum(sizes) + sizes[2] * (self.kind == "bias_residual_relu")) * self.dtype.itemsize

    @property
    def bytes_read(self) -> int:
        written = math.prod(self.layer.shapes[_MADE[self.kind]]) * self.dtype.itemsize
        return self.bytes_moved - written

    def inputs(self, scales: tuple[float, float] = (1, 1)) -> list[Tensor]:
        """`scales` are those of the pixels."""
        draw = partial(random_rows, dtype=self.dtype, device=self.device)
        of_weight = self.shape[2] ** -0.5
        each = scales, (of_weight, of_weight), (1, 1) if self.kind == "wgrad" else scales
        arrays = (draw(x, scales=of) for x, of in zip(self.layer.shapes, each, strict=True))
        return [*(x.permute(0, 3, 1, 2) for x in arrays), draw((self.layer.out,), scales=(1, 1))]

    def _reference(self, *given: Tensor) -> Reference:
        with with_cudnn("enabled", False):  # or it would spend its time tuning for float64
            value, magnitude = (
                _eager(self.kind, self.layer, *(x.double() for x in arrays)).permute(0, 2, 3, 1)
                for arrays in (given, map(torch.abs, given))
            )
        pixels, out, terms = self.shape
        if self.kind == "wgrad":
            slack = pixels * _TRUNCATION * value.square().mean().sqrt()
            return Reference(value, pixels, magnitude, slack)
        of_dgrad = out // self.layer.groups * self.layer.filter**2
        return Reference(value, of_dgrad if self.kind == "dgrad" else terms, magnitude)

    def verify(self, function: Callable[..., Any], rounds_between: bool = False) -> None:
        given = self.inputs(scales=(1e-3, 1e1))
        function(*given).fill_(math.nan)  # the next call is likely to get this memory
        result = function(*given).permute(0, 2, 3, 1)
        check_close(result, self._reference(*given), str(self), rounds_between=rounds_between)


def parse_layer(text: str) -> Layer:
    """Of a `--shape`."""
    has_groups = len(re.findall("[0-9]+", text)) > 6
    form, example = "BATCHxCHANNELSxSIDExOUTxFILTERxSTRIDE[xGROUPS]", "64x128x28x128x3x1"
    layer = Layer(*parse_shape(text, form, example + "x32" * has_groups))
    if layer.channels % layer.groups or layer.out % layer.groups:
        raise ArgumentValueError(f"--shape: expected groups that divide the channels, got {text!r}")
    return layer


def conv_cases(
    layers: Sequence[Layer], backward: bool, dtype: torch.dtype, device: torch.device
) -> list[GemmCase]:
    """For each layer: the forward, plain and fused, and with `backward` both gradients."""
    kinds: tuple[Kind, ...] = ("forward", "dgrad", "wgrad") if backward else ("forward",)
    kinds += ("bias_residual_relu",)

    def product(layer: Layer) -> tuple[int, int, int]:
        _, weight, output = layer.shapes
        return math.prod(output[:3]), layer.out, math.prod(weight[1:])

    return [ConvCase(kind, product(x), "nt", dtype, device, x) for kind in kinds for x in layers]
