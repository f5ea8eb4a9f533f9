"""A chunk's three GEMMs: ours where that is tuned, and else the framework's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from ...arrays.library import library_of
from ...arrays.opaque import opaque
from ...arrays.plan import Array, Kind, Layout, Plan
from ...fusion.graph import Graph
from ...fusion.tracing import graph_of
from ...spec.dtypes import dtype_name
from ...system import cuda
from ..matmul.config import GemmConfig
from ..matmul.planning.signature import K_LIMIT, ROW_LIMIT
from ..matmul.routines.gemm import Options, gemm_of, run
from .target_rows import target_rows_kernel
from .terms import Chunk, Gradient

_LINE = 64  # elements; rows of logits start on a line of the cache, whatever the vocabulary
BIAS_COLUMNS = 8  # the fewest that TMA reads

# These are pinned, so that all batch sizes share a few kernels. The vocabulary supplies many
# waves of tiles to two of the GEMMs, and a long K to split to the third.
LOGITS_CONFIG = GemmConfig(kind="pingpong", tile_m=128, tile_n=192, cluster=(2, 1))
WEIGHT_CONFIG = GemmConfig(kind="pingpong", tile_m=192, tile_n=128, cluster=(1, 2), band=8)
_INPUT_CONFIG = GemmConfig(tile_m=256, tile_n=128, cluster=(1, 2), band=8, strip=2)
_MOST_SPLITS = 64
_SPLIT_COST, _COST_OF_EACH_SPLIT = 1.03, 0.003  # blocks that split K share no loads


@lru_cache(maxsize=1024)
def input_config(rows: int, width: int, multiprocessors: int) -> GemmConfig:
    """K is split where that fills the waves of SMs better."""
    down, across = -(-rows // _INPUT_CONFIG.tile_m), -(-width // _INPUT_CONFIG.tile_n)

    def cost(splits: int) -> float:
        tiles = down * (across if splits > 1 else across + across % 2)
        waves = -(-tiles * splits // multiprocessors) / splits
        return waves * (_SPLIT_COST + _COST_OF_EACH_SPLIT * splits if splits > 1 else 1)

    splits = min(range(1, _MOST_SPLITS + 1), key=cost)
    return (
        replace(_INPUT_CONFIG, cluster=(1, 1), strip=4, split_k=splits)
        if splits > 1
        else _INPUT_CONFIG
    )


_COMPLETED_ROWS = graph_of(
    lambda acc, _, factors, at_target, rows: [acc * factors + at_target * rows],
    1,
    [ROW_LIMIT, "factors", "at_target", "target_rows"],
)
_SCALED = graph_of(lambda total, factor: [total * factor], 0, ["total", "factor"])


def scaled(total: Any, factor: Any, dtype: str) -> Any:
    """In one pass, and with one rounding."""
    if getattr(total, "is_cpu", False):
        return library_of([total]).scaled(total, factor, dtype)
    return run(_SCALED, Options(out_dtype=dtype), tuple(total.shape), total, factor)[0]


@opaque
def _rounded(totals: Sequence[Any], factor: Any, dtypes: Sequence[str | None]) -> tuple[Any, ...]:
    pairs = zip(totals, dtypes, strict=True)
    return tuple([scaled(total, factor, dtype) for total, dtype in pairs if dtype])


def rounded(totals: Sequence[Any], factor: Any, dtypes: Sequence[str | None]) -> list[Any]:
    """The gradients from their float32 sums. Those with no dtype are None."""
    found = iter(_rounded(tuple(totals), factor, tuple(dtypes)))
    return [next(found) if dtype else None for dtype in dtypes]


def dtypes_of(args: Sequence[Any], wanted: Sequence[bool]) -> list[str | None]:
    return [dtype_name(x.dtype) if flag else None for x, flag in zip(args, wanted, strict=False)]


def converted(plan: Plan, x: Array, dtype: str) -> Any:
    routine = gemm_of(_SCALED, Options(out_dtype=dtype)).routine
    return x if x.dtype == dtype else plan.call(routine, x.shape, x, 1.0)


@cache
def _adding(*names: str) -> Graph:
    """The sums, plus each input that is no limit."""
    added = [at for at, name in enumerate(names) if name not in (ROW_LIMIT, K_LIMIT)]
    return graph_of(lambda acc, *inputs: [sum((inputs[at] for at in added), acc)], 1, names)


def _own(plan: Plan, options: Options, a: Array, b: Array, out: Array, inputs: Any) -> None:
    given = {name: array for name, array in inputs.items() if array}
    plan.call(gemm_of(_adding(*given), options).routine, a, b, *given.values(), out)


def _multiply(a: Any, b: Any, added: Any, out: Any, dtype: str, limits: str, limit: Any) -> Any:
    multiply = library_of([a]).addmm
    if limit is None:
        return [multiply(a, b, added, out, dtype)]
    if (count := int(limit)) and limits == K_LIMIT:
        multiply(a[:, :count], b[:count], added, out, dtype)
    elif count:
        rows = out[:count]
        multiply(a[:count], b, rows if added is out else added, rows, dtype)
    return [out]


def record_product(
    plan: Plan,
    a: Array,
    b: Array,
    added: Array | None,
    out: Array,
    config: GemmConfig | None,
    limit: Array | None,
    limits: str = ROW_LIMIT,
) -> None:
    """`a @ b + added`: by our GEMM with a config, and else by the framework's."""
    if config:
        options = Options(out_dtype=out.dtype, config=config)
        return _own(plan, options, a, b, out, {limits: limit, "added": added})
    stops = plan.device.type == "cpu" and plan.kind is Kind.MUTABLE  # elsewhere that is a wait
    plan.compute(_multiply, (a, b, added, out, out.dtype, limits, limit if stops else None), out)
    return None


