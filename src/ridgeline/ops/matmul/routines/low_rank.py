"""The thin products of the LoRA adapters whose layers share an input, on PyTorch's tensors.

The adapters are stacked: each has a span of the ranks, padded with zeros. With a seed, each also
has a mask of dropout, which is never stored. No product scales what dropout keeps.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ....arrays.library import library_of
from ....arrays.plan import Array, Layout, Plan
from ....arrays.routine import CPU_PLAN, Routine
from ....errors import ArgumentValueError
from ...operands import check_array
from ..planning import thin
from ..planning.signature import HALVES
from ..planning.thin import Dropout, Patch, dense
from ..shapes import check_extents

LEVELS = 2**15  # an element is dropped if its random number, below this, is below the threshold
WIDTH_MULTIPLE = 8

_OP, _WORD = "LoRA", 2**32 - 1


class Form(NamedTuple):
    """All but the tensors."""

    outputs: tuple[int, ...]  # of each layer
    adapters: tuple[tuple[int, int, float], ...]  # the layer, the rank and the scale of each
    threshold: int = 0

    @property
    def span(self) -> int:
        """The kernels take up to 64 ranks at a time."""
        rank = max(rank for _, rank, _ in self.adapters)
        return rank + -rank % (64 if rank > 64 else 16)

    @property
    def ranks(self) -> int:
        return self.span * len(self.adapters)

    def spans(self) -> Iterator[tuple[int, int, int, float]]:
        """Each adapter's first rank, before its own fields."""
        return ((at * self.span, *fields) for at, fields in enumerate(self.adapters))


