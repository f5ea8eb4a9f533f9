"""Convolution."""

from torch import Tensor, nn

from ..ops import conv2d


class Conv2d(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            sides, padding = self._reversed_padding_repeated_twice, (0, 0)
            input = nn.functional.pad(input, sides, self.padding_mode)
        y: Tensor = conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups)
        return y