def record_linear(plan: Plan, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    _own(plan, Options("linear", out.dtype), x, weight, out, {"bias": bias})


def in_lines(rows: int, classes: int, dtype: str) -> Layout:
    return Layout((rows, classes + -classes % _LINE), dtype)


def room_for_logits(plan: Plan, rows: int, classes: int, dtype: str) -> Array:
    if plan.kind is Kind.IMMUTABLE:  # where a view is a copy
        return plan.allocate(Layout((rows, classes), dtype))
    return plan.view(plan.allocate(in_lines(rows, classes, dtype)), slice(None), slice(classes))


def record_logits(plan: Plan, chunk: Chunk, limit: Array) -> Array:
    x, weight = chunk.x, chunk.linear_weight
    shape, config = (x.shape[0], weight.shape[0]), LOGITS_CONFIG if chunk.uses_own_gemm else None
    logits = (
        room_for_logits(plan, *shape, x.dtype) if config else plan.allocate(Layout(shape, x.dtype))
    )
    record_product(plan, x, plan.transpose(weight), chunk.bias, logits, config, limit)
    return logits


def config_for_input(plan: Plan, x: Array) -> GemmConfig:
    multiprocessors = (
        cuda.gpu(plan.device.ordinal).multiprocessors if plan.device.type == "cuda" else 1
    )
    return input_config(*x.shape, multiprocessors)


def _record_dx(plan: Plan, chunk: Any, gradient: Gradient, limit: Array) -> None:
    operands = gradient.stored, chunk.linear_weight
    config = config_for_input(plan, chunk.dx) if chunk.uses_own_gemm else None
    if gradient.apart:
        factors, at_target, target_rows = gradient.apart
        inputs = limit, factors, plan.view(at_target, slice(None), None), target_rows
        routine = gemm_of(_COMPLETED_ROWS, Options(out_dtype="float32", config=config)).routine
        plan.call(routine, *operands, *inputs, chunk.dx)
    else:
        record_product(plan, *operands, None, chunk.dx, config, limit)


def _scaled_rows(x: Any, factors: Any, dtype: str) -> list[Any]:
    return [library_of([x]).scaled(x, factors, dtype)]


def _record_dweight(
    plan: Plan, chunk: Any, gradient: Gradient, limit: Array, x: Array, total: Array
) -> None:
    left, right, apart = plan.transpose(gradient.stored), x, gradient.apart
    earlier = None if chunk.is_first else total
    if apart:
        [right] = plan.compute(_scaled_rows, (x, apart.factors, x.dtype), Layout(x.shape, x.dtype))
    config = WEIGHT_CONFIG if chunk.uses_own_gemm else None
    record_product(plan, left, right, earlier, total, config, limit, K_LIMIT)
    if apart:
        target_rows_kernel().code.record(plan, x, chunk.target, apart.at_target, total)


def _ones(x: Any, dtype: str) -> list[Any]:
    library = library_of([x])
    return [library.cast(library.zeros((len(x), BIAS_COLUMNS), x) + 1, dtype)]


def record_gradients(plan: Plan, chunk: Any, gradient: Gradient, limit: Array) -> None:
    """`chunk` has the fields of `Chunk` that concern the GEMMs."""
    x = chunk.x
    if chunk.dx:
        _record_dx(plan, chunk, gradient, limit)
    if chunk.dlinear_weight:
        _record_dweight(plan, chunk, gradient, limit, x, chunk.dlinear_weight)
    if chunk.dbias:  # it is the gradient of a weight whose inputs are ones
        [ones] = plan.compute(_ones, (x, x.dtype), Layout((x.shape[0], BIAS_COLUMNS), x.dtype))
        _record_dweight(plan, chunk, gradient, limit, ones, chunk.dbias)
