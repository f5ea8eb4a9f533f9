"""The divergence's plan: two products for the logits, one or two passes, and two for the gradients.

The logits stay in float32, since a student near its teacher has a gradient that is smaller than
their rounding to 16 bits. Those take four times the room of their gradient, so a chunk makes its
gradient in parts, and then adds to the weight's only once.
"""

import math
from typing import Any, NamedTuple

from ...arrays.library import library_of
from ...arrays.plan import Array, Kind, Layout, Plan
from ...arrays.routine import Routine
from ...fusion import functions
from ...fusion.functions import exp, log, maximum, where
from ...spec.dtypes import ELEMENTS
from ..rows import loss as cross_entropy
from . import gemms, heads, tokens
from .heads import logits_of, through_cap
from .products import Epilogue, Product, column, record_pass
from .terms import IGNORED, Gradient

NAME = "linear_divergence"
RESULTS = ("loss", "entropy", "unit", "dx", "dlinear_weight", "dbias")

_LOWEST = -1e30  # stands for a logit of -inf, so that differences are no NaN
_TRUSTED_SUMS = 2.0**-80, 2.0**120  # of exponentials with no shift
_FLOAT16_BOOST = 32  # a gradient is about a probability, times up to a difference of logits


class Request(NamedTuple):
    """The gradients are float32, and still to be multiplied by `unit`."""

    x: Any
    linear_weight: Any
    bias: Any
    teacher_x: Any
    teacher_weight: Any
    teacher_bias: Any
    mask: Any
    scale: Any
    cap: Any
    teacher_scale: Any
    teacher_cap: Any
    kind: str  # "forward", "reverse" or "mixed"
    beta: Any
    complement: Any  # 1 - beta
    reduction: Any
    cast: str | None  # the dtype of autocast
    with_entropy: bool
    dloss: Any  # of each token, if the results are not reduced
    wanted: tuple[bool, ...]  # the gradients of x, linear_weight and bias
    budget: tuple[int]
    loss: Any
    entropy: Any
    unit: Any
    dx: Any
    dlinear_weight: Any
    dbias: Any


class _Chunk(NamedTuple):
    """Or a part of one. The rows that count come first."""

    x: Any
    teacher_x: Any
    target: Any  # 0 where a row counts, and else IGNORED
    dloss: Any
    losses: Any
    entropies: Any
    dx: Any
    gradient: Any  # a part's rows of it
    is_first: bool  # then it clears the next two, and else it adds to them
    dlinear_weight: Any
    dbias: Any
    uses_own_gemm: bool
    parts: tuple[int]  # their rows, in a tuple since a plan never sees the value of an int
    linear_weight: Any
    bias: Any
    teacher_weight: Any
    teacher_bias: Any
    scale: Any
    cap: Any
    teacher_scale: Any
    teacher_cap: Any
    kind: str
    beta: Any
    complement: Any


_BY_TOKEN = _Chunk._fields[: _Chunk._fields.index("is_first")]
_OPTIONS = ("bias", "teacher_bias", *_Chunk._fields[_Chunk._fields.index("scale") :])


# The mathematics. p is the student's probability, and q the teacher's.


def _logits(product: Any, scale: Any, bias: Any = None, cap: Any = None) -> dict[str, Any]:
    logits = logits_of(product, bias, scale, cap)
    return {"stored": logits, "total": exp(logits).sum(-1)}


class _Pair:
    """The inputs of a pass. Logits that come with no maximum are log-probabilities already."""

    def __init__(self, **inputs: Any) -> None:
        self.inputs = inputs
        self.log_p, self.log_q = self._log_probs(""), self._log_probs("teacher_")
        self.p, self.q, self.gap = exp(self.log_p), exp(self.log_q), self.log_q - self.log_p

    def _log_probs(self, side: str) -> Any:
        found, row_max = self.inputs[f"{side}logits"], self.inputs.get(f"{side}row_max")
        found = found if row_max is None else found - row_max - self.inputs[f"{side}log_total"]
        return maximum(found, _LOWEST)

    def results(self, terms: Any, gradient: Any = None, ratio: Any = None) -> dict[str, Any]:
        """With a `ratio`, the gradient is p times how far that is above its expectation."""
        inputs = self.inputs
        found = {"losses": terms.sum(-1), "entropies": (-self.p * self.log_p).sum(-1)}
        if "counts" in inputs:
            found["losses"] = where(inputs["counts"], terms, 0).sum(-1)
        if ratio is not None:
            found["expected"] = (self.p * ratio).sum(-1)
            gradient = self.p * (ratio - inputs.get("expected", 0))
        if "dloss" in inputs:
            gradient = through_cap(gradient * inputs["dloss"], inputs["logits"], inputs.get("cap"))
            found["stored"] = where(inputs["dloss"] == 0, 0, gradient)
        return found