def kept(seed: Any, adapter: int, rows: int, width: int, threshold: int) -> Any:
    """The (rows, width) booleans that thin.cuh makes, by the framework's own ops."""
    library = library_of([seed])
    vectors, down = library.arange(width // 8, seed), library.arange(rows, seed)[:, None]
    state: Any = vectors, down & ~8, adapter, 0
    for round in range(7):
        # An int64 product may wrap round, which leaves its bits as they are.
        first, second = state[0] * 0xD2511F53, state[2] * 0xCD9E8D57
        low, high = (seed & _WORD) + round * 0x9E3779B9, (seed >> 32) + round * 0xBB67AE85
        words = second >> 32 ^ state[1] ^ low, second, first >> 32 ^ state[3] ^ high, first
        state = [word & _WORD for word in words]
    turned = [(word | word << 32) >> (down & 8) for word in state]
    numbers = [word >> shift & LEVELS - 1 for word in turned for shift in (0, 16)]
    return library.module.stack([x >= threshold for x in numbers], -1).reshape(rows, width)


def _dropped(form: Form, seed: Any, first: int, x: Any) -> Any:
    """`x`, as the adapter whose ranks start there has it."""
    if seed is None:
        return x
    return x.where(kept(seed, first // form.span, len(x), x.shape[1], form.threshold), 0)


def has_kernels(plan: Plan, form: Form, x: Array, *widths: int) -> bool:
    """Otherwise the framework's own ops run."""
    are_vectors = all(n and n % WIDTH_MULTIPLE == 0 for n in (*form.outputs, *widths))
    return plan.device.type == "cuda" and x.dtype in HALVES and are_vectors


def _routine(
    form: Form,
    inputs: Sequence[str],
    results: int,
    layouts: Callable[..., list[Layout]],
    launch: Callable[..., bool],
    formula: Callable[..., list[Any]],
) -> Routine:
    """The functions take the form and the inputs. `launch` also takes a plan and the results."""
    outs, second = [f"out{at}" for at in range(results)], int(inputs[1] != "seed")

    def outputs(*args: Any) -> dict[str, Layout]:
        return dict(zip(outs, layouts(form, *args[: len(inputs)]), strict=True))

    def record(plan: Plan, *args: Any) -> None:
        given, targets = args[: len(inputs)], args[len(inputs) :]
        if not launch(form, plan, targets, *given):
            plan.compute(partial(formula, form), given, *targets)

    return Routine(
        _OP, [*inputs, *outs], outputs, record, results=outs, second=second, formula=CPU_PLAN
    )


def _check_seed(seed: Any, width: int) -> None:
    if seed is not None:
        check_array(_OP, "seed", seed, (1,), ["int64"])
        if width % WIDTH_MULTIPLE:
            raise ArgumentValueError(
                f"{_OP}: expected whole vectors for dropout, got {width} inputs"
            )


def _check_dys(form: Form, like: Array, dys: Sequence[Array]) -> None:
    for dy, outputs in zip(dys, form.outputs, strict=True):
        check_array(_OP, "dy", dy, (like.shape[0], outputs), [like.dtype])


def _of_adapters(plan: Plan, form: Form, dys: Sequence[Array]) -> list[Array]:
    given = [dense(plan, dy) for dy in dys]
    return [given[layer] for layer, *_ in form.adapters]


# The forward


def _stack_layouts(form: Form, x: Array, seed: Any, *factors: Array) -> list[Layout]:
    (rows, width), ranks = x.shape, form.ranks
    check_array(_OP, "x", x)
    check_extents(_OP, {"rows": rows, "inputs": width, "outputs": max(form.outputs)})
    _check_seed(seed, width)
    for a, b, (layer, rank, _) in zip(factors[::2], factors[1::2], form.adapters, strict=True):
        check_array(_OP, "a", a, (rank, width))
        check_array(_OP, "b", b, (form.outputs[layer], rank))
    shapes = [(ranks, width), (ranks, max(form.outputs)), (rows, ranks)]
    return [Layout(shape, x.dtype) for shape in (*shapes, *((n, ranks) for n in form.outputs))]


def _launch_stack(form: Form, plan: Plan, outs: Any, x: Array, seed: Any, *factors: Any) -> bool:
    if not has_kernels(plan, form, x, width := x.shape[1]):
        return False
    (stacked, turned, reduced, *bs), span, ranks = outs, form.span, form.ranks
    patches, factors = [], tuple(dense(plan, factor) for factor in factors)
    owners = [layer for layer, *_ in form.adapters]
    for at, (first, layer, rank, scale) in enumerate(form.spans()):
        (a, b), n, pitch = factors[2 * at : 2 * at + 2], form.outputs[layer], turned.shape[1]
        # A layer's first and last adapter also clear the other layers' columns.
        start = first if layer in owners[:at] else 0
        columns = (first + span if layer in owners[at + 1 :] else ranks) - start
        places = (first * pitch, pitch, span, pitch), (start, ranks, n, columns)
        patches += [
            Patch(a, stacked, (first * width, width, span, width), (rank, width, 0), (0, width, 1)),
            Patch(b, turned, places[0], (rank, n, 0), (0, 1, rank), scale=scale),
            Patch(b, bs[layer], places[1], (n, rank, first - start), (0, rank, 1), scale=scale),
        ]
    for b in (b for layer, b in enumerate(bs) if layer not in owners):
        patches.append(Patch(factors[-1], b, (0, ranks, b.shape[0], ranks), (0, 0, 0), (0, 0, 0)))
    thin.record_patches(plan, patches)
    dropout = seed and Dropout(seed, form.threshold)
    thin.record_forward(plan, [dense(plan, x)] * len(owners), stacked, reduced, dropout)
    return True


def _stack(form: Form, x: Any, seed: Any, *factors: Any) -> list[Any]:
    stacked, turned = (x.new_zeros(form.ranks, n) for n in (x.shape[1], max(form.outputs)))
    bs = [x.new_zeros(n, form.ranks) for n in form.outputs]
    for at, (first, layer, rank, scale) in enumerate(form.spans()):
        own, (a, b) = slice(first, first + rank), factors[2 * at : 2 * at + 2]
        stacked[own], bs[layer][:, own] = a, b.float() * scale
        turned[own, : len(b)] = bs[layer][:, own].T
    parts = [(0, stacked)] if seed is None else enumerate(stacked.split(form.span))
    reduced = [_dropped(form, seed, at * form.span, x) @ a.T for at, a in parts]
    return [stacked, turned, library_of([x]).module.cat(reduced, 1), *bs]


@lru_cache(maxsize=256)
def stack(form: Form) -> Routine:
    """It takes `x`, a seed or None, and each adapter's A and B.

    In the dtype of `x`, it gives the stacked A; the scaled B's, transposed and stacked;
    `dropout(x) @ A.T`; and for each layer the (outputs, ranks) that take that to its term.
    """
    factors = [f"{name}{at}" for at in range(len(form.adapters)) for name in "ab"]
    functions = _stack_layouts, _launch_stack, _stack
    return _routine(form, ["x", "seed", *factors], 3 + len(form.outputs), *functions)


# The gradient of `x @ A.T`


def _dreduced_layouts(form: Form, reduced: Array, turned: Array, *dys: Array) -> list[Layout]:
    _check_dys(form, reduced, dys)
    return [Layout(reduced.shape, reduced.dtype)]


def _launch_dreduced(form: Form, plan: Plan, outs: Any, _: Any, turned: Array, *dys: Any) -> bool:
    if runs := has_kernels(plan, form, turned):
        thin.record_forward(plan, _of_adapters(plan, form, dys), dense(plan, turned), *outs)
    return runs


def _dreduced(form: Form, _: Any, turned: Any, *dys: Any) -> list[Any]:
    pairs = zip((dys[layer] for layer, *_ in form.adapters), turned.split(form.span), strict=True)
    return [library_of(dys).module.cat([dy @ b[:, : dy.shape[1]].T for dy, b in pairs], 1)]


@lru_cache(maxsize=256)
def dreduced(form: Form) -> Routine:
    """It takes the third and second results of `stack`, and the gradient of each layer's output."""
    inputs = ["reduced", "turned", *(f"dy{at}" for at in range(len(form.outputs)))]
    return _routine(form, inputs, 1, _dreduced_layouts, _launch_dreduced, _dreduced)


# The adapters' part of the gradient of `x`, with dropout. Without, it is a plain product.


def _dx_layouts(form: Form, dreduced: Array, a: Array, seed: Array) -> list[Layout]:
    _check_seed(seed, a.shape[1])
    return [Layout((dreduced.shape[0], a.shape[1]), a.dtype)]


def _launch_dx(form: Form, plan: Plan, outs: Any, dreduced: Array, a: Array, seed: Array) -> bool:
    if runs := has_kernels(plan, form, a, a.shape[1]):
        operands = dense(plan, dreduced), dense(plan, a), len(form.adapters)
        thin.record_dgrad(plan, *operands, Dropout(seed, form.threshold), *outs)
    return runs


def _dx(form: Form, dreduced: Any, a: Any, seed: Any) -> list[Any]:
    parts = enumerate(zip(dreduced.split(form.span, 1), a.split(form.span), strict=True))
    terms = [_dropped(form, seed, at * form.span, x.float() @ y.float()) for at, (x, y) in parts]
    return [library_of([a]).module.stack(terms).sum(0).to(a.dtype)]


@lru_cache(maxsize=256)
def dropped_dx(form: Form) -> Routine:
    """It takes the result of `dreduced`, the stacked A and the seed."""
    return _routine(form, ["dreduced", "a", "seed"], 1, _dx_layouts, _launch_dx, _dx)


# The factors' gradients


def _wanted(form: Form, flags: Sequence[bool]) -> Iterator[tuple[bool, int, int, int, float]]:
    """For each gradient, whether it is a B's, before its adapter's span."""
    every = ((is_b, *span) for span in form.spans() for is_b in (False, True))
    return (x for x, is_wanted in zip(every, flags, strict=True) if is_wanted)


def _dfactor_layouts(flags: Any, form: Form, x: Array, *rest: Any) -> list[Layout]:
    check_array(_OP, "x", x, (rest[0].shape[0], x.shape[1]), [rest[0].dtype])
    _check_seed(rest[2], x.shape[1])
    _check_dys(form, x, rest[3:])
    return [
        Layout((form.outputs[layer], rank) if is_b else (rank, x.shape[1]), "float32")
        for is_b, _, layer, rank, _ in _wanted(form, flags)
    ]


def _launch_dfactors(flags: Any, form: Form, plan: Plan, outs: Any, x: Array, *rest: Any) -> bool:
    if not has_kernels(plan, form, x, x.shape[1]):
        return False
    (reduced, dreduced, seed, *dys), sums, patches = rest, {}, []
    if any(flags[1::2]):
        sums[True] = thin.record_wgrad(plan, _of_adapters(plan, form, dys), dense(plan, reduced))
    if any(flags[::2]):
        wides, dropout = (
            [dense(plan, x)] * len(form.adapters),
            seed and Dropout(seed, form.threshold),
        )
        sums[False] = thin.record_wgrad(plan, wides, dense(plan, dreduced), dropout)
    for out, (is_b, first, _, _, scale) in zip(outs, _wanted(form, flags), strict=True):
        (partials, splits), (rows, columns) = sums[is_b], out.shape
        pitch = partials.shape[1]
        walk = (first * pitch, 1, pitch) if is_b else (first * pitch, pitch, 1)
        where = (0, columns, rows, columns), (rows, columns, 0), walk, (splits, form.ranks * pitch)
        patches.append(Patch(partials, out, *where, scale if is_b else 1.0))
    thin.record_patches(plan, patches)
    return True


def _dfactors(flags: Any, form: Form, x: Any, *rest: Any) -> list[Any]:
    (reduced, dreduced, seed, *dys), found = rest, []
    for is_b, first, layer, rank, scale in _wanted(form, flags):
        own = (reduced if is_b else dreduced)[:, first : first + rank].float()
        wide = (dys[layer] if is_b else _dropped(form, seed, first, x)).float()
        found.append(wide.T @ own * scale if is_b else own.T @ wide)
    return found


@lru_cache(maxsize=256)
def dfactors(form: Form, flags: tuple[bool, ...]) -> Routine:
    """In float32, for those of each adapter's A and B that are flagged.

    It takes `x`, `dropout(x) @ A.T` and its gradient, the seed, and each layer's `dy`.
    """
    inputs = ["x", "reduced", "dreduced", "seed", *(f"dy{at}" for at in range(len(form.outputs)))]
    functions: Any = [partial(f, flags) for f in (_dfactor_layouts, _launch_dfactors, _dfactors)]
    return _routine(form, inputs, sum(flags), *functions)
