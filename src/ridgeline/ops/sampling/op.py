"""`rl.sample`."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ... import settings
from ...arrays.plan import Array, Inspect, Kind, Layout, Plan
from ...arrays.resizing import with_extents
from ...arrays.routine import Routine
from ...arrays.shards import by_rows
from ...errors import ArgumentValueError
from ...kernel import Cuda, Kernel
from ...kernel.placement import takes_device
from ...spec import DType, Tensor, Var
from ...spec.interface import Struct
from ...system import cuda
from ..operands import FLOATS, INDICES, check_array, check_integer, check_number, check_rows

ArrayT = TypeVar("ArrayT")

_NAME, _THREADS = "sample", 1024
MOST_CLASSES = 2**24
_FEWEST_SHARED = 2**14  # classes
NOTHING_TO_DRAW = "a row of logits has NaN, +inf or only -inf"
_UNIFORMS = ("float32", "float64")


@takes_device
def sample(
    logits: ArrayT,
    uniform: Any,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    device: str | None = None,
) -> ArrayT:
    """Draws a token from each row's softmax, after the filters in the order of these arguments.

    Args:
        logits: (..., classes), in float32, bfloat16 or float16. -inf rules a token out.
        uniform: (...), numbers from 0 to below 1, in float32 or float64.
        temperature: Divides the logits.
        top_k: Keeps so many of the largest logits, and any that tie with the last.
        top_p: Keeps the fewest of the likeliest tokens whose probabilities reach this.
        min_p: Keeps the tokens that are at least this likely, relative to the likeliest.
        device: "cuda" runs NumPy arrays on the GPU.

    Returns:
        (...), in int64, or int32 under JAX: the first token at which the probabilities that are
        kept add up to more than `uniform`.
    """
    check_number(_NAME, "temperature", temperature)
    if not 0 < temperature < math.inf:
        raise ArgumentValueError(
            f"{_NAME}: temperature: expected a finite number above 0, got {temperature}. "
            "top_k=1 takes the likeliest token"
        )
    if top_k is not None:
        check_integer(_NAME, "top_k", top_k)
        if top_k < 1:
            raise ArgumentValueError(f"{_NAME}: top_k: expected 1 or more, got {top_k}")
    count = MOST_CLASSES if top_k is None else min(int(top_k), MOST_CLASSES)
    shares = _share("top_p", top_p, 1.0), _share("min_p", min_p, 0.0)
    # A token has no gradient.
    arrays: tuple[Any, Any] = logits, uniform
    given = [x.detach() if getattr(x, "requires_grad", False) else x for x in arrays]
    tokens: ArrayT = routine(*given, count, float(temperature), *shares, None)
    return tokens


def _share(name: str, value: float | None, default: float) -> float:
    if value is None:
        return default
    check_number(_NAME, name, value)
    if not 0 <= value <= 1:
        raise ArgumentValueError(f"{_NAME}: {name}: expected a number from 0 to 1, got {value}")
    return float(value)


class Call(NamedTuple):
    """A temperature of 0 takes the first of the largest logits, as `argmax` does."""

    logits: Any
    uniform: Any
    top_k: Any = MOST_CLASSES
    temperature: Any = 1.0
    top_p: Any = 1.0
    min_p: Any = 0.0
    tokens: Any = None


@cache
def kernel(is_bfloat: bool, cluster: int) -> Kernel:
    rows, width, stride, top_k = (Var(x, "int64") for x in ("rows", "width", "stride", "top_k"))
    arrays = [
        Tensor("logits", [rows, width], DType("T", FLOATS), strides=[stride, 1]),
        Tensor("uniform", [rows], DType("U", _UNIFORMS)),
        Tensor("tokens", [rows], DType("I", INDICES), access="write"),
    ]
    numbers = [top_k, *(Var(name, "float64") for name in Call._fields[3:6])]
    source = Path(__file__).with_name(_NAME)
    return Kernel(
        _NAME,
        [*arrays, *numbers],
        [Struct("job", "Job", (*arrays, rows, width, stride, *numbers))],
        cuda=Cuda(
            source.with_suffix(".cuh"),
            grid=rows * cluster,
            block=_THREADS,
            cluster=cluster,
            pdl=True,
        ),
        cpu=source.with_suffix(".c"),
        constants={"THREADS": _THREADS, "CLUSTER": cluster, "IS_BFLOAT": is_bfloat},
    )


def _outputs(call: Call) -> dict[str, Layout]:
    check_rows(_NAME, "logits", call.logits)
    *leading, classes = call.logits.shape
    check_array(_NAME, "uniform", call.uniform, leading, _UNIFORMS)
    if not 1 <= classes <= MOST_CLASSES:
        raise ArgumentValueError(
            f"{_NAME}: logits: expected 1 to {MOST_CLASSES} classes, got {classes}"
        )
    is_jax = call.logits.kind is Kind.IMMUTABLE
    return {"tokens": Layout(tuple(leading), "int32" if is_jax else "int64")}


def _check_drawn(tokens: list[int]) -> None:
    if -1 in tokens:
        raise ArgumentValueError(
            f"{_NAME}: nothing can be drawn in row {tokens.index(-1)}: {NOTHING_TO_DRAW}, or its "
            "uniform number is not from 0 to below 1"
        )


def _dense(plan: Plan, array: Array, *shape: int) -> Array:
    """Rows may lie apart, as the last position's logits do."""
    array = plan.reshape(array, *shape)
    return array if array.strides[-1] == 1 else plan.dense_copy(array)


