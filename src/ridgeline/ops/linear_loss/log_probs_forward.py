"""The log-probabilities' forward: one product, whose epilogue sums each row's exponentials.

The target's term stays out of the sums, so a probability near 1 keeps its digits. In our GEMM the
shift in the exponent is the target's logit, as `exponentials.py` explains.
"""

import math
from typing import Any, NamedTuple

from ...arrays.library import library_of
from ...arrays.plan import Array, Kind, Layout, Plan
from ...arrays.routine import Routine
from ...fusion.functions import exp, maximum, where
from ...spec.dtypes import ELEMENTS, dtype_name
from ...system import cuda
from ...system.targets import check_supported
from ..rows import loss as cross_entropy
from ..rows.bounds import record_check
from . import gemms, heads, tokens
from .heads import HUGE, logits_of, through_cap
from .products import Product, column, record_pass
from .terms import IGNORED

NAME = "linear_log_probs"
# Each with the sums that it needs. The last two are `logits.mean()` and `log(sum(probability**2))`.
_SUMS_OF = {
    "entropy": ("weighted",),
    "is_top1": ("earlier",),
    "mean_logits": ("mean",),
    "log_sum_sq_probs": ("squares",),
}
STATISTICS = tuple(_SUMS_OF)
SAVED_FLOATS = 5  # see `Saved`
UNDERFLOW = -200  # an exponent that gives 0, and is no -inf to multiply that by

_LARGEST_SUM = 2.0**60  # a loss of 41. Its square is finite
_EXACT_FLOATS = 2**24


class Forward(NamedTuple):
    x: Any
    linear_weight: Any
    bias: Any
    target: Any
    ignore_index: Any
    scale: Any
    cap: Any
    cast: str | None  # the dtype of autocast
    statistics: tuple[str, ...]
    saves: str | None  # "sums"; or those and "rows" or a "chunk"
    budget: tuple[int]
    log_probs: Any
    entropy: Any
    is_top1: Any
    mean_logits: Any
    log_sum_sq_probs: Any
    saved: Any
    weighted_rows: Any  # the weight's rows but the target's, each times its exponential
    kept: Any  # the first chunk's exponentials


class Saved(NamedTuple):
    """Of each token. The probabilities are `exp(logits - shift) / total`."""

    shift: Any
    total: Any
    others: Any  # that total, less the target's term
    logit: Any  # the target's
    mean: Any  # the expectation of `logits - shift`


class _Chunk(NamedTuple):
    x: Any
    target: Any  # one that is out of range equals the number of classes
    sums: Any  # the target's logit, the shift, and those of `_names`
    weighted_rows: Any
    stored: Any
    is_first: bool
    linear_weight: Any
    bias: Any
    columns: Any
    scale: Any
    cap: Any
    statistics: tuple[str, ...]
    uses_own_gemm: bool


def _names(statistics: tuple[str, ...]) -> list[str]:
    return ["others", "rival", *(name for x in statistics for name in _SUMS_OF[x])]


def _sums(
    product: Any,
    target: Any,
    columns: Any,
    scale: Any,
    lowest: Any,
    shift: Any = 0,
    bias: Any = None,
    cap: Any = None,
) -> dict[str, Any]:
    logits, is_target = logits_of(product, bias, scale, cap), columns == target
    rivals = where(is_target, lowest, logits)
    other, exponent = exp(rivals - shift), logits - shift
    exponent = exponent if bias is None else maximum(exponent, UNDERFLOW)
    return {
        "stored": through_cap(other, logits, cap),
        "others": other.sum(-1),
        "rival": rivals.max(-1),
        "weighted": (other * exponent).sum(-1),
        "earlier": where(columns < target, logits, lowest).max(-1),
        "mean": logits.mean(-1),
        "squares": (other * other).sum(-1),
        "logit": where(is_target, logits, lowest).max(-1),
    }


def target_rows(weight: Any, target: Any) -> list[Any]:
    library = library_of([weight])
    return [library.take(weight, library.cast(target.clip(0, len(weight) - 1), "int32"))]


