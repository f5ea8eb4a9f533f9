"""RoPE on queries and keys, and with it their projections and norms where those are plain."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import blocks
from ..arrays.library import autocast_dtype
from ..ops import rotary
from ..recording.graph import Node, map_nodes
from .algebra import Differs, Formula, Sum, as_sum
from .attention import may_return_weights
from .fusion import (
    ATTENTION,
    NARROW,
    TOKENS,
    Draw,
    Fusion,
    Sample,
    fit,
    fixed,
    fusion,
    is_ordinary,
    result_dtype,
    warn,
)
from .linears import Projection, layer_for, output_dtype, projection
from .norms import norm_for, sample_of, width_of
from .patterns import Reader, bound, is_same, operation

_USUAL_WIDTH = 64
_ANY_LAYOUT = ("scaled_dot_product_attention", "matmul", "bmm", "einsum", "contiguous", "cat")


class Style(NamedTuple):
    is_interleaved: bool  # a pair is two neighbours, and not the same column of two halves
    has_whole_tables: bool  # an entry for each column, and not for each pair
    is_partial: bool = False  # the last columns pass through
    half: int | None = None  # of the rotated width, if the code counts on it
    feeds_attention: bool = False  # which under autocast rounds its inputs at once
    is_dense: bool = False  # the results have to be contiguous, as the original's `cat` leaves them


# Running


def _dtype_for(own: torch.dtype, x: Tensor, width: int, *operand: Any) -> torch.dtype | None:
    """That of rotated heads of this dtype and width, or None if no kernel takes the tables."""
    cos, sin, style, rotated, sources = operand
    if not fit(cos, sin) or cos.shape != sin.shape or not cos.ndim:
        return None
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        warn("an attention layer runs its original code, since its rotary tables need a gradient")
        return None
    spanned = cos.shape[-1] * (1 if style.has_whole_tables else 2)
    is_spanned = rotated in (None, spanned) if style.is_partial else spanned == width
    if not is_spanned or spanned > width or spanned % 2:
        return None
    if style.half is not None and 2 * style.half != spanned:
        return None
    is_rounded = style.feeds_attention and autocast_dtype(x)
    return blocks.product_dtype(x) if is_rounded else result_dtype(sources, own, x)


def _broadcasts(table: Tensor, x: Tensor) -> bool:
    for size, wanted in zip(table.shape[:-1], x.shape[:-1], strict=True):
        if size != wanted and size != 1:
            return False
    return True


def run_rotation(q: Any, k: Any, operand: tuple[Any, ...]) -> Any:
    if not fit(q, k) or q.dtype != k.dtype or q.ndim != k.ndim or q.ndim < 3:
        return None
    dtype = _dtype_for(q.dtype, q, q.shape[-1], *operand)
    cos, sin, style = operand[:3]
    if not dtype or q.shape[-1] != k.shape[-1] or cos.ndim > q.ndim:
        return None
    while cos.ndim < q.ndim:
        cos, sin = cos.unsqueeze(0), sin.unsqueeze(0)
    if not (_broadcasts(cos, q) and _broadcasts(cos, k)):
        return None
    # The kernel walks the heads in the order in which they lie, and leaves them so.
    turns = q.stride(-3) < q.stride(-2)
    if turns:
        q, k, cos, sin = [x.transpose(-3, -2) for x in (q, k, cos, sin)]
    if style.has_whole_tables:
        q, k = blocks.rotate(q, k, cos, sin, style.is_interleaved, dtype)
    else:
        q, k = rotary((q, k), cos, sin, interleaved=style.is_interleaved, out_dtype=dtype)
    if turns:
        q, k = q.transpose(-3, -2), k.transpose(-3, -2)
    return (q.contiguous(), k.contiguous()) if style.is_dense else (q, k)


def run_complex_rotation(q: Any, k: Any, table: Any, operand: tuple[Any, ...]) -> Any:
    """`table` is `cos + i sin`."""
    if not (is_ordinary(table) and table.dtype == torch.complex64 and fit(q)) or q.ndim != 4:
        return None
    cos, sin = torch.view_as_real(table.resolve_conj()).unbind(-1)
    return run_rotation(q, k, (cos, sin, *operand))


def run_heads(
    x: Any, projections: Any, shapes: Any, norms: Any, of_tokens: bool, operand: Any
) -> Any:
    if not fit(x) or x.ndim != 3 or not isinstance(shapes[0], (tuple, list)):
        return None
    (batch, tokens, _), width, layers = x.shape, shapes[0][-1], []
    for given, shape in zip(projections, shapes, strict=True):
        layer = layer_for(x, *given)
        if layer is None or not isinstance(shape, (tuple, list)) or len(shape) != 4 or width < 1:
            return None
        outputs = layer.weight.shape[0]
        if outputs % width or (shape[2] != -1 and shape[2] * width != outputs):
            return None
        if shape[0] != batch or shape[1] != tokens or shape[3] != width:
            return None
        layers.append(layer)
    own, of_keys, of_values = [output_dtype(x, layer) for layer in layers]
    if own is not of_keys:
        return None
    made: list[Any] = []
    for given, layer in zip(norms, layers, strict=False):
        made.append(norm_for(x, own, (layer.weight.shape[0] if of_tokens else width,), *given))
    if made and (made[0] is None or made[1] is None or made[0].dtype != made[1].dtype):
        return None
    dtype = _dtype_for(made[0].dtype if made else own, x, width, *operand)
    cos, sin, style = operand[:3]
    if not dtype or cos.shape[:-1] not in ((batch, 1, tokens), (1, 1, tokens)):
        return None
    cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
    q, k, v = blocks.rotated_heads(
        x, tuple(layers), width, tuple(made), of_tokens, cos, sin, style.is_interleaved, dtype
    )
    return q, k, v if style.feeds_attention or v.dtype is of_values else v.to(of_values)


# Recognising


class Rotation(NamedTuple):
    x: Node
    result: Node
    cos: Node
    sin: Node
    style: Style
    sources: tuple[Any, ...]
    rotated: Any = None  # the width that a partial one rotates, unless that is the tables' span
    spanning: Node | None = None  # a table as wide as that span
    is_complex: bool = False  # `cos` and `sin` are one complex table


def _joined(reader: Reader, node: Node) -> tuple[Any, Any, bool] | None:
    """The two tensors that it puts side by side, and whether it interleaves them."""
    given = bound(node, "cat", "tensors", dim=0)
    flat = bound(node, "flatten", "input", start_dim=0, end_dim=-1)
    if flat and reader.are(flat[1:], -2, -1):
        given = bound(flat[0], "stack", "tensors", dim=0)
    if (
        given
        and type(given[0]) in (tuple, list)
        and len(given[0]) == 2
        and reader.are(given[1:], -1)
    ):
        return given[0][0], given[0][1], bool(flat)
    return None


def _factor_beside(found: Sum, x: Node, sign: int = 1) -> Any:
    """`y`, from a term `sign * x * y`."""
    for product, scale in found.terms:
        others = [base for base, _ in product if base is not x]
        if scale == sign and (x, 1) in product and len(others) == 1 and type(others[0]) is Node:
            return others[0]
    return None


def _results(reader: Reader, formula: Formula, node: Node) -> Iterator[tuple[Node, Sum]]:
    """A cast to float32 at the end belongs to what follows."""
    return ((y, found) for y, found in formula.results(node) if reader.uncast(y) is y)


def _by_partners(
    reader: Reader, node: Node, first: Any, second: Any, pairs: bool
) -> Rotation | None:
    """`x * cos + cat(-x2, x1) * sin`"""
    negated = bound(first, "neg", "input")
    halves = negated and reader.halves(second, negated[0])
    if not halves or halves.is_interleaved != pairs:
        return None
    x = reader.uncast(halves.whole)
    formula = Formula(reader, x, node)
    for result, found in _results(reader, formula, node):
        tables = [_factor_beside(found, y) for y in (x, node)]
        if not all(tables) or found != as_sum(x) * tables[0] + as_sum(node) * tables[1]:
            continue
        if sources := formula.dtype(result, {node: halves.whole}):
            style = Style(pairs, True, half=halves.width)
            return Rotation(x, result, tables[0], tables[1], style, sources, spanning=tables[0])
    return None


def _by_halves(reader: Reader, node: Node, first: Any, second: Any, pairs: bool) -> Rotation | None:
    """`cat(x1 * cos - x2 * sin, x2 * cos + x1 * sin)`"""
    given = bound(first, "sub", "input", "other") or ()
    operands = [[*map(reader.uncast, bound(y, "mul", "input", "other") or ())] for y in given]
    candidates = [(a, b) for a in operands[0] for b in operands[1]] if given else []
    for x1, x2 in candidates:
        halves = reader.halves(x1, x2)
        if not halves or halves.is_interleaved != pairs:
            continue
        x = reader.uncast(halves.whole)
        formula = Formula(reader, x, x1, x2, node)
        left, right = formula.of(first), formula.of(second)
        cos, sin = _factor_beside(left, x1), _factor_beside(left, x2, -1)
        if not (cos and sin) or left != as_sum(x1) * cos - as_sum(x2) * sin:
            continue
        result = next(y for y, found in _results(reader, formula, node) if found == as_sum(node))
        like = {x1: halves.whole, x2: halves.whole, node: first}
        sources = formula.dtype(result, like)
        if (
            right == as_sum(x2) * cos + as_sum(x1) * sin
            and sources == formula.dtype(result, like | {node: second})
            and sources
        ):
            return Rotation(x, result, cos, sin, Style(pairs, False, half=halves.width), sources)
    return None


def _by_complex_product(reader: Reader, node: Node) -> Rotation | None:
    """`view_as_real(view_as_complex(x.view(*x.shape[:-1], -1, 2)) * table).flatten(3)`"""
    flat = bound(node, "flatten", "input", start_dim=0, end_dim=-1)
    is_flat = flat and reader.value((flat[1], flat[2])) in ((3, -1), (-2, -1))
    real = flat and is_flat and bound(flat[0], "view_as_real", "input")
    product = real and bound(real[0], "mul", "input", "other")
    pairs = product and bound(product[0], "view_as_complex", "input")
    if not (product and pairs and type(table := product[1]) is Node):
        return None
    if not (whole := reader.paired(pairs[0])) or (reader.cast(whole) or ())[1:] != (torch.float32,):
        return None
    formula = Formula(reader, x := reader.uncast(whole), node)
    result = next(y for y, found in _results(reader, formula, node) if found == as_sum(node))
    sources = formula.dtype(result, {node: whole})
    style = Style(is_interleaved=True, has_whole_tables=False)
    return Rotation(x, result, table, table, style, sources, is_complex=True) if sources else None


def _with_the_rest(reader: Reader, found: Rotation) -> Rotation:
    """`cat(rotated(x[..., :n]), x[..., n:])`"""
    users = reader.tensor_users(found.result)
    joined = _joined(reader, users[0]) if len(users) == 1 and users[0] else None
    front, back = reader.columns(found.x), joined and reader.columns(joined[1])
    if not (joined and front and back and users[0]) or joined[0] is not found.result or joined[2]:
        return found
    (x, head), (other, tail) = front, back
    is_open = not head.start and head.step is tail.step is tail.stop is None
    if x is not other or not is_open or not is_same(head.stop, tail.start):
        return found
    style, sources = found.style._replace(is_partial=True), (None, *found.sources)
    sources = tuple(dict.fromkeys(None if y is x else y for y in sources))
    rotated = None if found.spanning and reader.is_width(head.stop, found.spanning) else head.stop
    return found._replace(x=x, result=users[0], style=style, sources=sources, rotated=rotated)


def _rotations(reader: Reader) -> Iterator[Rotation]:
    for node in reader.find("cat", "flatten"):
        if found := _by_complex_product(reader, node):
            yield found
        elif joined := _joined(reader, node):
            try:
                found = _by_partners(reader, node, *joined) or _by_halves(reader, node, *joined)
            except (Differs, ZeroDivisionError):
                continue
            if found:
                yield _with_the_rest(reader, found)


def _feeds_attention(reader: Reader, node: Node) -> bool:
    """transformers hands the layer itself to its attention functions.

    The weights that an eager one returns have the queries' dtype.
    """
    return all(
        user is not None
        and (
            operation(user) == "scaled_dot_product_attention"
            or (reader.is_handed_its_module(user) and not may_return_weights(reader, user))
        )
        for user in reader.tensor_users(node)
    )


def _shows_layout(reader: Reader, node: Node) -> bool:
    """Whether it may reach a `view`, here or in another layer, with its strides as they are."""
    for user in reader.tensor_users(node):
        if user is None or user.name == "view":
            return True
        if isinstance(getattr(user.target, "value", None), nn.Module):
            return True
        if operation(user) not in (None, *_ANY_LAYOUT) and _shows_layout(reader, user):
            return True
    return False


def _tables(draw: Draw, found: Rotation, leading: tuple[int, ...], width: int) -> Sample:
    """For heads of that width."""
    known = map_nodes(found.rotated, lambda node: node.value)
    spanned = 2 * found.style.half if found.style.half else width
    if found.style.is_partial:
        spanned = known if type(known) is int else width // 4 * 2
    shape = (*leading, spanned // (1 if found.style.has_whole_tables else 2))
    rotated = {found.rotated: spanned} if type(found.rotated) is Node else {}
    if found.is_complex:
        return {found.cos: torch.complex(draw(shape).float(), draw(shape).float())}
    return {table: fixed(draw(shape)) for table in (found.cos, found.sin)} | rotated


def _width(found: Rotation, shape: Node | None = None) -> int:
    """That of the layer's own heads, if it shows."""
    sizes = shape.args[0] if shape and type(shape.args[0]) in (tuple, list) else [None]
    own, rotated = map_nodes((sizes[-1], found.rotated), lambda node: node.value, expand=False)
    least = rotated if type(rotated) is int else 2 * (found.style.half or 0)
    if type(own) is int and own >= least:
        return own
    return least + _USUAL_WIDTH * (found.style.is_partial or not least)


