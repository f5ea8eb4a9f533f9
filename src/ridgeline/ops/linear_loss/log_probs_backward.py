"""The log-probabilities' backward, a block of classes at a time.

Each row's total is known by now, so a block needs no other. It sums over all tokens at once, and so
writes its rows of the weight's gradient in their own dtype, with no float32 copy of the whole.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from ...arrays.library import library_of
from ...arrays.plan import Array, Layout, Plan, dense_strides
from ...arrays.routine import Routine
from ...fusion.functions import exp, maximum, where
from ..matmul.planning.signature import K_LIMIT
from . import gemms, heads, tokens
from . import log_probs_forward as forward
from .heads import HUGE, logits_of, through_cap
from .log_probs_forward import NAME, SAVED_FLOATS, UNDERFLOW, Saved
from .products import Product, column, record_pass

GRADIENTS = ("dx", "dlinear_weight", "dbias")

GPU_CLASSES, CPU_CLASSES = 768, 64  # a block has a multiple of these; whole tiles, on a GPU
_GPU_BLOCKS, _CPU_BLOCKS = 2, 8  # at least; twice as many beside a chunk that the forward kept
_FLOAT16_LARGEST = 1024  # of the logits' gradient, whose other entries would otherwise underflow
_LARGE_ENTROPY = 16


class Backward(NamedTuple):
    x: Any
    linear_weight: Any
    bias: Any
    target: Any
    ignore_index: Any
    scale: Any
    cap: Any
    cast: str | None
    statistics: tuple[str, ...]
    saved: Any
    weighted_rows: Any
    kept: Any
    dlog_probs: Any
    dentropy: Any
    wanted: tuple[bool, ...]
    budget: tuple[int]
    dx: Any
    dlinear_weight: Any
    dbias: Any


class _Terms(NamedTuple):
    """A logit's gradient is `exp(d) * (factor + rise * d)`, where d is the logit less its shift."""

    shift: Any
    factor: Any
    rise: Any
    at_target: Any  # takes its place there


class _Block(NamedTuple):
    linear_weight: Any
    bias: Any
    columns: Any
    dlinear_weight: Any
    dbias: Any
    kept: Any
    x: Any
    target: Any
    limit: Any
    later_limit: Any  # of the rows after those that were kept
    unit: Any  # what the gradients are still to be multiplied by
    dx: Any
    scale: Any
    cap: Any
    uses_own_gemm: bool
    shift: Any
    factor: Any
    rise: Any
    at_target: Any


def with_kept_chunk(args: Backward) -> Backward:
    """For packs."""
    if not (layout := forward.kept_layout(args)):
        return args
    shape, slot = layout.shape, Backward._fields.index("kept")
    kept = replace(args.x, slot=slot, shape=shape, strides=dense_strides(shape), dtype=layout.dtype)
    return args._replace(kept=kept)


def _terms(args: Backward, counts: Any, is_narrow: bool = False) -> tuple[_Terms, Any]:
    """Those of each token, and their unit."""
    library, saved = library_of([args.saved]), args.saved.reshape(-1, SAVED_FLOATS)
    shift, total, others, logit, mean = Saved(*(saved[:, at] for at in range(SAVED_FLOATS)))
    dlog_probs, dentropy = (
        None if x is None else library.masked(x.reshape(-1), counts)
        for x in (args.dlog_probs, args.dentropy)
    )
    dlog_probs = library.zeros(shift.shape, shift) if dlog_probs is None else dlog_probs
    unit, inverse = library.like(heads.slope(args.scale, args.cap), shift, "float32"), 1 / total
    if is_narrow:
        largest = (
            abs(dlog_probs) + (0 if dentropy is None else _LARGE_ENTROPY * abs(dentropy))
        ).max()
        boost = _FLOAT16_LARGEST / where(largest > 1e-30, largest, 1)
        unit, inverse = unit / boost, inverse * boost
    factor, rise, at_target = -dlog_probs * inverse, None, dlog_probs * (others * inverse)
    if dentropy is not None:
        rise, exponent = -dentropy * inverse, (logit - shift).clip(UNDERFLOW)
        factor, at_target = (
            factor - rise * mean,
            at_target + rise * exp(exponent) * (exponent - mean),
        )
    return _Terms(shift, factor, rise, through_cap(at_target, logit, args.cap)), unit