def _first_shift(chunk: _Chunk, product: Any) -> list[Any]:
    bias = None if chunk.bias is None else target_rows(chunk.bias, chunk.target)[0]
    logit = logits_of(product, bias, chunk.scale, chunk.cap)
    return [logit, library_of([logit]).masked(logit.clip(-HUGE), chunk.target >= 0, HUGE)]


def _retry(target: Any, limit: Any, shift: Any, others: Any, rival: Any) -> list[Any]:
    overflows = (target >= 0) & (others > _LARGEST_SUM)
    return [overflows, where(overflows, rival, shift), limit * overflows.any()]


def _stacked(*vectors: Any) -> list[Any]:
    return [library_of(vectors).module.stack(vectors, 1)]


def _merged(overflows: Any, *vectors: Any) -> list[Any]:
    again, first = vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :]
    return [where(overflows[:, None], *_stacked(*again), *_stacked(*first))]


def _dot(x: Any, rows: Any) -> dict[str, Any]:
    return {"product": (x * rows).sum(-1)}


def _record_chunk(plan: Plan, chunk: _Chunk) -> None:
    x, weight, floats = chunk.x, chunk.linear_weight, Layout(chunk.target.shape, "float32")
    limit, is_own = tokens.record_limit(plan, chunk.target, chunk.is_first), chunk.uses_own_gemm
    config = gemms.LOGITS_CONFIG if is_own else None
    product, names = (
        Product(plan, x, plan.transpose(weight), config, limit),
        _names(chunk.statistics),
    )
    inputs = {name: getattr(chunk, name) for name in ("columns", "bias", "scale", "cap")}
    inputs |= {"target": column(plan, chunk.target), "lowest": -math.inf}

    def sums(shift: Array, limit: Array) -> list[Array]:
        given = inputs | {"shift": column(plan, shift)}
        found = product.record(_sums, given, names, chunk.stored, limit)
        return [found[name] for name in names]

    if is_own:
        [rows] = plan.compute(target_rows, (weight, chunk.target), Layout(x.shape, x.dtype))
        [dot] = record_pass(plan, _dot, {"x": x, "rows": rows}, ["product"]).values()
        logit, guess = plan.compute(_first_shift, (chunk, dot), floats, floats)
        first, layouts = sums(guess, limit), (floats._replace(dtype="bool"), floats)
        given = chunk.target, limit, guess, *first[:2]
        overflows, shift, redone = plan.compute(_retry, given, *layouts, Layout((), "int32"))
        again = sums(shift, redone)
        plan.compute(_merged, (overflows, logit, shift, *again, logit, shift, *first), chunk.sums)
    else:
        logit, rival = product.record(_sums, inputs, ["logit", "rival"]).values()
        [shift] = plan.compute(lambda a, b: [maximum(a, b)], (logit, rival), floats)
        plan.compute(_stacked, (logit, shift, *sums(shift, limit)), chunk.sums)
    if chunk.weighted_rows:
        config = gemms.config_for_input(plan, x) if is_own else None
        gemms.record_product(plan, chunk.stored, weight, None, chunk.weighted_rows, config, limit)


_chunk = Routine(
    NAME,
    _Chunk,
    lambda _: {},
    _record_chunk,
    results=(),
    also_written=("sums", "weighted_rows", "stored"),
)


def class_dtype(classes: int) -> str:
    """An epilogue compares floats faster than integers."""
    return "float32" if classes < _EXACT_FLOATS else "int32"


def sorted_tokens(args: Any, rows: int, dtypes: tuple[str, ...]) -> tuple[Any, ...]:
    """The order and which tokens count; then x, the targets and the classes' numbers."""
    library, given, classes = library_of([args.x]), args.target.reshape(-1), len(args.linear_weight)
    counts = tokens.is_counted(given, args.ignore_index)
    order, dtype = tokens.Order(counts, rows), class_dtype(classes)
    target = order.sorted(where((given >= 0) & (given < classes), given, classes), IGNORED)
    numbers = [library.cast(x, dtype) for x in (target, library.arange(classes, given))]
    return order, counts, *heads.cast(order.rows(args.x), *dtypes), *numbers


