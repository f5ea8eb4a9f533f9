"""A convolution's geometry, with our three ops and PyTorch's, and images in every layout."""

from typing import NamedTuple

import torch
from torch.nn import functional

import ridgeline as rl
from tests.support.gemm import coarse

# By what each makes of the input, the filter and the output.
OPS = ["conv2d_dgrad", "conv2d_wgrad", "conv2d"]
IMAGE_LAYOUTS = ["channels last", "channels first", "cropped", "misaligned"]


def image(tensor, layout="channels last"):
    """The same values in another layout, with NaN in the gaps, or 99 for integers."""
    if layout == "channels first":
        return tensor.contiguous()
    pixels, gap = tensor.movedim(-3, -1), torch.nan if tensor.is_floating_point() else 99
    *images, height, width, channels = pixels.shape
    margin, spare = {"cropped": (1, 16), "misaligned": (0, 1)}.get(layout, (0, 0))
    memory = tensor.new_full((*images, height + margin, width + margin, channels + spare), gap)
    return memory[..., margin:, margin:, spare:].copy_(pixels).movedim(-1, -3)


class Layer(NamedTuple):
    channels: tuple = (64, 64)  # in and out, of a group
    groups: int = 1
    images: tuple = (2,)
    size: tuple = (6, 7)
    taps: tuple = (3, 3)
    stride: object = 1
    padding: object = 1
    dilation: object = 1
    flip: bool = False

    def _forward(self, x, weight):
        weight = weight.flip(2, 3) if self.flip else weight
        return functional.conv2d(
            x, weight, None, self.stride, self.padding, self.dilation, self.groups
        )

    @property
    def shapes(self):
        x = *self.images, self.groups * self.channels[0], *self.size
        weight = self.groups * self.channels[1], self.channels[0], *self.taps
        return x, weight, tuple(self._forward(torch.empty(x), torch.empty(weight)).shape)

    def result(self, op):
        return self.shapes[OPS.index(op)]

    def factors(self, op, make=coarse, **options):
        shapes = [shape for other, shape in zip(OPS, self.shapes, strict=True) if other != op]
        return [image(make(*shape, **options)) for shape in shapes]

    def ours(self, op, *factors, **options):
        given = list(factors)
        if op != "conv2d":
            given.insert(OPS.index(op), self.result(op))
        window = ("stride", "padding", "dilation", "groups", "flip")
        return getattr(rl, op)(*given, **{name: getattr(self, name) for name in window} | options)

    def stock(self, op, a, b):
        """In float64, and differentiable. On the CPU, since cuDNN's algorithms are not exact."""
        device, (a, b) = a.device, (x.cpu().double() for x in (a, b))
        if op == "conv2d":
            return self._forward(a, b).to(device)
        made = a.new_zeros(self.result(op), requires_grad=True)
        y = self._forward(made, a) if op == "conv2d_dgrad" else self._forward(a, made)
        return torch.autograd.grad(y, made, b, create_graph=True)[0].to(device)


def check_exact(layer, op, factors, **options):
    result = layer.ours(op, *factors, out_dtype=torch.float32, **options)
    assert torch.equal(result.double(), layer.stock(op, *factors))


# One for each way in which a GPU loads an image.
LAYERS = {
    "dense": Layer(),
    "strided": Layer((72, 40), stride=(2, 3), dilation=(1, 2), padding=(2, 1), flip=True),
    "few channels": Layer((3, 16), size=(9, 10), taps=(7, 7), stride=2, padding=3),
    "groups": Layer(groups=2, taps=(2, 3), padding="same"),
    "odd groups": Layer((5, 7), groups=3, dilation=2, flip=True),
    "depthwise": Layer((1, 1), groups=24),
    "strided depthwise": Layer((1, 1), groups=19, stride=2, flip=True),
}
