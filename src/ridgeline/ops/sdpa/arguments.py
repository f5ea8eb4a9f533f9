"""The arguments of the two directions, and their checks."""

import math
from typing import Any, NamedTuple

from ...arrays.plan import Layout
from ...errors import ArgumentTypeError, ArgumentValueError
from ..operands import FLOATS, INDICES, check_array, check_integer, check_number, check_switch

NAME = "attention"
HALVES = ("float16", "bfloat16")
WIDEST = 256
LONGEST = 2**29  # so that a position plus a distance fits int32
VECTORS = ("offsets", "key_start", "key_end", "query_start")


class Call(NamedTuple):
    """The user's arguments, and then the arrays of either direction."""

    q: Any
    k: Any
    v: Any
    sinks: Any
    offsets: Any
    key_start: Any
    key_end: Any
    query_start: Any
    causal: Any
    window: Any
    scale: Any
    softcap: Any
    prescales: Any  # whether the logits are scaled before their maximum is taken
    return_lse: Any
    out: Any = None
    lse: Any = None
    dout: Any = None
    dlse: Any = None
    repeats: Any = None  # whether the gradients have to repeat bit for bit
    dq: Any = None
    dk: Any = None
    dv: Any = None
    dsinks: Any = None

    @property
    def factor(self) -> Any:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees before its own position, and after it."""
        before = 2**61 if self.window is None else min(self.window - 1, 2**61)
        return before, 0 if self.causal else before


def _check_heads(call: Call) -> None:
    q, k, v = call[:3]
    check_array(NAME, "q", q)
    if q.device.type == "cuda" and q.dtype not in HALVES:
        raise ArgumentTypeError(
            f"{NAME}: q.dtype: expected float16 or bfloat16 on a GPU, got {q.dtype}"
        )
    axes = ["batch"] * (call.offsets is None) + ["tokens", "heads", "width"]
    for name, array in zip("qkv", (q, k, v), strict=True):
        check_array(NAME, name, array, dtypes=[q.dtype])
        if len(array.shape) != len(axes):
            why = "" if call.offsets is None else ", since there are offsets"
            raise ArgumentValueError(
                f"{NAME}: {name}.shape: expected [{', '.join(axes)}]{why}, got {list(array.shape)}"
            )
        *_, tokens, heads, width = array.shape
        if width % 8 or not 0 < width <= WIDEST:
            raise ArgumentValueError(
                f"{NAME}: {name}.shape[-1]: expected a multiple of 8 from 8 to {WIDEST}, "
                f"got {width}"
            )
        if heads == 0 or tokens > LONGEST or math.prod(array.shape[:-1]) >= 2**31:
            raise ArgumentValueError(
                f"{NAME}: {name}.shape: expected at least one head, at most 2**29 tokens, and "
                f"under 2**31 rows in all, got {list(array.shape)}"
            )
    check_array(NAME, "k", k, (q.shape[0], *k.shape[1:-1], q.shape[-1]))
    check_array(NAME, "v", v, (*k.shape[:-1], v.shape[-1]))
    if q.shape[-2] % k.shape[-2]:
        raise ArgumentValueError(
            f"{NAME}: k.shape[-2]: expected a number of heads that divides q's {q.shape[-2]}, got "
            f"{k.shape[-2]}. The heads come after the tokens"
        )


def _check_vectors(call: Call) -> None:
    if call.sinks is not None:
        check_array(NAME, "sinks", call.sinks, call.q.shape[-2:-1], FLOATS)
    if call.offsets is not None:
        check_array(NAME, "offsets", call.offsets, dtypes=INDICES)
        if len(call.offsets.shape) != 1 or call.offsets.shape[0] > LONGEST // 256:
            raise ArgumentValueError(
                f"{NAME}: offsets.shape: expected [sequences], up to 2**21 of them, got "
                f"{list(call.offsets.shape)}"
            )
    count = (call.q if call.offsets is None else call.offsets).shape[:1]
    for name in VECTORS[1:]:
        if (vector := getattr(call, name)) is not None:
            check_array(NAME, name, vector, count, INDICES)


def _check_options(call: Call) -> None:
    check_switch(NAME, "causal", call.causal)
    check_switch(NAME, "return_lse", call.return_lse)
    if call.window is not None:
        check_integer(NAME, "window", call.window)
        if call.window < 1:
            raise ArgumentValueError(f"{NAME}: window: expected 1 or more, got {call.window}")


def check_float(name: str, value: Any, least: float) -> None:
    """A plan never sees the value of a float."""
    check_number(NAME, name, value)
    if not least < value < 1e30:
        wanted = "a finite number" + " above 0" * (least > 0)
        raise ArgumentValueError(f"{NAME}: {name}: expected None or {wanted}, got {value}")


def outputs(call: Call) -> dict[str, Layout]:
    _check_heads(call)
    _check_vectors(call)
    _check_options(call)
    rows = call.q.shape[:-1]
    return {"out": Layout((*rows, call.v.shape[-1]), call.q.dtype), "lse": Layout(rows, "float32")}


def gradients(call: Call) -> dict[str, Layout]:
    layouts = {f"d{name}": Layout(x.shape, x.dtype) for name, x in zip("qkv", call, strict=False)}
    return layouts | ({"dsinks": Layout(call.sinks.shape, "float32")} if call.sinks else {})


def check_values(tokens: int, keys: int, count: int, *vectors: list[int] | None) -> None:
    """On a CPU, of `offsets`, `key_start` and `key_end`. A GPU makes the results NaN instead."""
    offsets, starts, ends = vectors
    lengths = [keys] * count
    for at, offset in enumerate(offsets or ()):
        least = offsets[at - 1] if offsets and at else 0
        if not least <= offset <= tokens:
            raise ArgumentValueError(
                f"{NAME}: offsets[{at}]: expected {least} to {tokens}, since each is where a "
                f"sequence ends, got {offset}"
            )
        lengths[at] = offset - least
    for at, length in enumerate(lengths):
        start, end = starts[at] if starts else 0, ends[at] if ends else length
        if not 0 <= end <= length:
            raise ArgumentValueError(f"{NAME}: key_end[{at}]: expected 0 to {length}, got {end}")
        if not 0 <= start <= end:
            raise ArgumentValueError(f"{NAME}: key_start[{at}]: expected 0 to {end}, got {start}")
