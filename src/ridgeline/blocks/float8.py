"""Linear layers and gated MLPs whose three products run in float8.

The operands have the types and scales of `quantize`. A weight is cast from its own dtype each time
that it is used, so no cast can be stale and none is kept. Its gradient leaves the GEMM in that
dtype too. For the backward, an input is kept only as its transposed cast.
"""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays.interception import current_tracer
from ..arrays.library import needs_formula
from ..arrays.opaque import constant, opaque
from ..arrays.routine import Routine
from ..arrays.torch_autograd import is_transformed
from ..errors import RidgelineWarning, UnsupportedError
from ..ops.matmul.planning.scales import BLOCK
from ..ops.matmul.routines import quantize as casts
from ..ops.matmul.routines.gemm import FIRST_WITH_FLOAT8, Options, gemm_of
from ..spec.dtypes import dtype_name
from ..system import cuda
from .backward import as_now, as_outputs, needs_gradient, of_used, without_autocast
from .linear import Linear, product_dtype, rows_of, shaped_like
from .products import adding, is_tuned

# On an H100, casts take about 370 / inputs + 370 / outputs + 550 / tokens of the time that float8
# saves in a layer's products. That is from their bytes and FLOPs. These limits keep it below one.
FEWEST_TOKENS, NARROWEST = 2048, 576  # the latter for inputs * outputs / (inputs + outputs)
UNTUNED = "the float8 GEMM is tuned only for Hopper"


def has_whole_tiles(outputs: int, inputs: int) -> bool:
    return min(outputs, inputs) > 0 and outputs % BLOCK == inputs % BLOCK == 0


def is_wide(outputs: int, inputs: int) -> bool:
    return inputs * outputs >= NARROWEST * (inputs + outputs)


def lack_of(device: torch.device) -> str | None:
    """Why it cannot compute in float8, if it is a GPU."""
    gpu = cuda.gpu(device.index or 0) if device.type == "cuda" else None
    if gpu is None or gpu.capability >= FIRST_WITH_FLOAT8:
        return None
    needs = f"precision='float8' needs sm_{FIRST_WITH_FLOAT8} or later"
    return f"{needs}, and {gpu.name} is {gpu.architecture}"


@constant
def _serves(device: torch.device) -> bool:
    """A model may have been moved since `kernelize`."""
    if lack := lack_of(device):
        raise UnsupportedError(f"{lack}; call rl.kernelize(model) again without it")
    if device.type == "cpu" or is_tuned(device):
        return True
    warnings.warn(f"layers stay in 16 bits, since {UNTUNED}", RidgelineWarning, stacklevel=1)
    return False


def takes(x: Tensor, layers: Sequence[Linear]) -> bool:
    """Whether these layers run in float8 together, for as many tokens as `x` has."""
    for layer in layers:
        if not layer.is_float8 or layer.weight.dtype is not layers[0].weight.dtype:
            return False
        if not has_whole_tiles(*layer.weight.shape):  # it may have been pruned since
            return False
    if not _serves(x.device) or is_transformed() or current_tracer():
        return False
    return x.numel() >= FEWEST_TOKENS * x.shape[-1] > 0


def fuses(x: Tensor, activation: str, inward: Sequence[Linear], down: Linear) -> bool:
    """A bias on the way in would need the gradient that `gated_mlp` never writes in 16 bits."""
    is_plain = activation in casts.GATES and all(layer.bias is None for layer in inward)
    return is_plain and takes(x, (*inward, down))


