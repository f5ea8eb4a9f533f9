"""RMSNorm and LayerNorm, alone and around a residual sum."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import blocks
from ..nn.autocast import widened_dtype
from ..recording.graph import Node, Role, ancestors, map_nodes
from .algebra import ONE, Differs, Formula, Sum, as_sum, function, native_norm, normalized
from .fusion import (
    LAYER_NORM,
    RESIDUAL,
    RMS_NORM,
    TOKENS,
    Draw,
    Fusion,
    Sample,
    fit,
    fusion,
    result_dtype,
)
from .patterns import VIEWS, Reader, bound, is_state_tensor, operation

_USUAL_WIDTH = 64
_NARROWEST = 16  # in narrower rows a gradient's terms cancel, and its error says little


class Constants(NamedTuple):
    eps: float
    offset: float
    is_centered: bool


# Running


def norm_for(x: Tensor, dtype: torch.dtype, sizes: Any, *operand: Any) -> blocks.Norm | None:
    """For rows of that dtype and those `sizes`, which come from `x`. None if no kernel fits."""
    weight, bias, shape, constants, sources = operand
    if not fit(weight, bias) or (shape is not None and tuple(shape) != sizes):
        return None
    if (weight is not None and weight.shape != sizes) or (bias is not None and bias.shape != sizes):
        return None
    if len(sizes) > 1:
        weight, bias = [None if part is None else part.flatten() for part in (weight, bias)]
    found = result_dtype(sources, dtype, x)
    eps, offset, is_centered = constants
    return blocks.Norm(weight, bias, eps, offset, is_centered, found) if found else None


def run_norm(x: Any, operand: tuple[Any, ...]) -> Any:
    shape = operand[2]
    axes = 1 if shape is None else len(shape)
    if not fit(x) or x.ndim < max(axes, 1):
        return None
    if not (norm := norm_for(x, x.dtype, x.shape[-axes:], *operand)):
        return None
    if axes > 1:
        return (blocks.norm(x.flatten(-axes), norm).view(x.shape),)
    if shape is not None or x.is_contiguous():
        return (blocks.norm(x, norm),)
    # Elementwise code keeps its input's layout, and a later `view` may count on that.
    if x.ndim > 2 and _lies_in_order(turned := x.transpose(-3, -2)):
        return (blocks.norm(turned, norm).transpose(-3, -2),)
    return (blocks.norm(x, norm),) if _lies_in_order(x) else None


def _lies_in_order(x: Tensor) -> bool:
    """As a contiguous tensor does, or a slice of one."""
    if x.is_contiguous():
        return True
    inner = 1
    for size, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if size != 1:
            if stride < inner:
                return False
            inner = stride
    return x.stride(-1) == 1


def _original_keeps(x: Tensor, operand: tuple[Any, ...], native: str | None) -> bool:
    """Whether autograd saves `x` itself there. `native` is PyTorch's norm, if that takes `x`."""
    if x.dtype == torch.float32:
        return x.requires_grad and (operand[2] is not None or not operand[3].is_centered)
    is_one_kernel = native == "layer_norm" or (native == "rms_norm" and x.is_cuda)
    return is_one_kernel and not widened_dtype(str(native), x)


def run_norm_of_shared(x: Any, operand: tuple[Any, ...], native: str | None) -> Any:
    """The kernel saves its input. Where the original does not, `x += f(norm(x))` is allowed."""
    if torch.is_grad_enabled() and fit(x) and not _original_keeps(x, operand, native):
        is_saved = x.requires_grad or any(y is not None and y.requires_grad for y in operand[:2])
        x = x.clone() if is_saved else x
    return run_norm(x, operand)


def run_add_and_norm(first: Any, second: Any, operand: tuple[Any, ...]) -> Any:
    if not fit(first, second) or first is None or second is None:
        return None
    x, residual = (second, first) if first.dtype == torch.float32 else (first, second)
    if x.ndim and blocks.can_add(x, residual) and x.is_contiguous() and residual.is_contiguous():
        norm = norm_for(x, residual.dtype, x.shape[-1:], *operand)
        return norm and blocks.add_norm(x, residual, norm)
    total = first + second
    normed = run_norm(total, operand)
    return normed and (*normed, total)


