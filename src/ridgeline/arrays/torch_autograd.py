"""An op under PyTorch's autograd. torch.compile traces this file and the op's own Python."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..errors import UnsupportedError
from .adapter import Context, Differentiable, gradients
from .opaque import is_exporting
from .plan import as_result
from .torch_captured import watched_forward

_MAX_LEVELS = 64  # of nested batching, in PyTorch
_USUAL_TYPES = {torch.Tensor, torch.nn.Parameter, torch.dtype, type(None), bool, int, float, str}
# Subclasses that stand for one plain tensor, which they hand to any operator.
_STAND_INS = ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor", "LazyTensor")


def _forward_leaving_inputs(op: Differentiable, args: tuple[Any, ...]) -> Any:
    """Autograd would not know of a change to an input, and its gradient would be wrong."""
    tracked = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    versions = [tensor._version for tensor in tracked]
    outputs_and_saved = watched_forward(op, args)
    if versions != [tensor._version for tensor in tracked]:
        raise UnsupportedError(f"{op.name} overwrote an argument that requires grad")
    return outputs_and_saved


def _tensors_in(value: Any, outer: tuple[Any, ...] = ()) -> list[torch.Tensor]:
    """`outer` are the records around it, which it may refer back to."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, torch.nn.Module):
        return [*value.parameters()]
    is_namespace = isinstance(value, SimpleNamespace)
    if is_namespace or hasattr(type(value), "__dataclass_fields__"):
        if any(value is x for x in outer):
            return []
        names = vars(value) if is_namespace else value.__dataclass_fields__
        value, outer = [getattr(value, name, None) for name in names], (*outer, value)
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, tuple | list | dict)
    return [x for item in items for x in _tensors_in(item, outer)] if is_container else []


