"""A last linear layer and its cross entropy as one op, with logits that are made only if read.

To autograd the logits lie between the layer and the loss, as they always do. The loss hands them
a lazy gradient. If that reaches the layer unread, the fused op's own backward runs in its place.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays.library import autocast_dtype, needs_formula
from ..arrays.torch_autograd import is_transformed
from ..ops import cross_entropy, linear_cross_entropy
from .backward import without_autocast
from .lazy import Cell, LazyTensor, Source, is_capturing
from .linear import Linear, product_dtype
from .projections import as_one_product


def _finished(y: Tensor, scale: float | None, cap: float | None) -> Tensor:
    y = y if scale is None else y * scale
    return y if cap is None else (y / cap).tanh() * cap


def _cast(dtype: torch.dtype, *parts: Any, copy: bool = False) -> list[Any]:
    return [None if part is None else part.to(dtype, copy=copy) for part in parts]


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, scale: Any, cap: Any) -> Tensor:
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return _finished(Linear(*_cast(x.dtype, weight, bias)).forward(x), scale, cap)


class PendingLogits:
    """What it takes to compute them. Unlike a tensor subclass, torch.compile can make one.

    It copies its inputs, since fused optimizers, FSDP and `.data` write without leaving a trace.
    """

    def __init__(self, x: Tensor, weight: Tensor, bias: Any, scale: Any, cap: Any) -> None:
        self.dtype = product_dtype(x)
        self.parts = x.to(self.dtype, copy=True), weight, bias
        self.finish: Any = scale, cap
        self.is_tracked = torch.is_grad_enabled()
        values = [None if part is None else part.detach() for part in self.parts]
        self.copies: Any = values[0], *_cast(self.dtype, *values[1:], copy=True)

    def float(self) -> "PendingLogits":
        """Accelerate calls this on whatever has a 16-bit `dtype`, and keeps only the result."""
        self.dtype = torch.float32
        return self

    def now(self) -> Tensor:
        """An ordinary tensor, for code that is being compiled."""
        values: Any = []
        for part, copy in zip(self.parts, self.copies, strict=True):
            values.append(part if part is None else _Valued.apply(part, copy))  # type: ignore[no-untyped-call]
        return _logits(*values, *self.finish).to(self.dtype)

    def lazily(self) -> Tensor:
        """A tensor that is computed when it is first read."""
        with torch.inference_mode(False), torch.set_grad_enabled(self.is_tracked):
            return _Logits.apply(_Snapshot(self), None, *self.parts)  # type: ignore[no-untyped-call, no-any-return]


class _Valued(torch.autograd.Function):
    """The gradient goes to `tracked`, and the values are those of `values`."""

    @staticmethod
    def forward(ctx: Any, tracked: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


class _Snapshot(Source):
    """The logits as they were in the forward. Only lazy tensors hold it, and not the graph.

    Once they are read or hooked their gradient may be seen, so then the loss's node holds it too.
    """

    loss_node: Any = None  # a weak reference, until that node's backward has run

    def __init__(self, pending: PendingLogits) -> None:
        self.copies, self.finish, self.dtype = pending.copies, pending.finish, pending.dtype
        self.is_replayed = is_capturing(pending.parts[0].device)

    def compute(self) -> Tensor:
        self.watch()
        return _logits(*self.copies, *self.finish)

    def watch(self) -> None:
        if self.loss_node and (node := self.loss_node()):
            node.held = self


class _Labels(NamedTuple):
    target: Tensor
    ignore_index: int
    reduction: str
    label_smoothing: float

    def gradient(self, logits: Tensor, dloss: Tensor) -> Tensor:
        """The loss's, in ops that autograd can follow."""
        target, classes = self.target[:, None], logits.shape[-1]
        smoothing = self.label_smoothing
        counts = target != self.ignore_index
        grad_scale = dloss / counts.sum().clip(1) if self.reduction == "mean" else dloss
        dlogits = logits.reshape(-1, classes).softmax(-1, dtype=torch.float32) - smoothing / classes
        dlogits.scatter_add_(1, target * counts, counts.float() * (smoothing - 1))
        return (dlogits * (grad_scale.reshape(-1, 1) * counts)).to(logits.dtype).view(logits.shape)


@dataclass
class _LossGradient(Source):
    snapshot: _Snapshot
    labels: _Labels
    dloss: Tensor

    def compute(self) -> Tensor:
        return self.labels.gradient(self.snapshot.compute(), self.dloss)