def run_add_and_norm_of_shared(first: Any, second: Any, operand: Any, native: str | None) -> Any:
    if not (found := run_add_and_norm(first, second, operand)):
        return None
    y, total = found
    is_free = y.requires_grad and not _original_keeps(total, operand, native)
    return y, total.clone() if is_free else total


def run_norm_beside_input(x: Any, operand: tuple[Any, ...]) -> Any:
    if fit(x) and x.ndim and x.is_contiguous() and blocks.takes_own_backward(x):
        norm = norm_for(x, x.dtype, x.shape[-1:], *operand)
        return norm and blocks.norm_beside_input(x, norm)
    normed = run_norm(x, operand)
    return normed and (*normed, x)


def same_tensor(x: Any) -> Any:
    return x


# Recognising


def _input_of(reader: Reader, statistic: Node) -> Any:
    """`x`, from `mean(x**2)`, `mean((x - mean(x))**2)` or a norm of PyTorch's."""
    x = reader.uncast(statistic.args[0] if statistic.args else statistic.kwargs.get("input"))
    if operation(statistic) != "mean":
        return x
    if operation(x) not in ("pow", "square", "mul") or not x.args:
        return None
    x = reader.uncast(x.args[0])
    given = bound(x, "sub", "input", "other")
    is_centered = given and operation(reader.uncast(given[1])) == "mean"
    return reader.uncast(given[0]) if given and is_centered else x


def _eps_in(found: Sum) -> float | None:
    groups = [x[1] for x in found.factors() if type(x) is tuple and x[0] == "group"]
    return dict(groups[0].terms).get(ONE, 0) if len(groups) == 1 else None


def _as_norm(x: Node, found: Sum) -> tuple[Node | None, Node | None, Constants] | None:
    """Its weight, bias and constants, if it is `normalized(x) * (weight + offset) + bias`."""
    tensors = [factor for factor in found.factors() if is_state_tensor(factor) and factor is not x]
    terms, eps = dict(found.terms), _eps_in(found)
    bias = next((b for b in tensors if frozenset({(b, 1)}) in terms), None)
    weight = next((w for w in tensors if w is not bias), None)
    if eps is None or eps < 0:
        return None
    for is_centered in (False, True):
        y = normalized(as_sum(x), eps, is_centered)
        plain = next(product for product, scale in y.terms if scale == 1)
        offset = terms.get(plain, 0) if weight else 0
        y = y * (as_sum(weight) + offset) if weight else y
        if (y + as_sum(bias) if bias else y) == found:
            return weight, bias, Constants(eps, float(offset), is_centered)
    return None


def width_of(norm: Fusion) -> tuple[int, ...] | None:
    """The axes that it normalises, where the module tells."""
    weight, bias, shape, *_ = norm.replacement.operands[1]
    held = next((part.value.shape for part in (weight, bias) if part), None)
    sizes = held or map_nodes(shape, lambda node: node.value)
    is_known = isinstance(sizes, tuple | list) and all(type(size) is int for size in sizes)
    return tuple(sizes) if is_known else None


def sample_of(norm: Fusion, draw: Draw, sizes: tuple[int, ...]) -> Sample:
    """Its own operands: not the input."""
    weight, bias, shape, *_ = norm.replacement.operands[1]
    found = {part: draw(sizes) for part in (weight, bias) if part}
    return found | ({shape: sizes} if type(shape) is Node else {})


def _samples(norm: Fusion, draw: Draw, *inputs: Node) -> Iterator[Sample]:
    sizes = width_of(norm) or (_USUAL_WIDTH,)
    if math.prod(sizes) < _NARROWEST and type(norm.replacement.operands[1][2]) not in (tuple, list):
        sizes = (_USUAL_WIDTH,)
    rows = {x: draw((*TOKENS, math.prod(sizes)), (1e-3, 1e2)).view(*TOKENS, *sizes) for x in inputs}
    yield rows | sample_of(norm, draw, sizes)


