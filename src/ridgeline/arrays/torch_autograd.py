"""An op under PyTorch's autograd. torch.compile traces this file and the op's own Python."""

from typing import Any

import torch

from ..errors import UnsupportedError
from .adapter import Context, Differentiable, gradients


def _forward_leaving_inputs(op: Differentiable, args: tuple[Any, ...]) -> Any:
    """Autograd would not know of a change to an input, and its gradient would be wrong."""
    tracked = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    versions = [tensor._version for tensor in tracked]
    outputs_and_saved = op.forward_and_save(args)
    if versions != [tensor._version for tensor in tracked]:
        raise UnsupportedError(f"{op.name} overwrote an argument that requires grad")
    return outputs_and_saved


class RidgelineOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Differentiable, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            with torch.no_grad():  # autograd does this itself, but not while it is traced
                outputs, saved = op.forward_and_save(args)
        else:
            outputs, saved = _forward_leaving_inputs(op, args)
            ctx.set_materialize_grads(not op.takes_none)
        ctx.save_for_backward(*[item if isinstance(item, torch.Tensor) else None for item in saved])
        ctx.others = [None if isinstance(item, torch.Tensor) else item for item in saved]
        ctx.op = op
        return tuple(outputs) if isinstance(outputs, list) else outputs  # autograd skips a list

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[Any, ...]:
        if all(gradient is None for gradient in incoming):
            return (None,) * len(ctx.needs_input_grad)
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        saved = tuple([other if tensor is None else tensor for tensor, other in pairs])
        return None, *gradients(ctx.op, Context(saved, ctx.needs_input_grad[1:]), incoming)


def _distinct(args: tuple[Any, ...]) -> list[Any]:
    """torch.compile cannot trace an autograd function that gets one tensor twice."""
    return [
        arg.view_as(arg)
        if isinstance(arg, torch.Tensor) and any(arg is other for other in args[:position])
        else arg
        for position, arg in enumerate(args)
    ]


def call_op(op: Differentiable, args: tuple[Any, ...]) -> Any:
    if not torch.is_grad_enabled():
        return op.forward(*args)
    for arg in args:
        if isinstance(arg, torch.Tensor) and arg.requires_grad:
            inputs = _distinct(args) if torch.compiler.is_dynamo_compiling() else args
            return RidgelineOp.apply(op, *inputs)  # type: ignore[no-untyped-call]
    return op.forward(*args)
