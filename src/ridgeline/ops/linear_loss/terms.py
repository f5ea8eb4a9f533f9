"""What the loop over chunks hands to a way of taking one chunk's loss, and what it gets back."""

from typing import Any, NamedTuple

from ...arrays.library import Library

IGNORED = -1  # the target of a row that adds nothing


class Options(NamedTuple):
    """The same for all chunks."""

    library: Library
    weight: Any  # of each class, or None
    mean_weight: Any  # of the targets, for a mean; else 1
    smoothing: float | None
    z_loss: float | None
    cap: float | None
    has_gradient: bool


class Chunk(NamedTuple):
    """The rows that count come first, by their target. In the others, `x` and `pull` are zero."""

    x: Any
    target: Any  # one that is out of range equals the number of classes
    pull: Any  # the gradient of each row's loss
    limit: Any  # the number of rows that count, on the device


class Apart(NamedTuple):
    """What a gradient lacks: a factor for each row, and then its entry at the target."""

    factors: Any
    at_target: Any
    target_rows: Any  # of the weight


class Terms(NamedTuple):
    """Rows that do not count may hold anything, except that their gradient is zero."""

    losses: Any  # before the division by `mean_weight`, and with no z-loss
    log_sums: Any  # for the z-loss
    gradient: Any  # of the logits
    apart: Apart | None = None