# p - q sums to 0. It cancels what rounding the two totals adds, which would outweigh a small loss.


def _forward(**inputs: Any) -> dict[str, Any]:
    x = _Pair(**inputs)
    return x.results(x.q * x.gap + (x.p - x.q), gradient=x.p - x.q)


def _reverse(**inputs: Any) -> dict[str, Any]:
    x = _Pair(**inputs)
    return x.results((x.q - x.p) - x.p * x.gap, ratio=-x.gap)


def _mixed(beta: Any, complement: Any, **inputs: Any) -> dict[str, Any]:
    """Its gradient lacks a factor of `beta * complement`, and so is not tiny near the ends."""
    x = _Pair(**inputs)
    smaller, above = exp(-functions.abs(x.gap)), maximum(x.gap, 0)
    # The logarithm of the mixture, over the larger of p and q.
    share = log(where(x.gap > 0, beta + complement * smaller, complement + beta * smaller))
    of_student, of_teacher = -above - share, x.gap - above - share
    terms = beta * (x.q * of_teacher) + complement * (x.p * of_student)
    return x.results(terms, ratio=of_student * (1 / beta))


_EPILOGUES: dict[str, Epilogue] = {"forward": _forward, "reverse": _reverse, "mixed": _mixed}


# A part


def _doubts(target: Any, total: Any) -> list[Any]:
    is_trusted = (total > _TRUSTED_SUMS[0]) & (total < _TRUSTED_SUMS[1])
    return [library_of([target]).masked(target, ~is_trusted, IGNORED)]


def _normaliser(target: Any, saved: Any, total: Any) -> list[Any]:
    if total is None:
        return [saved[:, 0], saved[:, 1]]
    is_trusted = target == IGNORED
    return [where(is_trusted, 0, saved[:, 0]), where(is_trusted, log(total), saved[:, 1])]


def _record_side(
    plan: Plan, part: _Chunk, side: str, x: Array, weight: Array, limit: Array
) -> dict[str, Any]:
    """Our GEMM also sums the exponentials. The loss's kernel reads only rows where that failed."""
    is_own, target = part.uses_own_gemm, part.target
    logits = gemms.room_for_logits(plan, x.shape[0], weight.shape[0], "float32")
    product = Product(
        plan, x, plan.transpose(weight), gemms.LOGITS_CONFIG if is_own else None, limit
    )
    inputs = {name: getattr(part, side + name) for name in ("bias", "scale", "cap")}
    total = product.record(_logits, inputs, ["total"] * is_own, logits).get("total")
    if total:
        [target] = plan.compute(_doubts, (target, total), Layout(target.shape, target.dtype))
    options = IGNORED, "none", None, 0.0, None, False
    _, saved, _ = plan.call(cross_entropy.saving_forward, logits, target, None, *options)
    vectors = plan.compute(
        _normaliser, (target, saved, total), *[Layout(target.shape, "float32")] * 2
    )
    row_max, log_total = (column(plan, vector) for vector in vectors)
    return {f"{side}logits": logits, f"{side}row_max": row_max, f"{side}log_total": log_total}


def _mixture(request: Any) -> dict[str, Any]:
    is_mixed = request.kind == "mixed"
    return {"beta": request.beta, "complement": request.complement} if is_mixed else {}


def _record_part(plan: Plan, part: _Chunk) -> None:
    limit = tokens.record_limit(plan, part.target, part.is_first)
    inputs = _record_side(plan, part, "", part.x, part.linear_weight, limit)
    inputs |= _record_side(plan, part, "teacher_", part.teacher_x, part.teacher_weight, limit)
    inputs |= _mixture(part) | {"cap": part.cap, "dloss": column(plan, part.dloss)}
    epilogue, rows = _EPILOGUES[part.kind], None if part.uses_own_gemm else limit
    sums = {"losses": part.losses} | ({"entropies": part.entropies} if part.entropies else {})
    if part.gradient and part.kind != "forward":
        expected = record_pass(plan, epilogue, inputs, sums | {"expected": None}, limit=rows)
        inputs, sums = inputs | {"expected": column(plan, expected["expected"])}, {}
    record_pass(plan, epilogue, inputs, sums, part.gradient, rows)


