"""The loss."""

import torch
from torch import Tensor, nn

from ..errors import ArgumentValueError
from ..ops import cross_entropy, log_softmax
from ..ops.rows.operands import check_choice
from .autocast import widened_dtype


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """As in PyTorch, the classes are on axis 1, and the loss has the dtype of the input."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        axis = min(1, input.ndim - 1)
        logits = input.movedim(axis, -1) if input.ndim > 2 else input
        if target.is_floating_point():
            if target.shape != input.shape:
                raise ArgumentValueError(
                    f"CrossEntropyLoss: target.shape: expected {list(input.shape)} for "
                    f"probabilities, got {list(target.shape)}"
                )
            loss = self._against_probabilities(logits, target.movedim(axis, -1))
            dtype = torch.promote_types(input.dtype, target.dtype)
        else:
            loss = cross_entropy(
                logits,
                target.long() if target.dtype == torch.uint8 else target,
                weight=self.weight,
                ignore_index=self.ignore_index,
                reduction=self.reduction,
                label_smoothing=self.label_smoothing,
            )
            dtype = input.dtype
        return loss.to(widened_dtype("cross_entropy", input) or dtype)

    def _against_probabilities(self, logits: Tensor, target: Tensor) -> Tensor:
        check_choice("CrossEntropyLoss", "reduction", self.reduction, ("mean", "sum", "none"))
        smoothing = self.label_smoothing
        shares = target.float() * (1 - smoothing) + smoothing / max(1, logits.shape[-1])
        if self.weight is not None:
            shares = shares * self.weight
        losses = -(shares * log_softmax(logits, out_dtype=torch.float32)).sum(-1)
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()
