"""`linear_divergence`: its arguments, its routine and its derivative.

As in `linear_cross_entropy`, the forward takes the gradients while it has the logits, which makes
four products. Only unreduced results with a trained head need the logits again in the backward.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from ...arrays.adapter import Context
from ...arrays.library import autocast_dtype, may_need_gradient, needs_formula, vjp
from ...arrays.plan import Layout
from ...arrays.routine import Routine
from ...arrays.shards import by_rows
from ...errors import ArgumentValueError
from ...kernel import BuiltinOp
from ...kernel.placement import takes_device
from ..operands import check_array, check_choice, check_number
from . import divergence_plan, tokens
from .budget import budget_for
from .divergence_plan import NAME, RESULTS, Request
from .gemms import dtypes_of, rounded
from .heads import check_head, check_positive, scaling

ArrayT = TypeVar("ArrayT")

_MASKS = ("bool", "uint8", "int8", "int32", "int64")


@takes_device
def linear_divergence(
    x: ArrayT,
    linear_weight: Any,
    teacher_x: Any,
    teacher_weight: Any,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Any = None,
    reduction: str = "mean",
    bias: Any = None,
    teacher_bias: Any = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    device: str | None = None,
) -> ArrayT:
    """How far a student's distributions are from a teacher's, from their hidden states and heads.

    Args:
        x: The student's hidden states, (..., width).
        linear_weight: (classes, width), in the dtype of `x` or in float32.
        teacher_x: (..., the teacher's width). The teacher takes no gradient.
        teacher_weight: (classes, the teacher's width).
        beta: 0 gives KL(teacher, student), and 1 gives KL(student, teacher). Between them it is
            `beta * KL(teacher, m) + (1 - beta) * KL(student, m)`, where m is
            `beta * teacher + (1 - beta) * student`.
        temperature: Divides the logits of both, after any soft cap.
        mask: Bools or integers, (...). Tokens where it is 0 add nothing.
        reduction: "mean" over the tokens that are kept, "sum" or "none".
        bias, teacher_bias: Added to the logits, (classes,).
        softcap, teacher_softcap: Turns the logits into `softcap * tanh(logits / softcap)`.
        device: Where NumPy arrays are computed.

    Returns:
        The divergence in float32: a scalar, or with `reduction="none"` one for each token.
    """
    check_positive(NAME, temperature=temperature)
    if softcap is not None:
        check_positive(NAME, softcap=softcap)
    if teacher_softcap is not None:
        check_positive(NAME, teacher_softcap=teacher_softcap)
    heads = x, linear_weight, bias, teacher_x, teacher_weight, teacher_bias
    scalings = *scaling(temperature, softcap), *scaling(temperature, teacher_softcap)
    loss: ArrayT = with_entropy(heads, scalings, beta, mask, reduction, entropy=False)[0]
    return loss


def with_entropy(
    heads: Sequence[Any],
    scalings: Sequence[Any],
    beta: float,
    mask: Any,
    reduction: str,
    entropy: bool = True,
) -> tuple[Any, ...]:
    """The divergence, and the student's entropy at each token, which the caller has to detach."""
    check_number(NAME, "beta", beta)
    if not 0 <= beta <= 1:
        raise ArgumentValueError(f"{NAME}: beta: expected 0 to 1, got {beta}")
    # A plan never sees the value of a float. In float32, 1 - beta would lose digits.
    kind = "forward" if beta == 0 else "reverse" if beta == 1 else "mixed"
    teacher = [x.detach() if hasattr(x, "requires_grad") else x for x in heads[3:]]
    options = kind, float(beta), 1 - float(beta), reduction, autocast_dtype(heads[0]), entropy
    found: tuple[Any, ...] = _differentiable(*heads[:3], *teacher, mask, *scalings, *options)
    return found


def _outputs(request: Request) -> dict[str, Layout]:
    x, matrix, cast = request.x, request.linear_weight, request.cast
    check_head(NAME, ("x", "linear_weight", "bias"), request[:3], cast)
    check_head(NAME, ("teacher_x", "teacher_weight", "teacher_bias"), request[3:6], cast)
    leading, width = x.shape[:-1], request.teacher_x.shape[-1]
    check_array(NAME, "teacher_x", request.teacher_x, (*leading, width))
    check_array(NAME, "teacher_weight", request.teacher_weight, (matrix.shape[0], width))
    if request.mask is not None:
        check_array(NAME, "mask", request.mask, leading, _MASKS)
    check_choice(NAME, "reduction", request.reduction, ("mean", "sum", "none"))
    loss = leading if request.reduction == "none" else ()
    shapes = loss, leading, (), x.shape, matrix.shape, matrix.shape[:1]
    flags = True, request.with_entropy, any(request.wanted), *request.wanted
    wanted = zip(RESULTS, shapes, flags, strict=True)
    return {name: Layout(shape, "float32") for name, shape, is_wanted in wanted if is_wanted}


def _formula(*args: Any) -> Any:
    from .formula import divergence

    return divergence(*args[:_ARGUMENTS])


_ARGUMENTS = Request._fields.index("dloss")
_REDUCTION = Request._fields.index("reduction")
_BY_TOKEN = ("x", "teacher_x", "mask", "dloss")
_routine = Routine(
    NAME,
    Request,
    _outputs,
    divergence_plan.record,
    results=RESULTS,
    resized=lambda *args: tokens.other_batches(Request(*args), _BY_TOKEN, RESULTS),
    shards=lambda args: by_rows(
        [args.x, args.teacher_x, args.dx], [args.mask, args.dloss, args.loss, args.entropy]
    ),
    formula=lambda *args: [*_formula(*args), *[None] * (len(RESULTS) - 2)],
)


def _run(args: Sequence[Any], wanted: Sequence[bool] = (False,) * 3, dloss: Any = None) -> Any:
    """The op's results, the gradients' unit, and the gradients."""
    given = *args, dloss, tuple(wanted), budget_for(*args[:2])
    loss, entropy, unit, *totals = _routine(*given, *[None] * len(RESULTS))
    return (loss,) if entropy is None else (loss, entropy), unit, totals


class LinearDivergence(BuiltinOp):
    takes_none = True

    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        wanted = [bool(may_need_gradient(arg)) for arg in args[:3]]
        if args[_REDUCTION] == "none" and any(wanted[1:]):
            return self.forward(*args), args
        results, unit, totals = _run(args, wanted)
        return results, (*args, unit, *totals, *dtypes_of(args, wanted))


def _gradients(ctx: Context, dloss: Any, _: Any = None) -> Any:
    args, saved = ctx.saved[:_ARGUMENTS], ctx.saved[_ARGUMENTS:]
    if needs_formula(dloss):
        return vjp(_formula, args, [dloss, None])
    if saved:
        by_row = dloss[..., None] if args[_REDUCTION] == "none" else dloss
        found = rounded(saved[1:4], saved[0] * by_row, saved[4:])
    else:
        _, unit, totals = _run(args, ctx.needs_grad[:3], dloss)
        found = rounded(totals, unit, dtypes_of(args, ctx.needs_grad[:3]))
    return [*found, None, None, None]


_differentiable = LinearDivergence(NAME, lambda *args: _run(args)[0], _gradients)