def _is_shared(reader: Reader, x: Node, result: Node) -> bool:
    """Whether code outside the recording, or an operation in it, could write to `x`."""

    def is_alias(y: Node) -> bool:
        return operation(y) in (*VIEWS, "getattr", "unpacked") or bool(reader.cast(y))

    def escapes(y: Node) -> bool:
        users = (z for z in reader.tensor_users(y) if z is not result)
        return any(not z or z.role is not Role.PURE or (is_alias(z) and escapes(z)) for z in users)

    while is_alias(x) and type(x.args[0]) is Node:
        x = x.args[0]
    writes = any(y.role is Role.IN_PLACE for y in reader.graph.nodes)
    return not x.is_dynamic or writes or escapes(x)


def _norm_at(reader: Reader, statistic: Node) -> Fusion | None:
    if type(x := _input_of(reader, statistic)) is not Node:
        return None
    formula, native = Formula(reader, x, opens_all=True), native_norm(statistic)
    shape: Any = native[1] if native else None
    if type(shape) in (tuple, list) and len(shape) == 1 and reader.is_width(shape[0], x):
        shape = None
    for result, found in formula.results(statistic):
        if operation(result) == "dropout":  # an idle one, which is no part of the norm
            continue
        if (parts := _as_norm(x, found)) and (sources := formula.dtype(result)):
            weight, bias, constants = parts
            call: Any = run_norm, x, (weight, bias, shape, constants, sources)
            if _is_shared(reader, x, result):
                takes_x = native and x in statistic.inputs
                call = run_norm_of_shared, *call[1:], operation(statistic) if takes_x else None
            norm = fusion(
                reader,
                LAYER_NORM if constants.is_centered else RMS_NORM,
                call,
                [result],
                lambda draw: _samples(norm, draw, x),  # type: ignore[arg-type]  # noqa: B023
            )
            if norm:
                return norm
    return None


def norms(reader: Reader) -> list[Fusion]:
    statistics = reader.find("mean", "var", "rms_norm", "layer_norm")
    return [norm for statistic in statistics if (norm := _norm_at(reader, statistic))]


def around_residual(reader: Reader, norm: Fusion) -> Fusion | None:
    """The norm with the sum that makes its input, or with the sum that later takes that input."""
    (x, operand, *native), (result,) = norm.replacement.operands, norm.replacement.outputs
    others = [user for user in reader.tensor_users(x) if user not in norm.replacement.nodes]
    if x in ancestors(operand):
        return None

    if any(user and user.role is Role.IN_PLACE for user in others):
        return None
    given = bound(x, "add", "input", "other")
    if given and all(
        type(y) is Node and y.role is not Role.STATE and y.kind is not tuple for y in given
    ):
        call = run_add_and_norm_of_shared if native else run_add_and_norm, *given, operand, *native
        return fusion(
            reader, RESIDUAL, call, [result, x], lambda d: _samples(norm, d, *given), parts=(norm,)
        )
    total = others[0] if len(others) == 1 else None
    is_sum = bool(bound(total, "add", "input", "other")) and result in ancestors(total)
    if not (total and is_sum) or operand[3].is_centered:
        return None
    # The block hands `x` on to the sum.
    alias = Node(
        same_tensor, (x,), {}, Role.PURE, kind=Tensor, scopes=total.scopes, epoch=result.epoch
    )
    reader.insert(alias, before=result)
    total.args = tuple(alias if y is x else y for y in total.args)
    reader.users = reader.graph.users()
    beside = run_norm_beside_input, x, operand
    return fusion(
        reader, RESIDUAL, beside, [result, alias], lambda d: _samples(norm, d, x), parts=(norm,)
    )


def first_stranger(reader: Reader, x: Node) -> Node | None:
    """The first operation on `x` whose result is no step on the way to a norm."""
    formula, variable = Formula(reader, x, opens_all=True), as_sum(x)
    centered = variable - function("mean", variable)
    squares = [variable**2, centered**2]
    means = [function("mean", y) for y in squares]
    steps = [variable, function("mean", variable), centered, *squares, *means]
    for node in reader.graph.nodes:
        if not operation(node) or node.kind is tuple or x not in ancestors(node):
            continue
        try:
            found = formula.of(node)
        except (Differs, ZeroDivisionError):
            return node
        eps = _eps_in(found) or dict(found.terms).get(ONE, 0)
        roots = [(mean + eps) ** power for mean in means for power in (1, 0.5, -0.5)]
        if not (found in (*steps, *roots) or _as_norm(x, found)) or not formula.dtype(node):
            return node
    return None
