"""Gated and plain MLPs. Where a projection has no record, the activation alone is fused."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import blocks
from ..recording.graph import Node, Role
from ..recording.kinds import descriptor_of
from .algebra import ACTIVATIONS, Formula, as_sum
from .fusion import (
    GATED_MLP,
    GEGLU_MLP,
    GELU_MLP,
    NARROW,
    PLAIN_MLP,
    RESIDUAL,
    SWIGLU_MLP,
    TOKENS,
    Draw,
    Fusion,
    Sample,
    fit,
    fusion,
    result_dtype,
)
from .linears import Projection, layer_for, linear_for, output_dtype, projection
from .patterns import Reader, bound, operation

_GATED_NAMES = {"silu": SWIGLU_MLP, "gelu": GEGLU_MLP, "gelu_tanh": GEGLU_MLP}
_FUSED_WIDTH, _USUAL_WIDTH = 4096, 128

# Running


def run_gated_mlp(x: Any, activation: str, operands: Any, half: Any, residual: Any = None) -> Any:
    """`operands` are those of the gate and up projections, or of a joined one, and of the last."""
    if not fit(x, residual) or not x.ndim:
        return None
    layers: list[Any] = [layer_for(x, *operand) for operand in operands]
    down = layers.pop()
    if down is None or layers[0] is None or layers[-1] is None:
        return None
    width = layers[0].weight.shape[0] * len(layers) // 2
    dtype = output_dtype(x, down)
    for layer in layers:
        if layer.weight.shape[0] * len(layers) != 2 * width or half not in (None, width):
            return None
        if down.format is not None and output_dtype(x, layer) is not dtype:
            return None
    y = blocks.gated_mlp(x, activation, tuple(layers), down, residual)
    return (y if y.dtype is dtype else y.to(torch.promote_types(y.dtype, dtype)),)


def run_gated_mlp_and_iadd(x: Any, activation: str, operands: Any, *rest: Any) -> Any:
    """`y += residual` keeps the dtype of `y`, where the block would promote it."""
    if not (found := run_gated_mlp(x, activation, operands, *rest)):
        return None
    down: Any = layer_for(x, *operands[-1])
    return (found[0].to(output_dtype(x, down)),)


def run_gated(activation: str, gate: Any, up: Any, half: Any, sources: Any) -> Any:
    """With no `up`, `gate` has both halves."""
    if not fit(gate, up) or not gate.ndim or not gate.is_contiguous():
        return None
    width = gate.shape[-1]
    is_paired = (
        width % 2 == 0 and half in (None, width // 2) if up is None else up.shape == gate.shape
    )
    if not is_paired or not (dtype := result_dtype(sources, gate.dtype, gate)):
        return None
    return (blocks.gated_activation(activation, gate, up).to(dtype),)


def run_activated_linear(x: Any, activation: str, operand: Any, shape: Any, sources: Any) -> Any:
    if not (fit(x) and x.ndim and (layer := linear_for(x, *operand))):
        return None
    if not (dtype := result_dtype(sources, blocks.product_dtype(x), x)):
        return None
    y = blocks.activated_linear(x, activation, layer).to(dtype)
    return (y if shape is None else y.view(shape),)


# Recognising


class Activated(NamedTuple):
    """`activation(x)`, times `up` if there is one."""

    result: Node
    activation: str
    x: Node
    up: Node | None
    sources: tuple[Any, ...]


def _inputs_of(reader: Reader, core: Node) -> Iterator[Node]:
    """What the argument of a sigmoid, tanh or erf may be a formula of, the nearest first."""
    x = reader.uncast(core.args[0] if core.args else None)
    while type(x) is Node:
        yield x
        if operation(x) not in ("mul", "div", "add", "pow"):
            return
        x = reader.uncast(
            next((y for y in x.args if type(y) is Node and y.role is not Role.STATE), None)
        )


def _activations(reader: Reader) -> Iterator[Activated]:
    """For each, the gated forms come first, and the larger before the smaller."""
    for core in reader.find("silu", "gelu", "relu", "sigmoid", "tanh", "erf"):
        for x in _inputs_of(reader, core):
            formula = Formula(reader, x)
            for result, found in formula.results(core):
                others = [y for y in found.factors() if type(y) is Node and y is not x]
                up = others[0] if others else None
                for name, activation in ACTIVATIONS.items():
                    expected = activation(as_sum(x)) * (as_sum(up) if up else 1)
                    if expected.rounded() == found.rounded() and (sources := formula.dtype(result)):
                        yield Activated(result, name, x, up, sources)


def _has_matrix(layer: Any) -> bool:
    """It runs no property, since a parametrization may draw numbers or change its own state."""
    weight = descriptor_of(layer, "weight") or getattr(layer, "weight", None)
    return weight is not None and getattr(weight, "ndim", 2) > 1


def _feeds_product(reader: Reader, node: Node) -> bool:
    """Then autocast rounds it at once, and need not widen it first."""
    users = reader.tensor_users(node)
    user = users[0] if len(users) == 1 else None
    if user and operation(user) == "view":
        return _feeds_product(reader, user)
    is_layer = user and _has_matrix(getattr(user.target, "value", None))
    return bool(is_layer or projection(reader, user))


def _sources(reader: Reader, found: Activated, alike: Node | None = None) -> tuple[Any, ...]:
    """`alike` has the dtype of the activation's input."""
    is_rounded = _feeds_product(reader, found.result)
    listed = (None if x is alike else x for x in found.sources)
    return tuple(x for x in listed if not (is_rounded and type(x) is str))