class Cast(NamedTuple):
    values: Any  # (rows, K)
    scales: Any  # (rows, K / BLOCK), or with a row for each BLOCK rows

    def rows(self, start: int, stop: int) -> "Cast":
        """Of one with a scale for each tile."""
        return Cast(self.values[start:stop], self.scales[start // BLOCK : stop // BLOCK])


class Kept(NamedTuple):
    """Of an input, for the weights' gradients. If none is wanted, all are None."""

    values: Any  # turned
    scales: Any
    row_scales: Any


@opaque
def _run_cast(*args: Any) -> Any:
    return casts.quantize(*args, *[None] * (len(casts.quantize.names) - len(args)))


def _cast(
    mode: int,
    sources: Sequence[Tensor],
    lies: bool,
    turns: bool,
    activation: str | None = None,
    input_scales: Tensor | None = None,
) -> tuple[Cast, Cast, Cast]:
    """As it lies, turned, and the turned gated product."""
    lying, scales, *rest = _run_cast(mode, activation, lies, turns, input_scales, *sources)
    return Cast(lying, scales.T if lies else None), Cast(*rest[:2]), Cast(*rest[2:])


def _cast_input(x: Tensor, trains: bool) -> tuple[Cast, Kept]:
    rows, turned, _ = _cast(casts.ACTIVATIONS, [rows_of(x)], True, trains)
    return rows, Kept(*turned, rows.scales.T if trains else None)


def _lies_turned(weights: Sequence[Tensor]) -> bool:
    return len(weights) == 1 and weights[0].stride(0) == 1


def _cast_weights(weights: Sequence[Tensor], turns: bool) -> Cast:
    if _lies_turned(weights):
        weights, turns = [weights[0].T], not turns
    return _cast(casts.WEIGHTS, weights, not turns, turns)[int(turns)]


@cache
def _gemm(addends: int, dtype: torch.dtype) -> Routine:
    options = Options("linear", dtype_name(dtype), extras=("scale_a", "scale_b"))
    return gemm_of(adding(addends), options).routine


@opaque
def _run_gemm(dtype: torch.dtype, *arrays: Tensor) -> Any:
    return _gemm(len(arrays) - 4, dtype)(*arrays, None)


def _product(a: Cast, b: Cast, dtype: torch.dtype, *addends: Tensor | None) -> Tensor:
    """`a @ b.T`, plus what broadcasts against that."""
    given = [addend for addend in addends if addend is not None]
    y: Tensor = _run_gemm(dtype, a.values, b.values, a.scales, b.scales, *given)
    return y


def _wgrads(dy: Cast, x: Cast, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """From the turned casts. Each has its weight's layout, or autograd would copy it."""
    if _lies_turned(weights):
        return [_product(x, dy, weights[0].dtype).T]
    return torch.split(_product(dy, x, weights[0].dtype), [weight.shape[0] for weight in weights])


def _check_is_first_derivative(*dys: Tensor) -> None:
    if needs_formula(*dys):
        raise UnsupportedError(
            "a float8 layer's backward cannot be differentiated or batched: call "
            "rl.kernelize(model) again without precision='float8'"
        )


def _project(
    dtype: torch.dtype, trains: bool, x: Tensor, parts: Sequence[Any]
) -> tuple[list[Tensor], Kept]:
    """`parts` are each layer's weight and bias."""
    rows, kept = _cast_input(x, trains)
    matrix, ys, start = _cast_weights(parts[::2], False), [], 0
    for weight, bias in zip(parts[::2], parts[1::2], strict=True):
        own = matrix if len(parts) == 2 else matrix.rows(start, start + weight.shape[0])
        ys.append(shaped_like(x, _product(rows, own, dtype, bias)))
        start += weight.shape[0]
    return ys, kept


class _Projected(torch.autograd.Function):
    """In the backward, the layers are one: a single product gives all their weights' gradients."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, trains: bool, x: Tensor, *parts: Any) -> Any:
        with torch.no_grad():  # autograd does this itself, but not while it is traced
            ys, kept = _project(dtype, trains, x, parts)
        ctx.save_for_backward(*kept, *parts)
        ctx.settings = trains, x.dtype
        return as_outputs(ctx, ys)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *dys: Tensor) -> Any:
        if any(dy is None for dy in dys):
            return tuple(of_used(_Projected, ctx, dys, [2] * len(dys), 3))
        _check_is_first_derivative(*dys)
        (values, scales, row_scales, *parts), (trains, dtype) = ctx.saved_tensors, ctx.settings
        wants, weights, given = ctx.needs_input_grad, parts[::2], [rows_of(dy) for dy in dys]
        dx, found = None, [None for _ in parts]
        if wants[2] or trains:
            rows, turned, _ = _cast(casts.GRADIENTS, given, wants[2], trains, None, row_scales)
        if wants[2]:
            dx = shaped_like(dys[0], _product(rows, _cast_weights(weights, True), dtype))
        dweights = _wgrads(turned, Cast(values, scales), weights) if trains else ()
        for at, dy in enumerate(given):
            if wants[3 + 2 * at]:
                found[2 * at] = dweights[at]  # type: ignore[call-overload]
            if wants[4 + 2 * at]:
                found[2 * at + 1] = dy.sum(0, dtype=parts[2 * at + 1].dtype)
        return None, None, dx, *found


def projected(x: Tensor, layers: Sequence[Linear]) -> Sequence[Tensor]:
    """Like the block of that name, for up to three layers that `takes` accepts."""
    dtype = product_dtype(x)
    parts: Any = [part for layer in layers for part in (as_now(layer.weight), layer.bias)]
    if not needs_gradient(x, *parts):
        return _project(dtype, False, x, parts)[0]
    ys: Sequence[Tensor] = _Projected.apply(dtype, needs_gradient(*parts[::2]), x, *parts)  # type: ignore[no-untyped-call]
    return ys


def _gated(
    settings: Any, residual: Any, x: Tensor, down: Tensor, bias: Any, *inward: Tensor
) -> tuple[Tensor, Tensor, Kept]:
    """The result, the gate beside the up projection, and what is kept of `x`."""
    activation, inner, dtype, trains = settings
    rows, kept = _cast_input(x, trains)
    halves = _product(rows, _cast_weights(inward, False), inner)
    gated = _cast(casts.GATED, [halves], True, False, activation)[0]
    y = _product(gated, _cast_weights([down], False), dtype, bias, rows_of(residual))
    return shaped_like(x, y), halves, kept


class _GatedMlp(torch.autograd.Function):
    """The activation runs inside the casts, so the gated product and its like exist only cast."""

    @staticmethod
    def forward(ctx: Any, settings: Any, residual: Any, x: Tensor, *parts: Any) -> Tensor:
        with torch.no_grad():
            y, halves, kept = _gated(settings, residual, x, *parts)
        ctx.save_for_backward(*kept, halves, *parts)
        ctx.settings = *settings, x.dtype
        return y.detach()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> Any:
        _check_is_first_derivative(dy)
        values, scales, row_scales, halves, down, bias, *inward = ctx.saved_tensors
        (activation, inner, _, trains, dtype), wants = ctx.settings, ctx.needs_input_grad
        rows, turned, _ = _cast(casts.GRADIENTS, [rows_of(dy)], True, wants[3], None, row_scales)
        dgated = _product(rows, _cast_weights([down], True), inner)
        rows, dhalves, gated = _cast(
            casts.GATED_GRADIENTS, [halves, dgated], True, trains, activation
        )
        del dgated
        dx, ddown, dinward = None, None, [None for _ in inward]
        if wants[2]:
            dx = shaped_like(dy, _product(rows, _cast_weights(inward, True), dtype))
        del rows
        if wants[3]:
            (ddown,) = _wgrads(turned, gated, [down])
        if any(wants[5:]):
            found = _wgrads(dhalves, Cast(values, scales), inward)
            dinward = [found[at] if wants[5 + at] else None for at in range(len(inward))]  # type: ignore[misc]
        dbias = rows_of(dy).sum(0, dtype=bias.dtype) if wants[4] else None
        return None, dy if wants[1] else None, dx, ddown, dbias, *dinward


def gated_mlp(
    x: Tensor, activation: str, inward: Sequence[Linear], down: Linear, residual: Tensor | None
) -> Tensor:
    """Like the block of that name, for what `fuses` accepts."""
    dtype, weights, addend = product_dtype(x), [as_now(layer.weight) for layer in inward], None
    inner = dtype if dtype.itemsize == 2 else torch.bfloat16
    is_whole = residual is not None and residual.shape == (*x.shape[:-1], down.weight.shape[0])
    if residual is not None and is_whole and residual.dtype in (dtype, torch.float32):
        # torch.compile cannot trace an autograd function that gets one tensor twice.
        addend, dtype = residual.view_as(x) if residual is x else residual, residual.dtype
    settings = activation, inner, dtype, needs_gradient(down.weight, *weights)
    given: Any = addend, x, as_now(down.weight), down.bias, *weights
    y = _GatedMlp.apply(settings, *given) if needs_gradient(*given) else _gated(settings, *given)[0]  # type: ignore[no-untyped-call]
    return y if residual is None or addend is not None else residual + y
