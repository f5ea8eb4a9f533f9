"""Rotary position embedding."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from ...arrays.adapter import Context
from ...arrays.batching import Batch, Batched, padded
from ...arrays.plan import Array, Copy, Layout, Plan
from ...arrays.routine import GENERAL, Routine
from ...arrays.shards import Axes, by_rows
from ...errors import ArgumentTypeError, ArgumentValueError, UnsupportedError
from ...kernel import BuiltinOp, Kernel, Op
from ...kernel.placement import takes_device
from ...spec import Var
from ..operands import INDICES, check_array, check_rows, check_switch, result_layout
from . import formulas
from .bounds import within_bounds
from .config import ANY_WIDTH, RowConfig, rotary_config
from .launches import launch
from .layouts import LEADING_AXES, as_rows, full_length, row_strides, rows_to_write
from .signature import Operand, RowSignature, constants_of, scalar

ArraysT = TypeVar("ArraysT")

_NAME = "rotary"
_RESULTS = "out", "key_out"


@takes_device
def rotary(
    x: ArraysT,
    cos: Any,
    sin: Any,
    *,
    interleaved: bool = False,
    positions: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
) -> ArraysT:
    """RoPE: turns pairs of the first `2 * pairs` columns of `x`, and passes the rest through.

    Args:
        x: (..., width), or a tuple of such arrays, as (q, k).
        cos, sin: (..., pairs), broadcast against `x.shape[:-1]`; with `positions`, (length, pairs).
        interleaved: Whether a pair is two neighbours, or else the same column of two halves.
        positions: Integers that broadcast against `x.shape[:-1]`, and pick the tables' rows.
        out_dtype: That of the result, if not the input's.
        out: An array to write the result to.
        device: "cuda" runs NumPy arrays on the GPU.

    Returns:
        An array of the shape of `x`, or a tuple of them.
    """
    shared = (cos, sin, positions, interleaved, False, out_dtype, out_dtype)
    result: Any
    if not isinstance(x, tuple | list):
        result = _one.call((x, None, *shared, out, None), _one_op if out is None else _one)
    elif out is not None:
        raise ArgumentTypeError(f"{_NAME}: out: expected None, since x is a tuple")
    else:
        result = ()
        for first in range(0, len(x) - 1, 2):
            result += _two.call((x[first], x[first + 1], *shared, None, None), _two_op)
        if len(x) % 2:
            result += (_one.call((x[-1], None, *shared, None, None), _one_op),)
    turned: ArraysT = result
    return turned


def rotate_halves(
    query: Any, key: Any, cos: Any, sin: Any, out_dtype: Any, interleaved: bool = False
) -> tuple[Any, Any]:
    """As transformers has it: the tables span the rotated width, so each column has its own."""
    args = (query, key, cos, sin, None, interleaved, False, out_dtype, out_dtype, None, None)
    turned: tuple[Any, Any] = _whole.call(args, _whole_op)
    return turned


def rotate_halves_gradients(
    dquery: Any,
    dkey: Any,
    cos: Any,
    sin: Any,
    query_dtype: Any,
    key_dtype: Any,
    interleaved: bool = False,
) -> tuple[Any, Any]:
    found: tuple[Any, Any] = _whole(
        dquery, dkey, cos, sin, None, interleaved, True, query_dtype, key_dtype, None, None
    )
    return found


class Args(NamedTuple):
    x: Any
    key: Any  # a second array to turn
    cos: Any
    sin: Any
    positions: Any
    interleaved: Any
    backward: bool
    out_dtype: Any
    key_dtype: Any
    out: Any
    key_out: Any


class Form(NamedTuple):
    """The constants of rotary.cuh and rotary.c."""

    has_key: bool
    has_positions: bool
    interleaved: bool
    backward: bool
    whole_tables: bool = False


@cache
def rotary_kernel(config: RowConfig | None, form: Form) -> Kernel:
    query, key = RowSignature(config), RowSignature(config, "key_", is_flat=not form.has_key)
    vec = config.vec if config else 1
    pairs = max(1, vec // (1 + form.interleaved))  # that a thread turns
    angles = vec if form.whole_tables else pairs
    length = Var("half", "int64", divisibility=pairs * (1 + form.whole_tables))
    half = length // 2 if form.whole_tables else length
    skipped = 0 if form.interleaved or not config else half
    key_width = key.width - skipped if form.has_key else 0
    operands = [
        Operand(None, query.grid(query.width - skipped)),
        query.rows("x", "Q"),
        query.rows("out", "P", "write"),
        Operand(None, key.grid(key_width)),
        key.rows("key", "K", present=form.has_key),
        key.rows("key_out", "L", "write", form.has_key),
        query.table("cos", "C", length, angles),
        query.table("sin", "S", length, angles),
        query.per_row("positions", "T", present=form.has_positions, broadcasts=True),
        scalar("length", "int64"),
        Operand(None, half),
    ]
    teams = query.teams(query.width - skipped)
    if config:
        operands.append(Operand(None, teams))
    constants = constants_of(form)
    return query.kernel(_NAME, _NAME, operands, constants, teams + key.teams(key_width))


def _check_broadcast(name: str, shape: Sequence[int], x_name: str, x: Array) -> None:
    leading = x.shape[:-1]
    pairs = zip(reversed(shape), reversed(leading), strict=False)
    if len(shape) > len(leading) or not all(own == other or own == 1 for own, other in pairs):
        raise ArgumentValueError(
            f"{_NAME}: {name}: expected axes that broadcast to {x_name}.shape[:-1], which is "
            f"{list(leading)}, got {list(shape)}"
        )


def _outputs(names: Sequence[str], whole_tables: bool, args: Args) -> dict[str, Layout]:
    cos, positions = args.cos, args.positions
    check_rows(_NAME, "cos", cos)
    check_array(_NAME, "sin", args.sin, cos.shape)
    check_switch(_NAME, "interleaved", args.interleaved)
    if positions is not None:
        check_array(_NAME, "positions", positions, dtypes=INDICES)
        if len(cos.shape) != 2:
            raise ArgumentValueError(
                f"{_NAME}: cos: expected a 2-D table for positions, got shape {list(cos.shape)}"
            )
    layouts = {}
    turned = (args.x, args.out_dtype, args.out), (args.key, args.key_dtype, args.key_out)
    for name, result, (x, out_dtype, out) in zip(names, _RESULTS, turned, strict=False):
        check_rows(_NAME, name, x)
        if whole_tables and (cos.shape[-1] % 2 or cos.shape[-1] > x.shape[-1]):
            raise ArgumentValueError(
                f"{_NAME}: cos.shape[-1]: expected an even width of at most {x.shape[-1]}, "
                f"got {cos.shape[-1]}"
            )
        if not whole_tables and 2 * cos.shape[-1] > x.shape[-1]:
            raise ArgumentValueError(
                f"{_NAME}: cos.shape[-1]: expected half the rotated width, so at most "
                f"{x.shape[-1] // 2} for {name}, got {cos.shape[-1]}"
            )
        if positions is None:
            _check_broadcast("cos.shape[:-1]", cos.shape[:-1], name, x)
        else:
            _check_broadcast("positions.shape", positions.shape, name, x)
        layouts[result] = result_layout(_NAME, x.shape, x.dtype, out_dtype, out)
    return layouts


def _broadcastable(plan: Plan, array: Array, x: Array, row_axes: int) -> Array:
    """The kernel folds surplus axes of `x` into one, and cannot broadcast along part of it."""
    unfolded = LEADING_AXES - 1 + row_axes
    own, wanted = array.shape[:-unfolded], x.shape[:-LEADING_AXES]
    if math.prod(own) in (1, math.prod(wanted)):
        return as_rows(plan, array, row_axes)
    expanded = plan.allocate(Layout((*wanted, *array.shape[-unfolded:]), array.dtype))
    plan.steps.append(Copy(expanded, array))
    return expanded


def _config(arrays: Sequence[Array], tables: Sequence[Array], form: Form) -> RowConfig:
    """Heads are narrow, so where they are not aligned, shorter vectors beat ragged ones."""
    if GENERAL.get():
        return rotary_config(ANY_WIDTH, 1)
    half, columns = tables[0].shape[-1] // (1 + form.whole_tables), 1 + form.interleaved
    sizes = [
        *(size for x in arrays for size in (x.shape[-1], *row_strides(x))),
        half * columns,
        *(size * (1 if form.whole_tables else columns) for x in tables for size in row_strides(x)),
    ]
    aligned = all(array.aligned for array in (*arrays, *tables))
    vec = math.gcd(full_length(*arrays), *sizes) if aligned else 1
    width = max(x.shape[-1] for x in arrays) - (0 if form.interleaved else half)
    return rotary_config(width, vec)


def _record_launch(
    plan: Plan, pairs: Sequence[tuple[Array, Array]], args: Args, whole_tables: bool
) -> None:
    x, cos, sin, positions = pairs[0][0], args.cos, args.sin, args.positions
    if positions:
        positions = _broadcastable(plan, positions, x, row_axes=0)
        cos, sin = as_rows(plan, cos), as_rows(plan, sin)
    else:
        cos, sin = (_broadcastable(plan, table, x, row_axes=1) for table in (cos, sin))
    arrays = [array for x, y in pairs for array in (as_rows(plan, x), y)]
    form = Form(len(pairs) == 2, bool(positions), args.interleaved, args.backward, whole_tables)
    config = _config(arrays, (cos, sin), form) if plan.device.type == "cuda" else None
    launch(plan, rotary_kernel(config, form), *arrays, cos, sin, positions, cos.shape[0])


def _record(whole_tables: bool, plan: Plan, args: Args) -> None:
    query, key, length = args.x, args.key, args.cos.shape[0]
    with (
        within_bounds(plan, f"{_NAME}: positions", args.positions, length, None, args.out),
        rows_to_write(plan, args.out) as y,
    ):
        pairs = [(query, y), (key, args.key_out)] if key else [(query, y)]
        are_alike = not key or query.shape[:-LEADING_AXES] == key.shape[:-LEADING_AXES]
        together = are_alike or max(len(x.shape) for x, _ in pairs) <= LEADING_AXES + 1
        for group in [pairs] if together else [pairs[:1], pairs[1:]]:
            _record_launch(plan, group, args, whole_tables)


def _batched(batch: Batch, item: Args) -> Batched | None:
    rank = max(len(x.shape) for x in (item.x, item.key) if x)
    ranks = {x: rank for x in (item.x, item.key) if x}
    if item.positions and item.positions.slot in batch.mapped:
        ranks[item.positions] = rank - 1
    elif not item.positions and batch.mapped & {item.cos.slot, item.sin.slot}:
        ranks |= {item.cos: rank, item.sin: rank}
    args = [padded(x, ranks[x]) if isinstance(x, Array) and x in ranks else x for x in item]
    return batch.stacking(args, ranks)


def _shards(args: Args) -> Axes:
    tables = [] if args.positions else [args.cos, args.sin]
    return by_rows([args.x, args.key, args.out, args.key_out, *tables], [args.positions])


def _define(names: Sequence[str], whole_tables: bool = False) -> tuple[Routine, Op]:
    routine = Routine(
        _NAME,
        Args,
        partial(_outputs, names, whole_tables),
        partial(_record, whole_tables),
        results=_RESULTS[: len(names)],
        labels={"x": names[0], "key": "x[1]"},
        batched=_batched,
        shards=_shards,
        formula=partial(formulas.rotary, whole_tables),
    )

    def save(args: tuple[Any, ...], outputs: Any) -> Sequence[Any]:
        return *args[2:6], args[0].dtype, None if args[1] is None else args[1].dtype

    def gradients(ctx: Context, dy: Any, dkey: Any = None) -> Any:
        if ctx.needs_grad[2] or ctx.needs_grad[3]:
            raise UnsupportedError(
                f"{_NAME}: cos and sin have no gradient; pass ones that need none"
            )
        rest = *ctx.saved[:4], True, *ctx.saved[4:], None, None
        if dy is None:
            return None, None if dkey is None else routine(dkey, dkey, *rest)[1]
        if dkey is None and len(names) == 2:
            return routine(dy, dy, *rest)[0], None
        return routine(dy, dkey, *rest)

    op = BuiltinOp(_NAME, routine, gradients, save=save)
    op.takes_none = len(names) == 2  # the weights before an unused result must not decay
    return routine, op


_one, _one_op = _define(["x"])
_two, _two_op = _define(["x[0]", "x[1]"])
_whole, _whole_op = _define(["x[0]", "x[1]"], whole_tables=True)
OF_PAIRS = {_two: False, _whole: True}  # for queries and keys, with whether the tables are whole