class Head(NamedTuple):
    """`norm(projection(x).view(shape)).transpose(1, 2)`, with the norm at any step."""

    projection: Projection
    shape: Node
    norm: Fusion | None
    of_tokens: bool


def _is_turned(reader: Reader, node: Any) -> bool:
    given = bound(node, "transpose", "input", "dim0", "dim1")
    order = node.args[1:] if operation(node) == "permute" else None
    is_turned = given and reader.value((given[1], given[2])) in ((1, 2), (2, 1), (-3, -2), (-2, -3))
    return bool(is_turned or reader.are(order, 0, 2, 1, 3))


def _head(reader: Reader, node: Node, norms: dict[Node, Fusion]) -> Head | None:
    norm, steps, shape, of_tokens = None, ["transpose", "view"], None, False
    while steps or (node in norms and not norm):
        if node in norms and not norm:
            norm, of_tokens = norms[node], not steps
            node = norm.replacement.operands[0]
        elif (
            _is_turned(reader, node)
            if steps.pop(0) == "transpose"
            else (shape := reader.shape_of(node))
        ):
            node = node.args[0]
        else:
            return None
    layer = projection(reader, node)
    return Head(layer, shape, norm, of_tokens) if layer and shape else None


def _with_projections(
    reader: Reader, pair: tuple[Rotation, Rotation], operand: tuple[Any, ...], norms: list[Fusion]
) -> Fusion | None:
    by_result = {norm.replacement.outputs[0]: norm for norm in norms}
    q, k = (_head(reader, rotation.x, by_result) for rotation in pair)
    if not (q and k and pair[0].style.has_whole_tables) or q.projection.x is not k.projection.x:
        return None
    x, parts = q.projection.x, tuple(head.norm for head in (q, k) if head.norm)
    others = ((node, _head(reader, node, {})) for node in reader.find("transpose", "permute"))
    values = [(node, v) for node, v in others if v and v.projection.x is x]
    values = [(node, v) for node, v in values if v.projection not in (q.projection, k.projection)]
    if not values or len(parts) == 1 or q.of_tokens != k.of_tokens:
        return None
    heads = q, k, values[0][1]

    def samples(draw: Draw) -> Iterator[Sample]:
        width = _width(pair[0], q.shape)
        sample = {x: draw((*TOKENS, NARROW), (0.1, 10))} | _tables(draw, pair[0], (2, 1, 16), width)
        sample |= {pair[1].cos: sample[pair[0].cos], pair[1].sin: sample[pair[0].sin]}
        for head in heads:
            own = head.projection.outputs
            outputs = own if own and own % width == 0 else 2 * width
            sample |= head.projection.sample(draw, NARROW, outputs) | {
                head.shape: (*TOKENS, -1, width)
            }
            if head.norm:
                sample |= sample_of(head.norm, draw, (outputs if head.of_tokens else width,))
        yield sample

    projections, shapes = zip(
        *((head.projection.operand, head.shape) for head in heads), strict=True
    )
    given = tuple(norm.replacement.operands[1] for norm in parts)
    if any(len(width_of(norm) or (1,)) != 1 for norm in parts):
        return None
    call = run_heads, x, projections, shapes, given, q.of_tokens, operand
    outputs = pair[0].result, pair[1].result, values[0][0]
    return fusion(reader, ATTENTION, call, outputs, samples, parts=parts)