def _sizes(draw: Draw, width: int | None) -> Iterator[tuple[int, Any]]:
    """A projection's width and its input: the layer's own, and one that takes the fused GEMM."""
    yield width or _USUAL_WIDTH, draw((*TOKENS, NARROW), (0.1, 10))  # float16 must hold gate * up
    many = draw((2, blocks.FEWEST_RESULTS // _FUSED_WIDTH // 2, NARROW), (0.1, 3))
    if blocks.pays_to_fuse(many, many, _FUSED_WIDTH):
        yield _FUSED_WIDTH, many


def _whole_mlps(reader: Reader, found: Activated, name: str) -> Iterator[Fusion | None]:
    """With the residual sum that follows it, and then without."""
    halves = reader.halves(found.x, found.up)
    joined = halves if halves and not halves.is_interleaved else None
    inward: Any = [
        projection(reader, x) for x in ([joined.whole] if joined else [found.x, found.up])
    ]
    last = next(iter(reader.tensor_users(found.result)), None)
    if last and projection(reader, after := next(iter(reader.tensor_users(last)), None)):
        last = after if operation(after) == "add" else last  # a bias of its own
    down = projection(reader, last)
    if not (last and down and down.x is found.result and all(inward)):
        return
    x, half = inward[0].x, joined and joined.width
    is_as_wide = all(y is None or y is found.up or y is x or type(y) is str for y in found.sources)
    if inward[-1].x is not x or not is_as_wide:
        return

    def samples(draw: Draw, residual: Node | None = None) -> Iterator[Sample]:
        own = inward[0].outputs and inward[0].outputs * len(inward) // 2
        for width, rows in _sizes(draw, half or own):
            sample = {x: rows} | down.sample(draw, width, NARROW)
            for layer in inward:
                sample |= layer.sample(draw, NARROW, 2 * width // len(inward))
            if half in (None, width):
                yield ({residual: draw(rows.shape)} if residual else {}) | sample

    call = run_gated_mlp, x, found.activation, tuple(y.operand for y in (*inward, down)), half
    mlp = fusion(reader, name, call, [last], samples)
    total = last
    while len(users := reader.tensor_users(total)) == 1 and (reader.cast(users[0]) or ())[1:] == (
        total,
    ):
        total = users[0]  # type: ignore[assignment]
    given = bound(users[0], "add", "input", "other") if mlp and len(users) == 1 else None
    if given and type(residual := given[given[0] is total]) is Node and residual.kind is not tuple:
        is_in_place = any(user and user.role is Role.IN_PLACE for user in users)
        run = run_gated_mlp_and_iadd if is_in_place else run_gated_mlp
        with_sum = (run, *call[1:], residual), users, lambda draw: samples(draw, residual)
        yield fusion(reader, RESIDUAL, *with_sum, parts=(mlp,))  # type: ignore[arg-type]
    yield mlp


def _gated(reader: Reader, found: Activated, up: Node, name: str) -> Fusion | None:
    halves = reader.halves(found.x, up)
    joined = halves if halves and not halves.is_interleaved else None
    operands = (joined.whole, None, joined.width) if joined else (found.x, up, None)

    def samples(draw: Draw) -> Iterator[Sample]:
        width = (operands[2] or _USUAL_WIDTH) * (2 if joined else 1)
        yield {x: draw((*TOKENS, width), (0.1, 10)) for x in operands[:2] if x}

    sources = _sources(reader, found, up if joined else found.x)
    return fusion(
        reader, name, (run_gated, found.activation, *operands, sources), [found.result], samples
    )


def _plain(reader: Reader, found: Activated) -> Fusion | None:
    """transformers' Conv1D multiplies a matrix, and gives the result its leading axes back."""
    is_viewed = operation(found.x) == "view" and projection(reader, found.x.args[0])
    shape = reader.shape_of(found.x) if is_viewed else None
    layer: Projection | None = projection(reader, found.x.args[0] if shape else found.x)
    if not layer:
        return None

    def samples(draw: Draw) -> Iterator[Sample]:
        for width, rows in _sizes(draw, layer.outputs):
            viewed = {shape: (*rows.shape[:-1], width)} if shape else {}
            yield {layer.x: rows.flatten(0, 1)} | viewed | layer.sample(draw, NARROW, width)

    name = GELU_MLP if "gelu" in found.activation else PLAIN_MLP
    call = (
        run_activated_linear,
        layer.x,
        found.activation,
        layer.operand,
        shape,
        _sources(reader, found),
    )
    return fusion(reader, name, call, [found.result], samples)


def mlps(reader: Reader) -> list[Fusion]:
    listed: list[Fusion | None] = []
    for found in [*_activations(reader)]:
        if found.up:
            name = _GATED_NAMES.get(found.activation, GATED_MLP)
            listed += _whole_mlps(reader, found, name)
            listed += [_gated(reader, found, found.up, name)] * (name != GATED_MLP)
        else:
            listed.append(_plain(reader, found))
    return [x for x in listed if x]
