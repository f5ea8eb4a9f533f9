"""Runs a trace, as a node of autograd if an output takes a gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn import Parameter

from ..arrays.library import needs_formula, vjp
from ..arrays.plan import VECTOR_BYTES
from ..arrays.torch_autograd import is_transformed
from ..errors import UnsupportedError
from .leaves import filled, flatten
from .modes import casting, rewound, set_to
from .tape import Place
from .trace import Trace
from .warmth import counter_of

_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def _lies_as(x: Tensor, place: Place) -> bool:
    if type(x) not in (Tensor, Parameter) or x.is_neg() or x.layout is not torch.strided:
        return False
    is_aligned = (x.data_ptr() - place.offset * x.itemsize) % VECTOR_BYTES == 0
    return is_aligned and (x.shape, x.stride(), x.dtype) == (*place[:2], place.dtype)


def _laid_as(dy: Tensor, place: Place) -> Tensor:
    if _lies_as(dy, place):
        return dy
    return torch.empty_strided(*place[:2], dtype=place.dtype, device=dy.device).copy_(dy)


@contextmanager
def _untransformed() -> Iterator[None]:
    """A backward that is batched must find the forward as it was, with the same random numbers."""
    key: Any = torch._C._parse_dispatch_key("VmapMode")
    batching = torch._C.DispatchKeySet(key)
    with torch._C._ExcludeDispatchKeyGuard(batching), temporarily_clear_interpreter_stack():
        yield


def _as_in_forward(x: Tensor, was_tracked: bool) -> Tensor:
    """A weight may have been frozen or thawed since."""
    if x.requires_grad == was_tracked:
        return x
    if not was_tracked:
        return x.detach()
    with torch.enable_grad():
        view = x.requires_grad_().view_as(x)
    x.requires_grad_(False)
    return view


def _by_autograd(ctx: Any, saved: list[Any], dys: Sequence[Any]) -> list[Any]:
    """Runs the segment again in autograd's sight, for a backward that is not the traced one."""
    trace, held, rest = ctx.trace, ctx.inputs, iter(saved[len(ctx.trace.saved) :])
    if held is None:
        raise RuntimeError("Trying to backward through the graph a second time")
    if any(x._version != was for x, was in zip(held, ctx.versions, strict=True)):
        raise UnsupportedError(
            "an input or a weight of a kernelized layer was changed in place after its forward, "
            "and this backward needs it"
        )
    trace.is_retired = True

    def outputs(*inputs: Tensor) -> list[Tensor]:
        found: list[Tensor] = []
        with _untransformed(), casting(trace.casts), rewound(trace.generator, ctx.random_state):
            if trace.generator and is_transformed():  # blocks would then draw in another way
                raise UnsupportedError("forward mode cannot follow a kernelized layer's dropout")
            with set_to(trace.settings):
                results = trace.body(filled(trace.inputs, inputs))
        flatten(results, found, [])
        return [y for at, y in enumerate(found) if at not in trace.passed]

    if ctx.is_hooked:
        held = [x if type(x) is Parameter else next(rest) for x in held]
    return vjp(outputs, [*map(_as_in_forward, held, ctx.needs_input_grad[1:])], dys)


def _is_as_traced(ctx: Any, saved: list[Tensor], dys: Sequence[Any]) -> bool:
    trace = ctx.trace
    for dy, place in zip(dys, trace.incoming, strict=True):
        if place is not None and type(dy) is not Tensor:
            return False
    if ctx.is_hooked and not all(map(_lies_as, saved, trace.saved)):
        return False
    is_alike = trace.is_deterministic == torch.are_deterministic_algorithms_enabled()
    is_observed = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
    return is_alike and not (is_observed or needs_formula(*dys))


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trace: Trace, *inputs: Any) -> Any:
        ctx.trace, ctx.random_state = trace, trace.generator and trace.generator.get_state()
        with torch._C._DisableAutocast():
            outputs, saved = trace.forward([*inputs])
        # `_by_autograd` needs the inputs. Hooks may want to free them, and without any, autograd
        # would forbid a write to one that the layer itself does not save.
        ctx.is_hooked = _saving_hooks(False) is not None
        ctx.inputs, ctx.versions = inputs, [x._version for x in inputs]
        if ctx.is_hooked:
            saved = trace.bundle.open_in(saved)  # hooks may look at shapes, or change dtypes
            saved += [x for x in inputs if type(x) is not Parameter]
            ctx.inputs = [x if type(x) is Parameter else counter_of(x) for x in inputs]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if None in trace.incoming:
            pairs = zip(outputs, trace.incoming, strict=True)
            ctx.mark_non_differentiable(*[y for y, place in pairs if place is None])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> Any:
        trace, values = ctx.trace, [*ctx.saved_tensors]
        if _is_as_traced(ctx, values, dys):
            ctx.maybe_clear_saved_tensors()  # so that each goes after its last use
            pairs = zip(dys, trace.incoming, strict=True)
            values[len(trace.saved) :] = [_laid_as(dy, place) for dy, place in pairs if place]
            with torch._C._DisableAutocast():
                found = trace.backward(values)
        else:
            found = None, *_by_autograd(ctx, values, dys)
        if not _keeps_graph():
            ctx.inputs = None
        return found


# `apply` less its work for torch.func, under which nothing is replayed.
_apply: Any = super(torch.autograd.Function, _Replayed).apply


def replayed(trace: Trace, inputs: list[Tensor]) -> Any:
    """What the traced body would give, for the tensors of inputs that have its key."""
    if trace.backward:
        tracked = [*inputs]
        for at in trace.unused:  # or its hooks would be called, with no gradient
            tracked[at] = tracked[at].detach()
        outputs = [*_apply(trace, *tracked)]
    else:
        with torch.no_grad(), torch._C._DisableAutocast():
            outputs = trace.forward([*inputs])[0]
    for at, source in trace.passed.items():
        outputs.insert(at, inputs[source])
    return filled(trace.outputs, outputs)