def _cut(plan: Plan, chunk: _Chunk, rows: int) -> list[_Chunk]:
    def piece(start: int) -> _Chunk:
        arrays = {name: getattr(chunk, name) for name in _BY_TOKEN}.items()
        own: Any = {name: x and plan.view(x, slice(start, start + rows)) for name, x in arrays}
        return chunk._replace(**own, is_first=chunk.is_first and not start)

    return [*map(piece, range(0, chunk.x.shape[0], rows))]


def _record_chunk(plan: Plan, chunk: _Chunk) -> None:
    x, classes = chunk.x, chunk.linear_weight.shape[0]
    has_gradients = chunk.dx or chunk.dlinear_weight or chunk.dbias
    gradient = has_gradients and gemms.room_for_logits(plan, x.shape[0], classes, x.dtype)
    for part in _cut(plan, chunk._replace(gradient=gradient), *chunk.parts):
        plan.call(_part, *part._replace(dx=None, dlinear_weight=None, dbias=None))
    if gradient:
        limit = tokens.record_limit(plan, chunk.target, chunk.is_first)
        gemms.record_gradients(plan, chunk, Gradient(gradient), limit)


_part, _chunk = (
    Routine(NAME, _Chunk, lambda _: {}, record, results=(), also_written=written)
    for record, written in (
        (_record_part, ("losses", "entropies", "gradient")),
        (_record_chunk, ("losses", "entropies", "dx", "dlinear_weight", "dbias")),
    )
)


# The whole


def _sort(request: Request, rows: int, dtypes: Any, teacher_dtypes: Any) -> list[Any]:
    library, count = library_of([request.x]), math.prod(request.x.shape[:-1])
    mask = library.zeros((count,), request.x) + 1 if request.mask is None else request.mask
    order = tokens.Order(counts := mask.reshape(-1) != 0, rows)
    dloss = library.cast(order.is_filled, "float32")
    target = library.cast(dloss - 1, "int32")
    dloss = dloss if request.dloss is None else order.sorted(request.dloss.reshape(-1))
    factor = request.beta * request.complement if request.kind == "mixed" else 1
    unit = library.like(factor * heads.slope(request.scale, request.cap), dloss, "float32")
    if dtypes[-1] == "float16":
        boost = _FLOAT16_BOOST / where((largest := abs(dloss).max()) > 1e-30, largest, 1)
        dloss, unit = dloss * boost, unit / boost
    unit = unit / order.count.clip(1) if request.reduction == "mean" else unit
    x = heads.cast(order.rows(request.x), *dtypes)
    teacher_x = heads.cast(order.rows(request.teacher_x), *teacher_dtypes)
    return [*x, *teacher_x, target, dloss, order.places(), counts, unit]


def _restore(request: Request, places: Any, counts: Any, *results: Any) -> list[Any]:
    shape, (*by_token, dbias) = tuple(request.x.shape), results
    loss, entropy, dx = (x if x is None else tokens.unsorted(x, places, counts) for x in by_token)
    assert loss is not None
    loss = loss.reshape(shape[:-1]) if request.reduction == "none" else loss.sum()
    return [
        loss / library_of([loss]).cast(counts.sum(), "float32")
        if request.reduction == "mean"
        else loss,
        None if entropy is None else entropy.reshape(shape[:-1]),
        None if dx is None else dx.reshape(shape),
        None if dbias is None else dbias[:, 0],
    ]


