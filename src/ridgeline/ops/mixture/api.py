"""`rl.moe`: its options, and its derivative."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from ...arrays.adapter import Context
from ...arrays.library import allows_tf32, autocast, is_column_major, needs_formula, vjp
from ...arrays.opaque import opaque
from ...arrays.routine import Routine
from ...errors import ArgumentValueError
from ...kernel import BuiltinOp
from ...kernel.placement import takes_device
from ...spec.dtypes import dtype_name
from ..operands import check_choice, check_number, check_switch
from . import forward
from .backward import Backward, down_backward, up_backward
from .formula import mixture
from .forward import NAME, RESULTS, Forward
from .gate import ACTIVATIONS

ArrayT = TypeVar("ArrayT")

_ARGUMENTS = Forward._fields.index("precision")


@takes_device
def moe(
    x: ArrayT,
    gate_up_weight: Any,
    down_weight: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    activation: str = "silu",
    gate_up_bias: Any = None,
    down_bias: Any = None,
    interleaved: bool = False,
    limit: float | None = None,
    gate_scale: float = 1.0,
    up_offset: float = 0.0,
    device: str | None = None,
) -> ArrayT:
    """A mixture of experts: for each token, the weighted sum of the gated MLPs that it chose.

    Args:
        x: (tokens, hidden).
        gate_up_weight: (experts, 2 * inner, hidden), with the gate first, in the dtype of `x`.
        down_weight: (experts, hidden, inner), likewise.
        expert_ids: (tokens, k), in int32 or int64. An id of `experts` or more adds nothing.
        expert_weights: (tokens, k), in any float dtype.
        activation: "silu", "gelu", "gelu_tanh" or "relu".
        gate_up_bias: (experts, 2 * inner), in the dtype of `x`.
        down_bias: (experts, hidden), likewise.
        interleaved: Whether the gate has the even rows, and not the first half.
        limit: Clamps the gate from above, and the other half on both sides.
        gate_scale: Makes the activation `activation(gate_scale * gate) / gate_scale`.
        up_offset: Added to the other half, after the clamp.
        device: Where NumPy arrays are computed.

    Returns:
        (tokens, hidden), in the dtype of `x`.
    """
    check_choice(NAME, "activation", activation, list(ACTIVATIONS))
    check_switch(NAME, "interleaved", interleaved)
    bound = None if limit is None else _number("limit", limit, 0)
    numbers = _number("gate_scale", gate_scale, 0), _number("up_offset", up_offset, -math.inf)
    x, first, second, *biases = autocast((x, gate_up_weight, down_weight, gate_up_bias, down_bias))
    gate = activation, interleaved, bound, *numbers
    out: ArrayT = _differentiable(x, first, second, expert_ids, expert_weights, *biases, gate)
    return out


def _number(name: str, value: Any, above: float) -> float:
    check_number(NAME, name, value)
    if not above < value < math.inf:
        kind = "a positive, finite" if above == 0 else "a finite"
        raise ArgumentValueError(f"{NAME}: {name}: expected {kind} number, got {value}")
    return float(value)


_forward = Routine(
    NAME,
    Forward,
    forward.outputs,
    forward.record,
    results=RESULTS,
    resized=forward.other_batches,
    formula=lambda *args: [mixture(*args[:_ARGUMENTS]), *[None] * (len(RESULTS) - 1)],
)


def _precision(x: Any) -> str | None:
    """Dynamo guards PyTorch's setting, but could not read it. So its callers are opaque."""
    return "tf32" if allows_tf32(x) else None


@opaque
def _run(args: Sequence[Any], saves: bool) -> Any:
    results = _forward(*Forward(*args, _precision(args[0]), saves))  # type: ignore[call-arg]
    return results if saves else results[0]


@opaque
def _run_backward(saved: Sequence[Any], needs: Sequence[bool], dy: Any) -> tuple[Any, ...]:
    """The gradients that are needed, in the order of the arguments."""
    x, first, second, _, weights, bias, down_bias, gate, halves, *routing = saved
    shared = *routing, gate, _precision(x)

    def of_layer(routine: Routine, arrays: Any, wanted: tuple[bool, ...], *more: Any) -> Any:
        # Autograd would copy a gradient that does not lie like its weight.
        is_transposed = is_column_major(arrays[2])
        dinput, dweight, *rest = routine(*Backward(*arrays, *shared, is_transposed, wanted, *more))  # type: ignore[call-arg]
        return dinput, dweight.swapaxes(1, 2) if wanted[1] and is_transposed else dweight, *rest

    of_up, dtype = (needs[0], needs[1], needs[5]), dtype_name(weights.dtype) if needs[4] else None
    dhalves, dsecond, ddown_bias, dweights = of_layer(
        down_backward, (dy, halves, second, down_bias), (any(of_up), needs[2], needs[6]), dtype
    )
    dx = dfirst = dbias = None
    if any(of_up):
        dx, dfirst, dbias, _ = of_layer(up_backward, (x, dhalves, first, bias), of_up)
    return tuple(y for y in (dx, dfirst, dsecond, dweights, dbias, ddown_bias) if y is not None)


def _gradients(ctx: Context, dy: Any) -> Any:
    if needs_formula(dy):
        return vjp(mixture, ctx.saved[:_ARGUMENTS], [dy])
    needs = tuple(
        [bool(x) and at != 3 for at, x in enumerate(ctx.needs_grad)]
    )  # JAX may ask for all
    found = iter(_run_backward(tuple(ctx.saved), needs, dy) if True in needs else ())
    return [next(found) if is_needed else None for is_needed in needs]


class _Mixture(BuiltinOp):
    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        out, *saved = _run(args, True)
        return out, (*args, *saved)


_differentiable = _Mixture(NAME, lambda *args: _run(args, False), _gradients)
