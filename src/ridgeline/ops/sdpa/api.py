"""The op: its two routines and its derivative."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...arrays.adapter import Context
from ...arrays.library import autocast, library_of, must_repeat
from ...arrays.plan import Call as PlannedCall
from ...arrays.plan import Plan
from ...arrays.routine import Routine
from ...kernel import BuiltinOp
from ...kernel.placement import takes_device
from . import arguments, formula, launches, reshaping
from .arguments import NAME, Call

_GIVEN = Call._fields.index("out")
_RETURN_LSE = _GIVEN - 1
_REST = (None,) * (len(Call._fields) - _GIVEN)
_GRADIENTS = ("dq", "dk", "dv", "dsinks")


@takes_device
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    offsets: Any = None,
    key_start: Any = None,
    key_end: Any = None,
    query_start: Any = None,
    return_lse: bool = False,
    device: str | None = None,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` for each head. A query that sees no key gives zeros.

    Args:
        q: (batch, tokens, heads, width), in bfloat16 or float16, or on a CPU in float32.
        k: (batch, keys, key heads, width). Consecutive query heads share a key head.
        v: Like `k`, with a width of its own.
        causal: A query sees no key after its own position.
        window: A query sees no key this far from its own position, or further.
        scale: Of the logits. The default is `width ** -0.5`.
        softcap: Turns the logits into `softcap * tanh(logits / softcap)`.
        sinks: A logit for each head, which joins the softmax and has no value.
        offsets: Where each sequence ends, if they lie end to end with no batch axis.
        key_start: The first key that is seen, for each item of the batch or each sequence.
        key_end: The key after the last that is seen, likewise.
        query_start: The first query's position among the keys, likewise. By default the last
            query is at the last key that is seen.
        return_lse: Also gives the log of each softmax's denominator.
        device: "cuda" runs NumPy arrays on the GPU.

    Returns:
        (batch, tokens, heads, width of `v`). With `return_lse`, that and a float32 array of
        (batch, tokens, heads).
    """
    prescales = softcap is not None
    if scale is not None:
        arguments.check_float("scale", scale, -1e30)
        if scale < 1e-30:  # a branch, since the comparison may be symbolic
            prescales = True
    if softcap is not None:
        arguments.check_float("softcap", softcap, 1e-30)
    options = causal, window, scale, softcap, prescales, return_lse
    vectors = sinks, offsets, key_start, key_end, query_start
    return _op(*autocast((q, k, v)), *vectors, *options)


def _record_forward(plan: Plan, call: Call) -> None:
    if plan.device.type == "cuda":
        launches.record_forward(plan, call)
    else:
        plan.compute(partial(formula.forward, is_final=True), call[:_GIVEN], call.out, call.lse)


def _record_backward(plan: Plan, call: Call) -> None:
    if plan.device.type == "cuda":
        launches.record_backward(plan, call)
    else:
        plan.compute(formula.backward, call[: -len(_GRADIENTS)], *call[-len(_GRADIENTS) :])


def _likely_backward(plan: Plan, array: Any) -> list[PlannedCall]:
    out, lse = plan.results
    call = Call(*plan.args)._replace(out=out, lse=lse, dout=out, repeats=must_repeat(array))
    return [PlannedCall(_backward, call, ())]


_routine = partial(
    Routine,
    names=Call,
    second=1,
    unkeyed=(),
    resized=reshaping.other_sizes,
    batched=reshaping.batched,
    shards=reshaping.shards,
)
_forward = _routine(
    NAME,
    outputs=arguments.outputs,
    record=_record_forward,
    results=("out", "lse"),
    in_training=_likely_backward,
    formula=formula.forward,
)
_backward = _routine(
    f"{NAME}_backward",
    outputs=arguments.gradients,
    record=_record_backward,
    results=_GRADIENTS,
    formula=formula.backward,
)


def _results(*args: Any) -> Any:
    both = _forward(*args, *_REST)
    return both if args[_RETURN_LSE] else both[0]


class Attention(BuiltinOp):
    takes_none = True

    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        both = _forward(*args, *_REST)
        return both if args[_RETURN_LSE] else both[0], (*args, *both)


def _gradients(ctx: Context, dout: Any, dlse: Any = None) -> Any:
    out = ctx.saved[_GIVEN]
    dout = library_of([out]).module.zeros_like(out) if dout is None else dout
    return _backward(*ctx.saved, dout, dlse, must_repeat(out), None, None, None, None)


_op = Attention(NAME, _results, _gradients)
