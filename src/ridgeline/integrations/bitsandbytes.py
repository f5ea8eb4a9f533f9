"""What bitsandbytes' 4-bit layer computes. The library is never imported here."""

from typing import Any

import torch

from ..blocks import KERNEL_DTYPES, FourBits, Linear
from ..ops.matmul.routines.dequantize import NESTED_BLOCK

FORWARD = "bitsandbytes.nn.modules.Linear4bit.forward"


def four_bit_layer(layer: Any) -> Linear | str:
    """Its record, or why it has none."""
    weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    state, dtype = getattr(weight, "quant_state", None), layer.compute_dtype
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return "its weight is not quantised yet, or has been repacked for a CPU"
    if not layer.compute_type_is_set or dtype not in KERNEL_DTYPES:
        return "it has no compute dtype yet"
    (outputs, inputs), codes = state.shape, weight.data
    is_whole = codes.numel() * codes.element_size() * 2 == outputs * inputs
    is_usual = state.quant_type in ("nf4", "fp4") and state.code.dtype is torch.float32
    if inputs % 8 or inputs != layer.in_features or not (is_whole and is_usual):
        return "its weight is sharded or of another format, or its rows are not whole words"
    scales: tuple[Any, ...] = state.code, state.absmax
    if state.nested:
        if state.state2.blocksize != NESTED_BLOCK:
            return "its scales are of another format"
        scales += state.state2.code, state.state2.absmax, state.offset
    if any(x.device != codes.device for x in scales) or scales[-1].dtype is not torch.float32:
        return "its scales are of another format, or on another device"
    codes = codes.view(torch.uint8).reshape(outputs, inputs // 2)
    bias = None if bias is None else bias.to(dtype)
    return Linear(codes, bias, FourBits(state.blocksize, dtype), scales)
