"""A chunk's loss by the kernels of `cross_entropy`, which write the gradient over its logits."""

from typing import Any

from ..rows.loss import logit_gradient, row_statistics
from .products import Products
from .shards import Shards
from .terms import IGNORED, Chunk, Options, Terms


def _gradient(options: Options, logits: Any, pull: Any, target: Any, saved: Any, mean: Any) -> Any:
    if not options.has_gradient:
        return None
    library = options.library
    divisors = library.module.stack([mean, library.like(1, mean, "float32")])
    floats = options.smoothing, options.z_loss or 0.0, options.cap
    out = logits if library.writes_in_place else None
    return logit_gradient(
        logits, pull, target, options.weight, saved, divisors, IGNORED, *floats, out
    )


def terms(products: Products, options: Options, chunk: Chunk) -> Terms:
    logits = products.logits(chunk.x, chunk.limit)
    losses, saved = row_statistics(
        logits, chunk.target, options.weight, IGNORED, options.smoothing, options.cap
    )
    gradient = _gradient(options, logits, chunk.pull, chunk.target, saved, options.mean_weight)
    return Terms(losses, saved[:, 0] + saved[:, 1], gradient)


def sharded_terms(products: Products, options: Options, shards: Shards, chunk: Chunk) -> Terms:
    """Each rank sums over its own classes, and the ranks merge a few numbers for each row."""
    library, smoothing = options.library, options.smoothing or 0.0
    torch, counts = library.module, chunk.target != IGNORED
    logits = products.logits(chunk.x, chunk.limit)
    columns, is_ours = shards.columns(chunk.target)
    stand_in = columns.where(counts, IGNORED)
    # Smoothed in full, the loss is the mean over the classes, and the pull their mean weight.
    even_loss, saved = row_statistics(
        logits, stand_in, options.weight, IGNORED, 1.0 if smoothing else None, options.cap
    )
    own_peak, own_log_total, even_weight, _ = saved.unbind(1)

    logit = logits.gather(1, columns[:, None].long())[:, 0].float()
    logit = (logit / options.cap).tanh() * options.cap if options.cap else logit
    weight = torch.ones_like(logit) if options.weight is None else options.weight[columns].float()
    peak = shards.max(own_peak)
    own_total = (own_peak - peak + own_log_total).exp()
    parts = [own_total, (peak - logit).where(is_ours, 0), weight.where(is_ours, 0)]
    total, below_peak, weight = shards.sum(torch.stack(parts))
    log_total = total.log().where(chunk.target < shards.classes, torch.nan)

    own = (1 - smoothing) * weight
    losses, pull, share = own * (below_peak + log_total), own, logits.shape[1] / shards.classes
    if smoothing:
        rise = peak - own_peak + log_total - own_log_total
        even = shards.sum(torch.stack([even_loss + even_weight * rise, even_weight]) * share)
        losses, pull = losses + smoothing * even[0], pull + smoothing * even[1]
    # The kernel spreads the smoothing over the classes that it sees; all else is scaled to match.
    saved = torch.stack([peak, log_total, pull / share, own.where(is_ours, 0) / share], 1)
    gradient = _gradient(options, logits, chunk.pull, stand_in, saved, options.mean_weight / share)
    return Terms(losses, peak + log_total, gradient)