def _pair(reader: Reader, q: Rotation, k: Rotation, norms: list[Fusion]) -> Iterator[Fusion | None]:
    is_fed = _feeds_attention(reader, q.result) and _feeds_attention(reader, k.result)
    is_joined = q.style.is_partial or not (q.style.has_whole_tables or q.is_complex)
    is_dense = is_joined and any(_shows_layout(reader, y.result) for y in (q, k))
    style = q.style._replace(feeds_attention=is_fed, is_dense=is_dense)
    operand = q.cos, q.sin, style, q.rotated, q.sources

    def samples(draw: Draw) -> Iterator[Sample]:
        width = _width(q)
        heads = {y.x: draw((*TOKENS, n, width)).transpose(1, 2) for y, n in ((q, 4), (k, 2))}
        tables = _tables(draw, q, (2, 1, 16), width)
        yield heads | tables | {k.cos: tables[q.cos], k.sin: tables[q.sin]}

    yield None if is_dense else _with_projections(reader, (q, k), operand, norms)
    call = (run_complex_rotation, q.cos, operand[2:]) if q.is_complex else (run_rotation, operand)
    yield fusion(reader, ATTENTION, (call[0], q.x, k.x, *call[1:]), [q.result, k.result], samples)


def rotations(reader: Reader, norms: list[Fusion]) -> list[Fusion]:
    found: list[Fusion | None] = []
    for q, k in combinations([*_rotations(reader)], 2):
        # A `view` could count on the layout that the original's `cat` has left.
        users = [*reader.tensor_users(q.result), *reader.tensor_users(k.result)]
        is_viewed = any(user and user.name == "view" for user in users)
        # Only heads of one dtype are taken, so it does not matter whose a result gets.
        sources = tuple(dict.fromkeys(None if x is q.x else x for x in k.sources))
        is_alike = is_same((q.cos, q.sin, q.sources, q.rotated), (k.cos, k.sin, sources, k.rotated))
        if is_alike and (q.style, q.is_complex) == (k.style, k.is_complex) and not is_viewed:
            found += _pair(reader, q, k, norms)
    return [x for x in found if x]