# With a frozen head


def _row_terms(args: Backward, dtype: str) -> list[Any]:
    target = args.target.reshape(-1)
    counts = tokens.is_counted(target, args.ignore_index)
    terms, unit = _terms(args, counts)
    rows = heads.cast(*forward.target_rows(args.linear_weight, target), dtype)
    return [*rows, counts, terms.factor * unit, terms.at_target * unit]


def _completed(weighted: Any, rows: Any, counts: Any, factor: Any, at_target: Any) -> Any:
    return {"stored": where(counts, weighted * factor + rows * at_target, 0)}


def _record_frozen(plan: Plan, args: Backward) -> None:
    shape, dtype = (tokens.count_of(args.x), args.x.shape[-1]), args.cast or args.x.dtype
    vectors = [Layout(shape[:1], name) for name in ("bool", "float32", "float32")]
    rows, *terms = plan.compute(_row_terms, (args, dtype), Layout(shape, dtype), *vectors)
    inputs = {"weighted": plan.reshape(args.weighted_rows, *shape), "rows": rows}
    inputs |= zip(("counts", "factor", "at_target"), (column(plan, x) for x in terms), strict=True)
    record_pass(plan, _completed, inputs, stored=plan.reshape(args.dx, *shape))


# With the logits made again


def _gradient(
    product: Any,
    target: Any,
    columns: Any,
    scale: Any,
    shift: Any,
    factor: Any,
    at_target: Any,
    rise: Any = None,
    bias: Any = None,
    cap: Any = None,
) -> dict[str, Any]:
    logits = logits_of(product, bias, scale, cap)
    exponent = logits - shift
    factor = factor if rise is None else factor + rise * maximum(exponent, UNDERFLOW)
    other = through_cap(exp(exponent) * factor, logits, cap)
    return {"stored": where(columns == target, at_target, other)}


def _kept_gradient(kept: Any, target: Any, columns: Any, factor: Any, at_target: Any) -> Any:
    return {"stored": where(columns == target, at_target, kept * factor)}


def _in_units(product: Any, unit: Any) -> dict[str, Any]:
    return {"stored": product * unit}


def _record_gradient(plan: Plan, block: _Block, gradient: Array) -> None:
    kept_rows = block.kept.shape[0] if block.kept else 0

    def inputs(rows: slice, *names: str) -> dict[str, Any]:
        vectors = {name: getattr(block, name) for name in ("target", "factor", "at_target", *names)}
        found = {name: x and plan.view(x, rows, None) for name, x in vectors.items()}
        return found | {"columns": block.columns}

    if block.kept:
        given = {"kept": block.kept} | inputs(slice(kept_rows))
        record_pass(plan, _kept_gradient, given, stored=plan.view(gradient, slice(kept_rows)))
    later, config = slice(kept_rows, None), gemms.LOGITS_CONFIG if block.uses_own_gemm else None
    x, weight = plan.view(block.x, later), plan.transpose(block.linear_weight)
    given = inputs(later, "shift", "rise") | {"bias": block.bias, "scale": block.scale}
    product = Product(plan, x, weight, config, block.later_limit)
    product.record(_gradient, given | {"cap": block.cap}, stored=plan.view(gradient, later))


def _record_block(plan: Plan, block: _Block) -> None:
    x, weight, is_own = block.x, block.linear_weight, block.uses_own_gemm
    gradient = gemms.room_for_logits(plan, x.shape[0], weight.shape[0], x.dtype)
    _record_gradient(plan, block, gradient)
    if block.dx:
        config = gemms.config_for_input(plan, x) if is_own else None
        gemms.record_product(plan, gradient, weight, block.dx, block.dx, config, block.limit)
    # The bias's gradient is that of a weight whose inputs are ones.
    ones = block.dbias and tokens.record_fill(
        plan, x, Layout((x.shape[0], gemms.BIAS_COLUMNS), x.dtype), 1
    )
    for right, result in ((x, block.dlinear_weight), (ones, block.dbias)):
        if result:
            config = gemms.WEIGHT_CONFIG if is_own else None
            product = Product(plan, plan.transpose(gradient), right, config, block.limit, K_LIMIT)
            product.record(_in_units, {"unit": block.unit}, stored=result)