class _Logits(torch.autograd.Function):
    """`loss` is the fused op's result, if the loss's gradient is to come this way."""

    @staticmethod
    def forward(ctx: Any, snapshot: _Snapshot, loss: Any, *parts: Any) -> Tensor:
        ctx.snapshot, ctx.finish = weakref.ref(snapshot), snapshot.finish
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parts)
        x, weight, _ = parts
        shape = *x.shape[:-1], weight.shape[0]
        return LazyTensor(Cell(snapshot), shape, snapshot.dtype, x.device)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Any, ...]:
        snapshot, (scale, cap) = ctx.snapshot(), ctx.finish
        if dlogits is None:
            return (None,) * 5
        source = dlogits.cell.source if isinstance(dlogits, LazyTensor) else None
        if isinstance(source, _LossGradient) and source.snapshot is snapshot:
            return None, source.dloss, None, None, None

        x, weight, bias = ctx.saved_tensors
        dlogits = dlogits.to(x.dtype)
        if cap is not None:
            is_redone = snapshot is None or torch.is_grad_enabled()
            logits = _logits(x, weight, bias, scale, cap) if is_redone else snapshot.compute()
            dlogits = dlogits * (1 - (logits.float() / cap).square()).to(x.dtype)
        rows = (dlogits if scale is None else dlogits * scale).reshape(-1, weight.shape[0])
        layer, wanted = Linear(weight.to(x.dtype)), iter(ctx.needs_input_grad[2:])
        dx = layer.dgrad(rows).view(x.shape) if next(wanted) else None
        return None, None, dx, *layer.wgrad(rows, x.reshape(-1, x.shape[-1]), wanted)


class _Loss(torch.autograd.Function):
    """Gives the fused op's `loss` the place in the graph of a loss that is made from `logits`."""

    @staticmethod
    def forward(ctx: Any, state: Any, loss: Tensor, logits: Tensor) -> Tensor:
        snapshot, ctx.labels, ctx.blank = state
        ctx.snapshot, snapshot.loss_node = weakref.ref(snapshot), weakref.ref(ctx)
        ctx.layout = logits.shape, logits.dtype, logits.device
        return loss.detach()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dloss: Tensor) -> tuple[Any, ...]:
        snapshot, labels = ctx.snapshot(), ctx.labels
        if snapshot is None:  # nothing is left that could see the logits
            return None, dloss, None
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.held = snapshot.loss_node = None
        if needs_formula(dloss):
            logits = _Valued.apply(ctx.blank, snapshot.compute())  # type: ignore[no-untyped-call]
            return None, None, labels.gradient(logits, dloss)
        return (
            None,
            None,
            LazyTensor(Cell(_LossGradient(snapshot, labels, dloss.clone())), *ctx.layout),
        )


def linear_loss(
    x: Tensor,
    linear: Linear,
    target: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    is_lazy: bool = True,
    is_wide: bool = False,
) -> tuple[Tensor, Any]:
    """The cross entropy of `softcap(scale * linear(x))`, without holding all of those logits.

    Args:
        x: (..., inputs).
        linear: Has one output for each class.
        target: (rows,), a class for each row of `x`.
        scale: A factor of the logits, or None.
        softcap: They become `softcap * tanh(logits / softcap)`, unless it is None.
        ignore_index, reduction, label_smoothing: As for `cross_entropy`.
        is_lazy: If false, the logits are computed at once and held.
        is_wide: If true, the logits are cast to float32, and the loss's gradient passes those.

    Returns:
        The float32 loss, and the logits, (..., classes), which are computed when first read.
        Under torch.compile they are `PendingLogits`.
    """
    options: Any = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    target = target.to(x.device, torch.promote_types(target.dtype, torch.long), copy=True)
    x, linear = as_one_product(x, linear)
    if linear.adapters or is_transformed() or not is_lazy:
        logits = _finished(linear.forward(x), scale, softcap)
        own, logits = logits.dtype, logits.float() if is_wide else logits
        # The op saves them, and PyTorch's does not: the caller may write to them.
        rows = logits.to(own, copy=logits.requires_grad)
        return cross_entropy(rows.reshape(-1, rows.shape[-1]), target, **options), logits

    weight, bias = linear.matrix(x.dtype), linear.bias
    if autocast_dtype(x) or not weight.requires_grad:
        # Then PyTorch's own layer does not save `x`, so it may change before the backward.
        x = x.to(product_dtype(x), copy=True)
    rows, addend = x.reshape(-1, x.shape[-1]), bias
    if scale is not None:
        rows, addend = rows * scale, None if bias is None else bias.float() * scale
    loss = linear_cross_entropy(rows, weight, target, bias=addend, softcap=softcap, **options)
    # Only now, when the op has freed its chunk of logits, so that the copies raise no peak.
    pending = PendingLogits(x, weight, bias, scale, softcap)
    pending = pending.float() if is_wide else pending
    if torch.compiler.is_compiling():
        return loss, pending
    if not loss.requires_grad:
        return loss, pending.lazily()
    snapshot = _Snapshot(pending)
    logits = _Logits.apply(snapshot, loss, *pending.parts)  # type: ignore[no-untyped-call]
    # A second derivative needs the logits' place in the graph, which must not keep their values.
    blank: Any = logits.to(torch.float32, copy=True)
    blank.cell = Cell(None)
    state = snapshot, _Labels(target, **options), blank
    return _Loss.apply(state, loss, logits), logits  # type: ignore[no-untyped-call]