def _cluster(plan: Plan, rows: int, classes: int) -> int:
    """The blocks that share a row. A pass over a vocabulary keeps one SM's arithmetic busy."""
    if plan.device.type != "cuda" or classes < _FEWEST_SHARED or settings.portable():
        return 1
    gpu = cuda.gpu(plan.device.ordinal)
    return gpu.largest_cluster if 2 * rows <= gpu.multiprocessors else 1


def _other_batches(*args: Any) -> Iterator[Call]:
    """For packs: with few rows, and with many."""
    call = Call(*args[:-1])
    for rows in (1, 1024) if call.uniform.shape else ():
        logits, uniform = (with_extents(x, {0: rows}) for x in call[:2])
        yield call._replace(logits=logits, uniform=uniform)


def _record(plan: Plan, call: Call) -> None:
    rows, classes = math.prod(call.tokens.shape), call.logits.shape[-1]
    logits, uniform = _dense(plan, call.logits, rows, classes), _dense(plan, call.uniform, rows)
    tokens = plan.reshape(call.tokens, rows)
    code = kernel(logits.dtype == "bfloat16", _cluster(plan, rows, classes)).code
    code.record(plan, logits, uniform, tokens, *call[2:6])
    if plan.device.type == "cpu":
        plan.steps.append(Inspect(tokens, _check_drawn))


def _formula(*args: Any) -> list[Any]:
    logits, uniform, top_k, temperature, top_p, min_p, _ = args
    ordered, order = logits.double().sort(dim=-1, stable=True)
    odds = ((ordered - ordered[..., -1:]) / temperature).exp()
    kept = odds * (ordered >= ordered[..., -min(top_k, logits.shape[-1]), None])
    likelier = kept.sum(-1, keepdim=True) - kept.cumsum(-1)
    is_inside = (likelier < top_p * kept.sum(-1, keepdim=True)) | (order == order[..., -1:])
    sums = kept.scatter(-1, order, kept * is_inside * (odds >= min_p)).cumsum(-1)
    tokens = (sums <= uniform[..., None] * sums[..., -1:]).sum(-1)
    return [tokens.where(sums[..., -1].isfinite() & (uniform >= 0) & (uniform < 1), -1)]


routine = Routine(
    _NAME,
    Call,
    _outputs,
    _record,
    results=["tokens"],
    resized=_other_batches,
    batched=lambda batch, call: batch.stacking(call, call[:2]),
    shards=lambda call: by_rows([call.logits], [call.uniform, call.tokens]),
    formula=_formula,
)