def sorted_layouts(args: Any, rows: int, dtypes: tuple[str, ...]) -> list[Layout]:
    """Of the tokens' places, and of all but the order that `sorted_tokens` gives."""
    count, (classes, width) = tokens.count_of(args.x), args.linear_weight.shape
    numbers = [Layout((extent,), class_dtype(classes)) for extent in (rows, classes)]
    by_token = Layout((count,), "int64"), Layout((count,), "bool")
    return [*by_token, Layout((rows, width), dtypes[-1]), *numbers]


def _sort(args: Forward, rows: int, dtypes: tuple[str, ...]) -> list[Any]:
    order, *rest = sorted_tokens(args, rows, dtypes)
    return [order.places(), *rest]


def _finish(args: Forward, places: Any, counts: Any, sums: Any, rows: Any) -> list[Any]:
    library, shape, target = library_of([sums]), args.target.shape, args.target.reshape(-1)
    module, is_class = library.module, (target >= 0) & (target < len(args.linear_weight))
    sums = library.masked(library.take(sums, places), is_class, float("nan"))
    logit, shift, *rest = (sums[:, at] for at in range(sums.shape[1]))
    named, exponent = dict(zip(_names(args.statistics), rest, strict=True)), logit - shift
    total_less_one = named["others"] + module.expm1(exponent)
    total, log_total = 1 + total_less_one, module.log1p(total_less_one)
    results, mean = {"log_probs": exponent - log_total}, total
    if "weighted" in named:
        mean = (named["weighted"] + exp(exponent) * exponent.clip(UNDERFLOW)) / total
        results["entropy"] = log_total - mean
    if "earlier" in named:  # as in argmax, the first of several maxima wins
        is_top1 = (named["rival"] <= logit) & (named["earlier"] < logit)
        results["is_top1"] = library.cast(is_top1, "float32")
    if "mean" in named:
        results["mean_logits"] = named["mean"]
    if "squares" in named:
        squares = named["squares"] + exp(2 * exponent)
        results["log_sum_sq_probs"] = module.log(squares) - 2 * log_total
    found = {name: library.masked(x, counts).reshape(shape) for name, x in results.items()}
    saved = Saved(shift, total, named["others"], logit, mean)
    return [
        *map(found.get, ("log_probs", *STATISTICS)),
        _stacked(*saved)[0].reshape(*shape, SAVED_FLOATS) if args.saves else None,
        None if rows is None else library.take(rows, places).reshape(args.x.shape),
    ]


def bytes_of_logit(dtype: str, is_own: bool) -> int:
    """The framework's GEMM leaves its float32 sums too."""
    return ELEMENTS[dtype_name(dtype)].size + 4 * (not is_own)


def _chunk_rows(args: Any) -> int:
    dtype, device = args.cast or args.x.dtype, args.x.device
    size = bytes_of_logit(dtype, heads.uses_own_gemm(device, args.x.kind, dtype))
    room = args.budget[0] // (size * args.linear_weight.shape[0])
    return tokens.chunk_rows(tokens.count_of(args.x), heads.is_on_gpu(device), room)


def kept_layout(args: Any) -> Layout | None:
    """Only where it is one of several chunks, and a view of it costs no copy."""
    count, is_mutable = tokens.count_of(args.x), args.x.kind is Kind.MUTABLE
    if not (count and is_mutable and heads.is_on_gpu(args.x.device) and _chunk_rows(args) < count):
        return None
    return gemms.in_lines(_chunk_rows(args), args.linear_weight.shape[0], args.cast or args.x.dtype)


