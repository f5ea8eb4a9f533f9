"""`linear_log_probs`: its arguments, its routines and its derivative.

Each token's gradient is known only in the backward. With a frozen head that is a factor of a row,
so the forward takes the input's gradient while it has the logits: two products in all. Otherwise
the backward makes the logits again, less one chunk that the forward keeps: under four products.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from ...arrays import dynamo_is_tracing
from ...arrays.adapter import Context
from ...arrays.library import autocast_dtype, may_need_gradient, needs_formula, vjp
from ...arrays.plan import Layout
from ...arrays.routine import Routine
from ...arrays.shards import by_rows
from ...kernel import BuiltinOp
from ...kernel.placement import takes_device
from ...spec.dtypes import dtype_name
from ..operands import INDICES, check_array, check_integer, check_switch
from . import log_probs_backward, log_probs_forward, tokens
from .budget import budget_for
from .heads import check_head, check_positive, scaling
from .log_probs_backward import GRADIENTS, Backward
from .log_probs_forward import NAME, SAVED_FLOATS, STATISTICS, Forward

ArrayT = TypeVar("ArrayT")


@takes_device
def linear_log_probs(
    x: ArrayT,
    linear_weight: Any,
    target: Any,
    *,
    bias: Any = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    device: str | None = None,
) -> Any:
    """Each target's entry of `log_softmax((x @ linear_weight.T + bias) / temperature)`.

    Args:
        x: The hidden states, (..., width).
        linear_weight: (classes, width), in the dtype of `x` or in float32.
        target: The class of each token, (...), in int32 or int64.
        bias: Added to the logits, (classes,).
        temperature: Divides the logits, after any soft cap.
        softcap: Turns the logits into `softcap * tanh(logits / softcap)`.
        ignore_index: Tokens with this target give 0, and take no gradient.
        entropy: Whether to return the entropy of each token's distribution too.
        device: Where NumPy arrays are computed.

    Returns:
        The log-probabilities in float32, in the shape of `target`; or those and the entropies.
    """
    check_switch(NAME, "entropy", entropy)
    check_positive(NAME, temperature=temperature)
    if softcap is not None:
        check_positive(NAME, softcap=softcap)
    head, wanted = (x, linear_weight, bias), ("entropy",) if entropy else ()
    found = with_statistics(head, target, scaling(temperature, softcap), ignore_index, wanted)
    return found if entropy else found[0]


def with_statistics(
    head: Sequence[Any],
    target: Any,
    scale_and_cap: Sequence[Any],
    ignore_index: int,
    statistics: tuple[str, ...],
    trains_entropy: bool = False,
) -> tuple[Any, ...]:
    """The log-probabilities, and some of `STATISTICS` in that order. Detach all but the entropy.

    `trains_entropy` says that the entropy will get a gradient, which the forward cannot prepare.
    """
    options = ignore_index, *scale_and_cap, autocast_dtype(head[0]), statistics
    # A compiled backward gets zeros for a result that nothing used, and cannot tell.
    prepares = not (trains_entropy or ("entropy" in statistics and dynamo_is_tracing()))
    found: tuple[Any, ...] = _differentiable(*head, target, *options, prepares)
    return found


def _check(args: Forward | Backward) -> None:
    check_head(NAME, ("x", "linear_weight", "bias"), args[:3], args.cast)
    check_array(NAME, "target", args.target, args.x.shape[:-1], INDICES)
    check_integer(NAME, "ignore_index", args.ignore_index)


def _forward_outputs(args: Forward) -> dict[str, Layout]:
    _check(args)
    shapes = dict.fromkeys(("log_probs", *args.statistics), args.target.shape)
    shapes |= {"saved": (*args.target.shape, SAVED_FLOATS)} if args.saves else {}
    shapes |= {"weighted_rows": args.x.shape} if args.saves == "rows" else {}
    layouts = {name: Layout(shape, "float32") for name, shape in shapes.items()}
    kept = log_probs_forward.kept_layout(args) if args.saves == "chunk" else None
    return layouts | ({"kept": kept} if kept else {})


def _backward_outputs(args: Backward) -> dict[str, Layout]:
    _check(args)
    given = zip(GRADIENTS, args[:3], args.wanted, strict=True)
    return {name: Layout(x.shape, x.dtype) for name, x, is_wanted in given if is_wanted}


def _formula(*args: Any) -> Any:
    from .formula import log_probs

    return log_probs(*args[:_SHARED])


def _other_backwards(*args: Any) -> Any:
    by_token = "x", "target", "saved", "weighted_rows", "dlog_probs", "dentropy"
    for other in tokens.other_batches(Backward(*args), by_token, ("kept", *GRADIENTS)):
        yield other
        if not (other.weighted_rows or other.dentropy):
            yield log_probs_backward.with_kept_chunk(other)


_SHARED = Forward._fields.index("saves")  # how many arguments the op and both routines start with
_RESULTS = ("log_probs", *STATISTICS, "saved", "weighted_rows", "kept")
_forward = Routine(
    NAME,
    Forward,
    _forward_outputs,
    log_probs_forward.record,
    results=_RESULTS,
    resized=lambda *args: tokens.other_batches(Forward(*args), ("x", "target"), _RESULTS),
    shards=lambda args: by_rows(
        [args.x, args.saved, args.weighted_rows],
        [args.target, args.log_probs, *(getattr(args, name) for name in STATISTICS)],
    ),
    formula=lambda *args: [*map(_formula(*args).get, _RESULTS)],
)
_backward = Routine(
    f"{NAME}_backward",
    Backward,
    _backward_outputs,
    log_probs_backward.record,
    results=GRADIENTS,
    resized=_other_backwards,
    shards=lambda args: by_rows(
        [args.x, args.saved, args.weighted_rows, args.dx],
        [args.target, args.dlog_probs, args.dentropy],
    ),
)


def _run(args: Sequence[Any], saves: str | None = None) -> tuple[tuple[Any, ...], Sequence[Any]]:
    given = *args[:_SHARED], saves, budget_for(*args[:2])
    *results, saved, rows, kept = _forward(*given, *[None] * len(_RESULTS))
    return tuple([x for x in results if x is not None]), (saved, rows, kept)


def _what_to_save(args: Sequence[Any]) -> str:
    """The forward's exponentials have no scale of their own, so they need float32's range."""
    given, prepares = Forward._make((*args[:_SHARED], *[None] * (2 + len(_RESULTS)))), args[-1]
    dtype = given.cast or dtype_name(getattr(given.x, "dtype", "float32"))
    if not prepares or dtype == "float16":
        return "sums"
    if not (may_need_gradient(given.linear_weight) or may_need_gradient(given.bias)):
        return "rows"
    return "sums" if dynamo_is_tracing() else "chunk"  # whose size depends on the batch's


class LinearLogProbs(BuiltinOp):
    takes_none = True

    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        results, saved = _run(args, _what_to_save(args))
        return results, (*args[:_SHARED], *saved)


def _gradients(ctx: Context, dlog_probs: Any, *others: Any) -> Any:
    args, (saved, rows, kept) = ctx.saved[:_SHARED], ctx.saved[_SHARED:]
    dentropy = others[0] if "entropy" in args[-1] else None
    if needs_formula(dlog_probs, dentropy):
        incoming = [dlog_probs, dentropy]
        return vjp(lambda *x: [*map(_formula(*x).get, _RESULTS[:2])], args, incoming)
    prepared = (rows, kept) if dentropy is None else (None, None)
    wanted = tuple(ctx.needs_grad[:3]), budget_for(*args[:2])
    return _backward(*args, saved, *prepared, dlog_probs, dentropy, *wanted, None, None, None)


_differentiable = LinearLogProbs(NAME, lambda *args: _run(args)[0], _gradients)