def _nested_in(values: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors that autograd does not see, since they are inside one of these."""
    return _tensors_in([x for x in values if not isinstance(x, torch.Tensor)])


def _refuse_nested_outputs(op: Differentiable, outputs: Any) -> None:
    several = isinstance(outputs, tuple | list)
    if any(_may_vary(x) for x in _nested_in(outputs if several else [outputs])):
        raise UnsupportedError(
            f"forward of {op.name}: expected a tensor or a flat tuple of them, got one inside "
            "something else, where it would get no gradient"
        )


def _may_vary(value: Any) -> bool:
    """Whether it could have a derivative, if it was computed from the arguments."""
    if isinstance(value, tuple | list):
        return any(map(_may_vary, value))
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return not isinstance(value, int | str | torch.dtype | torch.device | None)


def _first_intermediate(args: Sequence[Any], outputs: Any, saved: Sequence[Any]) -> int | None:
    several = isinstance(outputs, tuple | list)
    known = {*map(id, args), *map(id, outputs if several else [outputs])}
    return next((at for at, x in enumerate(saved) if id(x) not in known and _may_vary(x)), None)


def _recorded_gradients(ctx: Any, context: Context, incoming: Sequence[Any]) -> tuple[Any, ...]:
    """A user's backward under create_graph=True. What autograd cannot follow would be zero."""
    from .torch_connected import OnlyConnected

    def refuse(cause: str) -> NoReturn:
        name = ctx.op.name
        raise UnsupportedError(f"{name} has no second derivative (create_graph=True): {cause}")

    if ctx.intermediate is not None:
        refuse(
            f"ctx.saved[{ctx.intermediate}] is neither an argument nor an output, so its own "
            "derivative is unknown. Compute it in the backward"
        )
    # A gradient depends on the incoming ones, so if those require grad, it has to.
    incoming = [
        x if x.requires_grad or not _may_vary(x) else x.detach().requires_grad_() for x in incoming
    ]
    with OnlyConnected((context.saved, incoming), refuse):
        found = gradients(ctx.op, context, incoming)
    for position, gradient in enumerate(found):
        if gradient is not None and not gradient.requires_grad:
            refuse(
                f"its backward makes the gradient of argument {position} outside autograd. Use "
                "PyTorch's ops or another rl.Op there, and None for zeros"
            )
    return found


def _gradients(ctx: Any, context: Context, incoming: Sequence[Any]) -> tuple[Any, ...]:
    if torch.is_grad_enabled() and not ctx.op.is_builtin:
        return _recorded_gradients(ctx, context, incoming)
    return gradients(ctx.op, context, incoming)


def _batched_gradients(ctx: Any, context: Context, incoming: Sequence[Any]) -> list[Any]:
    """`is_grads_batched` uses PyTorch's older vmap, which knows few ops and hides requires_grad."""
    is_batched = [
        x is not None and torch._C._functorch.is_legacy_batchedtensor(x) for x in incoming
    ]
    if True not in is_batched:
        return list(_gradients(ctx, context, incoming))
    first = incoming[is_batched.index(True)]
    # Along a level that it lacks, a tensor is expanded to the size that is asked for.
    sizes = (
        (level, len(torch._remove_batch_dim(first, level, 0, 0))) for level in range(_MAX_LEVELS)
    )
    level, size = next(pair for pair in sizes if pair[1])
    stacks = {
        at: torch._remove_batch_dim(x, level, size, 0)
        for at, x in enumerate(incoming)
        if x is not None
    }

    def of_one(item: dict[int, Any]) -> dict[int, Any]:
        found = _batched_gradients(ctx, context, [item.get(at) for at in range(len(incoming))])
        return {at: x for at, x in enumerate(found) if x is not None}

    if ctx.op.is_builtin:
        found = torch.vmap(of_one)(stacks)
    else:
        each = [of_one({at: x[item] for at, x in stacks.items()}) for item in range(size)]
        found = {at: torch.stack([item[at] for item in each]) for at in each[0]}
    return [
        torch._add_batch_dim(found[at], 0, level) if at in found else None
        for at in range(len(context.needs_grad))
    ]


class RidgelineOp(torch.autograd.Function):
    """A built-in op's intermediates follow its outputs, and then comes the number of outputs.

    As outputs they are part of the graph, so a second derivative can pass through them.
    """

    @staticmethod
    def forward(ctx: Any, op: Differentiable, *args: Any) -> Any:
        nested: Sequence[torch.Tensor] = ()
        if is_dynamo_compiling():
            with torch.no_grad():  # autograd does this itself, but not while it is traced
                outputs, saved = (
                    op.forward_and_save(args) if op.is_builtin else watched_forward(op, args)
                )
            _refuse_nested_outputs(op, outputs)
        elif op.is_builtin:
            outputs, saved = op.forward_and_save(args)
            ctx.set_materialize_grads(not op.takes_none)
            if intermediates := op.intermediates(saved):
                results = outputs if isinstance(outputs, tuple) else (outputs,)
                outputs = *results, *intermediates, len(results)
        else:
            outputs, saved = _forward_leaving_inputs(op, args)
            ctx.intermediate = None if saved is args else _first_intermediate(args, outputs, saved)
            if type(outputs) is not torch.Tensor:
                _refuse_nested_outputs(op, outputs)
            if not _USUAL_TYPES.issuperset(map(type, saved)):
                nested = [x for x in _nested_in(saved) if not x.is_inference()]
        # Those that are nested are saved too, so that autograd notices a change to them.
        ctx.save_for_backward(*[x if isinstance(x, torch.Tensor) else None for x in saved], *nested)
        ctx.others = [None if isinstance(item, torch.Tensor) else item for item in saved]
        ctx.op = op
        return tuple(outputs) if isinstance(outputs, list) else outputs  # autograd skips a list

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[Any, ...]:
        if not (given := [gradient for gradient in incoming if gradient is not None]):
            return (None,) * len(ctx.needs_input_grad)
        pairs = zip(ctx.saved_tensors, ctx.others, strict=False)
        saved = tuple([other if tensor is None else tensor for tensor, other in pairs])
        context = Context(saved, ctx.needs_input_grad[1:])
        if is_dynamo_compiling():
            return None, *gradients(ctx.op, context, incoming)
        if True in map(torch._C._functorch.is_legacy_batchedtensor, given):
            return None, *_batched_gradients(ctx, context, incoming)
        return None, *_gradients(ctx, context, incoming)


def _distinct(args: tuple[Any, ...]) -> list[Any]:
    """torch.compile cannot trace an autograd function that gets one tensor twice."""
    return [
        arg.view_as(arg)
        if isinstance(arg, torch.Tensor) and any(arg is other for other in args[:position])
        else arg
        for position, arg in enumerate(args)
    ]


def has_own_dispatch(value: Any) -> bool:
    """Whether it is a subclass, such as DTensor, that gives PyTorch's ops its own meaning."""
    kind = type(value)
    if kind.__name__ in _STAND_INS or not isinstance(value, torch.Tensor):
        return False
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_lost(x: torch.Tensor, args: tuple[Any, ...]) -> bool:
    return x.requires_grad and not any(x is arg for arg in args)


def _refuse_nested_gradients(op: Differentiable, args: tuple[Any, ...]) -> None:
    """Autograd sees only the arguments that are tensors, and would leave the others no gradient."""
    tracked = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    nested = [at for at, arg in enumerate(args) if any(_is_lost(x, args) for x in _tensors_in(arg))]
    if nested and tracked:  # with none beside them, autograd follows the forward itself
        raise UnsupportedError(
            f"{op.name}: argument {nested[0]} holds a tensor that requires grad, which would get "
            "no gradient there. Pass it as an argument of its own"
        )


def call_op(op: Differentiable, args: tuple[Any, ...]) -> Any:
    is_usual = not is_dynamo_compiling() and _USUAL_TYPES.issuperset(map(type, args))
    if is_transformed() or (not is_usual and any(map(has_own_dispatch, args))):
        if op.is_builtin:
            return op.forward(*args)  # by its formula
        if torch._C._are_functorch_transforms_active():
            raise UnsupportedError(f"{op.name}: torch.func cannot use the backward of an rl.Op")
    if not torch.is_grad_enabled():
        return op.forward(*args)
    if not (is_usual or op.is_builtin):
        _refuse_nested_gradients(op, args)
    for arg in args:
        if isinstance(arg, torch.Tensor) and arg.requires_grad:
            inputs = _distinct(args) if is_dynamo_compiling() else args
            outputs = RidgelineOp.apply(op, *inputs)  # type: ignore[no-untyped-call]
            is_counted = op.is_builtin and type(outputs) is tuple and type(outputs[-1]) is int
            return as_result(outputs[: outputs[-1]]) if is_counted else outputs
    return op.forward(*args)


def is_transformed() -> bool:
    """Whether torch.func, forward mode, torch.export or torch.jit.trace is at work."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch.compiler.is_exporting() and is_exporting())
        or (not is_dynamo_compiling() and torch._C._is_tracing())
    )