def _record_sorted(plan: Plan, args: Forward) -> None:
    count, (classes, width) = tokens.count_of(args.x), args.linear_weight.shape
    rows, dtype = _chunk_rows(args), args.cast or args.x.dtype
    padded, dtypes = count + -count % rows, heads.operand_dtypes(plan.device, dtype)
    layouts = sorted_layouts(args, padded, dtypes)
    places, counts, x, target, columns = plan.compute(_sort, (args, padded, dtypes), *layouts)
    sums = plan.allocate(Layout((padded, 2 + len(_names(args.statistics))), "float32"))
    weighted_rows = args.weighted_rows and plan.allocate(Layout((padded, width), "float32"))
    kept = args.kept and plan.view(args.kept, slice(None), slice(classes))
    scratch = weighted_rows and gemms.room_for_logits(plan, rows, classes, x.dtype)
    shared = {name: getattr(args, name) for name in ("bias", "scale", "cap", "statistics")}
    shared["linear_weight"] = heads.operand(plan, args.linear_weight, dtypes)
    shared["uses_own_gemm"] = heads.uses_own_gemm(plan.device, plan.kind, dtype)
    by_token = {"x": x, "target": target, "sums": sums, "weighted_rows": weighted_rows}
    for start in range(0, padded, rows):
        own = {name: a and plan.view(a, slice(start, start + rows)) for name, a in by_token.items()}
        stored = scratch or (None if start else kept)
        plan.call(_chunk, **shared, **own, columns=columns, stored=stored, is_first=not start)
    results: Any = args[Forward._fields.index("log_probs") : -1]
    plan.compute(_finish, (args, places, counts, sums, weighted_rows), *results)


def _entropy(log_probs: Any, target: Any, ignore_index: Any) -> dict[str, Any]:
    terms = exp(log_probs) * maximum(log_probs, UNDERFLOW)
    return {"entropy": where(target == ignore_index, 0, -terms).sum(-1)}


def _signed(values: Any, sign: Any, losses: Any) -> dict[str, Any]:
    """A target that is no class has made its loss NaN."""
    return {"stored": where(losses == losses, 0 + values * sign, losses)}


def _record_unsorted(plan: Plan, args: Forward) -> None:
    """`linear` and the row ops in turn, for arrays that have no framework to sort them."""
    count, (classes, width) = tokens.count_of(args.x), args.linear_weight.shape
    weight = gemms.converted(plan, args.linear_weight, args.x.dtype)
    buffer = plan.allocate(Layout((min(count, tokens.UNSORTED_ROWS), classes), "float32"))
    vectors = [a and plan.reshape(a, count) for a in (args.target, args.log_probs, args.entropy)]
    whole = plan.reshape(args.x, count, width), *vectors
    for start in range(0, count, tokens.UNSORTED_ROWS):
        rows = slice(start, start + tokens.UNSORTED_ROWS)
        x, target, log_probs, entropy = (a and plan.view(a, rows) for a in whole)
        logits = plan.view(buffer, slice(x.shape[0]))
        heads.record_log_softmax(plan, (x, weight, args.bias), args.scale, args.cap, logits)
        losses = plan.allocate(Layout(target.shape, "float32"))
        given = cross_entropy.Forward(
            logits, target, None, args.ignore_index, "none", None, 0.0, None
        )
        cross_entropy.record_rows(plan, given, losses)
        results = [(losses, -1.0, log_probs)]
        if entropy:
            inputs = {"log_probs": logits, "target": column(plan, target)}
            inputs |= {"ignore_index": args.ignore_index}
            results += [(record_pass(plan, _entropy, inputs, ["entropy"])["entropy"], 1.0, entropy)]
        for values, sign, result in results:
            inputs = {"values": column(plan, values), "losses": column(plan, losses)}
            record_pass(plan, _signed, inputs | {"sign": sign}, stored=column(plan, result))


def record(plan: Plan, args: Forward) -> None:
    if plan.device.type == "cpu":
        classes = args.linear_weight.shape[0]
        record_check(plan, f"{NAME}: target", args.target, classes, args.ignore_index)
    else:  # before the framework has multiplied anything
        check_supported(cuda.gpu(plan.device.ordinal).architecture)
    if plan.kind is Kind.BARE:
        _record_unsorted(plan, args)
    elif tokens.count_of(args.x):
        _record_sorted(plan, args)
