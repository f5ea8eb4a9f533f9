"""A model's last linear layer: its checks, its operands, and what makes logits of its product."""

from typing import Any

from ...arrays.library import library_of
from ...arrays.plan import Array, Kind, Layout, Plan
from ...errors import ArgumentTypeError, ArgumentValueError
from ...fusion import functions
from ...spec.dtypes import dtype_name
from ...system import Device
from ..matmul.planning.heuristics import is_tuned_for
from ..matmul.planning.signature import HALVES
from ..operands import check_array, check_number, check_rows
from ..rows.softmax import _log as log_softmax
from .gemms import record_linear
from .products import record_pass

HUGE = 3e38


def check_head(op: str, names: tuple[str, str, str], head: Any, cast: str | None) -> None:
    """`head` is the hidden states, the weight and the bias, which errors call by `names`."""
    (x_name, name, bias_name), (x, matrix, bias) = names, head
    check_rows(op, x_name, x)
    check_array(op, name, matrix)
    if len(matrix.shape) != 2 or matrix.shape[1] != x.shape[-1] or matrix.shape[0] == 0:
        raise ArgumentValueError(
            f"{op}: {name}.shape: expected [classes, {x.shape[-1]}] with at least one "
            f"class, got {list(matrix.shape)}"
        )
    if not cast and matrix.dtype not in (x.dtype, "float32"):
        raise ArgumentTypeError(
            f"{op}: {name}.dtype: expected {x.dtype}, like {x_name}, "
            f"{'or float32, ' * (x.dtype != 'float32')}got {matrix.dtype}"
        )
    if bias is not None:
        check_array(op, bias_name, bias, matrix.shape[:1])


def check_positive(op: str, **numbers: Any) -> None:
    for name, value in numbers.items():
        check_number(op, name, value)
        if not 1e-30 < value < 1e30:
            raise ArgumentValueError(f"{op}: {name}: expected a finite number above 0, got {value}")


def scaling(temperature: float, softcap: float | None, factor: float = 1.0) -> tuple[float, Any]:
    """`scale` and `cap` for `logits_of`. The factor comes first, and the temperature last."""
    if softcap is None:
        return float(factor) / float(temperature), None
    return float(factor) / float(softcap), float(softcap) / float(temperature)


def logits_of(product: Any, bias: Any, scale: Any, cap: Any) -> Any:
    """In an epilogue, or on arrays."""
    logits = (product if bias is None else product + bias) * scale
    return logits if cap is None else functions.tanh(logits) * cap


def through_cap(gradient: Any, logits: Any, cap: Any) -> Any:
    """The gradient of the product, but for the factor that `slope` gives."""
    if cap is None:
        return gradient
    share = logits * (1 / cap)
    return gradient * (1 - share * share)


def slope(scale: float, cap: float | None) -> float:
    return scale * (cap or 1)


def uses_own_gemm(device: Device, kind: Kind, dtype: str) -> bool:
    return is_tuned_for(device) and dtype in HALVES and kind is Kind.MUTABLE


def is_on_gpu(device: Device) -> bool:
    return device.type != "cpu"


def operand_dtypes(device: Device, dtype: str) -> tuple[str, ...]:
    """An operand is cast to each in turn. As in `gemm`, a CPU multiplies in float32."""
    return (dtype,) if is_on_gpu(device) else (dtype, "float32")


def dtype_of(array: Any) -> str:
    return dtype_name(array.dtype)


def cast(array: Any, *dtypes: str) -> list[Any]:
    for dtype in dtypes:
        array = library_of([array]).cast(array, dtype)
    return [array]


def operand(plan: Plan, array: Array, dtypes: tuple[str, ...]) -> Any:
    if {*dtypes} == {array.dtype}:
        return array
    return plan.compute(cast, (array, *dtypes), Layout(array.shape, dtypes[-1]))[0]


def _finished(product: Any, scale: Any, cap: Any = None) -> dict[str, Any]:
    return {"stored": logits_of(product, None, scale, cap)}


def record_log_softmax(plan: Plan, head: Any, scale: Any, cap: Any, out: Array) -> None:
    """By our own kernels alone."""
    x, weight, bias = head
    record_linear(plan, x, weight, bias, out)
    record_pass(plan, _finished, {"product": out, "scale": scale, "cap": cap}, stored=out)
    plan.call(log_softmax, out, -1, None, out)
