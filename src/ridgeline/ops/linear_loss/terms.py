"""The arguments of the op's two routines, and what a chunk's loss leaves for its gradients."""

from typing import Any, NamedTuple

from ...arrays.plan import Array
from .budget import MOST

IGNORED = -1  # the target of a row that adds nothing


class Request(NamedTuple):
    """Of the whole loss. The gradients are float32, and still to be multiplied by `unit`."""

    x: Any
    linear_weight: Any
    bias: Any
    weight: Any
    target: Any
    ignore_index: Any
    reduction: Any
    label_smoothing: Any
    z_loss: Any
    softcap: Any
    cast: str | None  # the dtype of autocast
    group: str | None
    dloss: Any = None  # of each row, if the losses are not reduced
    wanted: tuple[bool, ...] = (False,) * 3  # the gradients of x, linear_weight and bias
    inverse_softcap: Any = None
    budget: tuple[int] = (MOST,)
    loss: Any = None
    unit: Any = None
    dx: Any = None
    dlinear_weight: Any = None
    dbias: Any = None


class Chunk(NamedTuple):
    """The rows that count come first, by their target. In the others, `x` and `dloss` are zero."""

    x: Any
    target: Any  # one that is out of range equals the number of classes
    dloss: Any  # the gradient of each row's loss
    losses: Any
    dx: Any
    is_first: bool  # then it clears the next two, and else it adds to them
    dlinear_weight: Any
    dbias: Any
    wanted: tuple[bool, ...]
    uses_own_gemm: bool
    linear_weight: Any
    bias: Any
    weight: Any  # of each class
    mean_weight: Any  # of the targets, for a mean; else 1
    label_smoothing: Any
    z_loss: Any
    softcap: Any
    inverse_softcap: Any
    group: str | None
    bounds: Any  # see `Shards`


class Apart(NamedTuple):
    """What a gradient lacks: a factor for each row, and then its entry at the target."""

    factors: Array  # as a column
    at_target: Array
    target_rows: Array  # of the weight


class Gradient(NamedTuple):
    """Of the logits. It is zero in the rows that do not count."""

    stored: Array
    apart: Apart | None = None