_block = Routine(
    f"{NAME}_backward", _Block, lambda _: {}, _record_block, results=(), also_written=GRADIENTS
)


def _sort(args: Backward, rows: int, dtypes: tuple[str, ...]) -> list[Any]:
    order, counts, *rest = forward.sorted_tokens(args, rows, dtypes)
    terms, unit = _terms(args, counts, dtypes[-1] == "float16")
    moved = [None if x is None else order.sorted(x) for x in terms[1:]]
    count = order.count.clip(1)  # since a GEMM with no K would write nothing
    later = (count - (0 if args.kept is None else len(args.kept))).clip(0)
    limits = [library_of([count]).cast(x, "int32") for x in (count, later)]
    return [order.places(), counts, *rest, *limits, unit, order.sorted(terms.shift, HUGE), *moved]


def _restore(args: Backward, places: Any, counts: Any, unit: Any, dx: Any, dbias: Any) -> list[Any]:
    if dx is not None:
        dx = library_of([dx]).scaled(dx, unit, heads.dtype_of(args.x))
        dx = tokens.unsorted(dx, places, counts).reshape(args.x.shape)
    return [dx, None if dbias is None else heads.cast(dbias[:, 0], heads.dtype_of(args.bias))[0]]


def _block_width(classes: int, room: int, on_gpu: bool, has_kept: bool) -> int:
    multiple, fewest = (GPU_CLASSES, _GPU_BLOCKS) if on_gpu else (CPU_CLASSES, _CPU_BLOCKS)
    count = max(fewest * (1 + has_kept), -(-classes // max(multiple, room)))
    return -(-classes // (count * multiple)) * multiple


def _record_blocks(plan: Plan, args: Backward) -> None:
    count, (classes, width) = tokens.count_of(args.x), args.linear_weight.shape
    dtype, on_gpu = args.cast or args.x.dtype, heads.is_on_gpu(plan.device)
    rows = count + -count % tokens.row_multiple(on_gpu)
    dtypes, floats = heads.operand_dtypes(plan.device, dtype), Layout((rows,), "float32")
    scalars = [Layout((), name) for name in ("int32", "int32", "float32")]
    layouts = *scalars, *_Terms(floats, floats, args.dentropy and floats, floats)
    places, counts, x, target, columns, *rest = plan.compute(
        _sort, (args, rows, dtypes), *forward.sorted_layouts(args, rows, dtypes), *layouts
    )
    shared = dict(zip(("limit", "later_limit", "unit", *_Terms._fields), rest, strict=True))
    is_own = heads.uses_own_gemm(plan.device, plan.kind, dtype)
    dx = args.dx and tokens.record_fill(plan, x, Layout((rows, width), "float32"))
    dbias = args.dbias and plan.allocate(Layout((classes, gemms.BIAS_COLUMNS), "float32"))
    shared |= {"x": x, "target": target, "dx": dx, "uses_own_gemm": is_own}
    by_class = {"linear_weight": heads.operand(plan, args.linear_weight, dtypes), "bias": args.bias}
    by_class |= {"columns": columns, "dlinear_weight": args.dlinear_weight, "dbias": dbias}
    room = args.budget[0] // 2 // (forward.bytes_of_logit(dtypes[-1], is_own) * rows)
    for start in range(0, classes, step := _block_width(classes, room, on_gpu, bool(args.kept))):
        part = slice(start, min(start + step, classes))
        own = {name: a and plan.view(a, part) for name, a in by_class.items()}
        kept = args.kept and plan.view(args.kept, slice(None), part)
        plan.call(_block, **shared, **own, kept=kept, scale=args.scale, cap=args.cap)
    plan.compute(_restore, (args, places, counts, shared["unit"], dx, dbias), args.dx, args.dbias)


def record(plan: Plan, args: Backward) -> None:
    if not tokens.count_of(args.x):
        for result in filter(None, (args.dlinear_weight, args.dbias)):
            tokens.record_fill(plan, args.x, result)
    elif args.weighted_rows:
        _record_frozen(plan, args)
    else:
        _record_blocks(plan, args)