def _record_sorted(plan: Plan, request: Request) -> None:
    count, (classes, width) = tokens.count_of(request.x), request.linear_weight.shape
    sides, on_gpu = (request.x, request.teacher_x), heads.is_on_gpu(plan.device)
    dtypes = [heads.operand_dtypes(plan.device, request.cast or x.dtype) for x in sides]
    is_own = all(heads.uses_own_gemm(plan.device, plan.kind, each[0]) for each in dtypes)
    rows = tokens.chunk_rows(
        count, on_gpu, request.budget[0] // (ELEMENTS[dtypes[0][-1]].size * classes)
    )
    # Two sides' logits, and the framework's sums for each.
    part_rows = tokens.chunk_rows(
        rows, on_gpu, request.budget[0] // ((8 if is_own else 16) * classes)
    )
    padded = count + -count % rows

    def floats(*shape: int) -> Array:
        return plan.allocate(Layout(shape, "float32"))

    *by_token, places, counts, _ = plan.compute(
        _sort,
        (request, padded, *dtypes),
        *(Layout((padded, x.shape[-1]), each[-1]) for x, each in zip(sides, dtypes, strict=True)),
        *(Layout((padded,), dtype) for dtype in ("int32", "float32")),
        *(Layout((count,), dtype) for dtype in ("int64", "bool")),
        request.unit,
    )
    results = (
        floats(padded),
        request.entropy and floats(padded),
        request.dx and floats(padded, width),
    )
    arrays: Any = dict(zip(_BY_TOKEN, (*by_token, *results, None), strict=True))
    whole = _Chunk(
        **arrays,
        is_first=True,
        dlinear_weight=request.dlinear_weight,
        dbias=request.dbias and floats(classes, gemms.BIAS_COLUMNS),
        uses_own_gemm=is_own,
        parts=(part_rows,),
        linear_weight=heads.operand(plan, request.linear_weight, dtypes[0]),
        teacher_weight=heads.operand(plan, request.teacher_weight, dtypes[1]),
        **{name: getattr(request, name) for name in _OPTIONS},
    )
    for chunk in _cut(plan, whole, rows):
        plan.call(_chunk, *chunk)
    given = request, places, counts, *results, whole.dbias
    plan.compute(_restore, given, request.loss, request.entropy, request.dx, request.dbias)


def _totals(losses: Any, counts: Any = None) -> dict[str, Any]:
    ones = where(losses, 1, 1)  # a sum has to be of the first input
    ones = ones if counts is None else where(counts, ones, 0)
    return {"total": losses.sum(-1), "count": ones.sum(-1)}


def _quotient(total: Any, count: Any) -> dict[str, Any]:
    return {"stored": total / count}


def _record_unsorted(plan: Plan, request: Request) -> None:
    """`linear` and `log_softmax` in turn, for arrays that have no framework to sort them."""
    count, classes = tokens.count_of(request.x), request.linear_weight.shape[0]
    reduces, step = request.reduction != "none", tokens.UNSORTED_ROWS
    losses = (
        plan.allocate(Layout((count,), "float32")) if reduces else plan.reshape(request.loss, count)
    )
    mask = request.mask and plan.reshape(request.mask, count)
    sides = {}
    for side, (x, weight, bias) in (("", request[:3]), ("teacher_", request[3:6])):
        head = plan.reshape(x, count, x.shape[-1]), gemms.converted(plan, weight, x.dtype), bias
        sides[side] = head, plan.allocate(Layout((min(count, step), classes), "float32"))
    for start in range(0, count, step):
        rows, inputs = slice(start, min(start + step, count)), {}
        for side, ((x, *rest), buffer) in sides.items():
            logits = inputs[f"{side}logits"] = plan.view(buffer, slice(rows.stop - start))
            scale, cap = (getattr(request, side + name) for name in ("scale", "cap"))
            heads.record_log_softmax(plan, (plan.view(x, rows), *rest), scale, cap, logits)
        given = inputs | _mixture(request) | {"counts": mask and plan.view(mask, rows, None)}
        record_pass(plan, _EPILOGUES[request.kind], given, {"losses": plan.view(losses, rows)})
    if reduces:
        row = {"losses": plan.view(losses, None), "counts": mask}
        total, counted = record_pass(plan, _totals, row, ["total", "count"]).values()
        divisor = column(plan, counted) if request.reduction == "mean" else 1.0
        given = {"total": column(plan, total), "count": divisor}
        record_pass(plan, _quotient, given, stored=plan.reshape(request.loss, 1, 1))


def record(plan: Plan, request: Request) -> None:
    if plan.kind is Kind.BARE:
        _record_unsorted(plan, request)
    elif tokens.count_of(request.x):
        _record_sorted(plan, request)
    else:
        for result in filter(None, (getattr(request, name) for name in RESULTS)):
            is_mean = result is request.loss and request.reduction == "mean"
            tokens.record_fill(plan, request.x, result, math.nan if is_mean else 0)
