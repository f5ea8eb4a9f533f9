"""A language model's last projection and its cross entropy, with logits that are made if read."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from .. import blocks
from ..integrations.transformers import output_with_pending_logits
from ..nn.autocast import widened_dtype
from ..ops import cross_entropy
from ..recording.graph import Node, Role, ancestors, constant, nodes_in
from .algebra import Differs, Formula, as_sum, function
from .fusion import (
    LINEAR_LOSS,
    NARROW,
    TOKENS,
    Draw,
    Fusion,
    Sample,
    fit,
    fusion,
    is_ordinary,
    result_dtype,
)
from .linears import linear_for, projection
from .patterns import Reader, bound, operation
from .probing import is_probing

# Fewer are a classifier's labels, whose logits take no memory to speak of.
FEWEST_CLASSES = 32
_PROBED_CLASSES = 256
# Up to here, the logits, their gradient and a float32 copy fit the budget of the op's chunks.
_MOST_EAGER_BYTES = 2**28
_ALL, _BUT_LAST = slice(None), slice(None, -1)
_SHIFTS = ((..., _BUT_LAST, _ALL), (_ALL, _BUT_LAST, _ALL), (_ALL, _BUT_LAST))


class Settings(NamedTuple):
    scale: float | None
    softcap: float | None
    is_shifted: bool  # the last token of each row has no target
    is_turned: bool  # the classes are the second of three axes, so the target has two
    may_pend: bool  # the logits go into an output that can hold `PendingLogits`


# Running


def _is_target(target: Any, rows: int, classes: int, shape: Any, ignored: Any) -> bool:
    is_index = is_ordinary(target) and target.dtype in (torch.int64, torch.uint8)
    is_flat = shape is None or tuple(shape) in ((-1, classes), (rows, classes), (rows, -1))
    return is_index and is_flat and target.shape == (rows,) and type(ignored) is int


def _has_few_logits(x: torch.Tensor, classes: int) -> bool:
    """To avoid them would take a hundred small launches, and passes over the whole weight."""
    if not x.is_cuda or torch.compiler.is_compiling() or is_probing():
        return False
    return math.prod(x.shape[:-1]) * classes * blocks.product_dtype(x).itemsize <= _MOST_EAGER_BYTES


def run_linear_loss(
    x: Any, operand: Any, target: Any, shape: Any, options: Any, settings: Settings, *sources: Any
) -> Any:
    """`sources` are those of the loss's dtype, and then of the logits' if they are wanted."""
    scale, softcap, is_shifted, is_turned, may_pend = settings
    *parts, is_added = operand
    if not (fit(x) and x.ndim > 1 and (layer := linear_for(x, *parts))):
        return None
    own = blocks.product_dtype(x)
    own = torch.promote_types(own, parts[1].dtype) if is_added else own
    ignored, is_compiling = options["ignore_index"], torch.compiler.is_compiling()
    leading = (*x.shape[:-2], x.shape[-2] - is_shifted)
    if is_turned:
        if x.ndim != 3 or not is_ordinary(target) or target.shape != leading:
            return None
        target = target.flatten()
    if not _is_target(target, math.prod(leading), layer.weight.shape[0], shape, ignored):
        return None
    if is_shifted and x.ndim != 3:
        return None
    dtypes = [result_dtype(listed, own, x) for listed in sources]
    if None in dtypes or (is_compiling and sources[1:] and not may_pend):
        return None
    if is_shifted:
        target = functional.pad(target.long().view(leading), (0, 1), value=ignored).flatten()
    is_lazy = not _has_few_logits(x, layer.weight.shape[0])
    is_wide = dtypes[1:] == [torch.float32]
    loss, logits = blocks.linear_loss(
        x, layer, target, scale=scale, softcap=softcap, is_lazy=is_lazy, is_wide=is_wide, **options
    )
    loss = loss.to(widened_dtype("cross_entropy", x) or dtypes[0])
    return (loss, logits) if sources[1:] else (loss,)


def run_loss(logits: Any, target: Any, shape: Any, options: Any, sources: Any) -> Any:
    if not fit(logits) or logits.ndim < 2 or not (classes := logits.shape[-1]):
        return None
    dtype = widened_dtype("cross_entropy", logits) or result_dtype(sources, logits.dtype, logits)
    if not _is_target(target, logits.numel() // classes, classes, shape, options["ignore_index"]):
        return None
    # The op saves them, and PyTorch's does not: the caller may write to them.
    rows = (logits.clone() if logits.requires_grad else logits).reshape(-1, classes)
    return dtype and (cross_entropy(rows, target.long(), **options).to(dtype),)


# Recognising


def _passes(reader: Reader, node: Any) -> Any:
    """The input of an operation that keeps every value where it is."""
    return node.args[0] if reader.cast(node) or bound(node, "contiguous", "input") else None


def _before(reader: Reader, node: Node) -> Node:
    return _before(reader, found) if (found := _passes(reader, node)) else node


def _is_turned(reader: Reader, rows: Node) -> bool:
    """`logits.transpose(1, 2)`"""
    given = bound(rows, "transpose", "input", "dim0", "dim1")
    axes = given and reader.value((given[1], given[2]))
    is_permuted = operation(rows) == "permute" and reader.are(rows.args[1:], 0, 2, 1)
    return is_permuted or axes in ((1, 2), (2, 1), (-1, -2), (-2, -1), (1, -1), (-1, 1))


def _flattened(reader: Reader, rows: Node) -> tuple[Node, Node | None] | None:
    """The logits that these rows are a view of, and that view's shape where only a call tells."""
    if _is_turned(reader, rows):
        return rows.args[0], None
    given = bound(rows, "flatten", "input", start_dim=0, end_dim=-1)
    if given and reader.value((given[1], given[2])) in ((0, -2), (0, 1)):
        return given[0], None
    if operation(rows) != "view":
        return None if _unshifted(rows) else (rows, None)
    x, sizes = rows.args[0], rows.args[1] if len(rows.args) == 2 else rows.args[1:]
    if type(sizes) is tuple and len(sizes) == 2 and type(sizes[0]) is int and sizes[0] == -1:
        owners = (x, _before(reader, x), *ancestors(x, lambda y: y.role is not Role.PURE))
        if any(_keeps_width(reader, x, y) and reader.is_width(sizes[1], y) for y in owners):
            return x, None
    return (x, shape) if (shape := reader.shape_of(rows)) else None


def _keeps_width(reader: Reader, x: Node, source: Node) -> bool:
    inner = _passes(reader, x) or _unshifted(x)
    return x is source or bool(inner and _keeps_width(reader, inner, source))


def _unshifted(node: Node) -> Node | None:
    given = bound(node, "getitem", "input", "index")
    return given[0] if given and not nodes_in(given[1]) and given[1] in _SHIFTS else None


def _products_before(reader: Reader, node: Any) -> Iterator[Node]:
    while operation(node):
        yield node
        if projection(reader, node) or not node.args:
            return
        node = next((x for x in node.args if type(x) is Node and x.is_dynamic), None)


def _finish(reader: Reader, product: Node, logits: Node) -> tuple[Any, Any] | None:
    """The scale and the soft cap that make `logits` of `product`."""
    x = as_sum(product)
    try:
        found = Formula(reader, product).of(logits)
    except (Differs, ZeroDivisionError):
        return None
    if len(found.terms) != 1:
        return None
    ((_, outer),), (factor, *_) = found.terms, (*found.factors(), None)
    if found == x * outer:
        return (None if outer == 1 else outer), None
    inner = next(iter(factor[1].terms))[1] if type(factor) is tuple and factor[1].terms else 1
    if outer <= 0 or found != function("tanh", x * inner) * outer:
        return None
    return (None if math.isclose(inner * outer, 1, rel_tol=1e-12) else inner * outer), outer


def _sources(reader: Reader, start: Node, node: Node) -> tuple[Any, ...] | None:
    """Of its dtype, through the views on the way."""
    views = [
        x
        for x in ancestors(node, lambda y: y is start)
        if operation(x) in ("view", "flatten", "contiguous", "getitem", "transpose", "permute")
    ]
    return Formula(reader, start, *views).dtype(node, {x: x.args[0] for x in views})


def _ask_for_device(reader: Reader, x: Node, rows: Node) -> set[Node]:
    """Labels go to the device of the logits, which is that of `x`. It gives the nodes between."""
    between = {node for node in ancestors(rows) if node is not x and x in ancestors(node)}
    for node in reader.graph.nodes:
        if node.target is getattr and node.args[1:] == ("device",) and node.args[0] in between:
            node.args = x, "device"
    reader.users = reader.graph.users()
    return between


def _with_projection(
    reader: Reader, loss: Node, rows: Node, logits: Node, given: Any
) -> Fusion | None:
    target, shape, options = given
    unshifted = _unshifted(_before(reader, logits))
    chain = [*_products_before(reader, unshifted or logits)]
    if not (chain and (layer := projection(reader, product := chain[-1]))):
        return None
    finish = _finish(reader, product, _before(reader, chain[0]))
    if not finish or (layer.outputs or FEWEST_CLASSES) < FEWEST_CLASSES:
        return None
    inner = _ask_for_device(reader, layer.x, rows)
    outside = {
        x: [y for y in reader.tensor_users(x) if y is not loss and y not in inner] for x in chain
    }
    kept = [x for x in chain if outside[x]]
    holders = [user for x in kept for user in outside[x] if user]
    kinds = [getattr(user.target, "value", None) for user in holders]
    if kept[1:] or not all(isinstance(kind, type) for kind in kinds):
        return None  # the code reads the logits anyway
    if kept and _finish(reader, product, _before(reader, kept[0])) != finish:
        return None
    sources: Any = [_sources(reader, product, x) for x in (rows, *kept)]
    if None in sources or not all(y in (None, torch.float32) for x in sources for y in x or ()):
        return None
    pending = [output_with_pending_logits(kind) for kind in kinds]
    may_pend = bool(kept) and None not in outside[kept[0]] and all(pending)
    may_pend = may_pend and all(user.kwargs.get("logits") is kept[0] for user in holders)
    is_turned = _is_turned(reader, _before(reader, rows))
    settings = Settings(*finish, bool(unshifted), is_turned, may_pend)

    def samples(draw: Draw) -> Iterator[Sample]:
        x = draw((*TOKENS, NARROW), (2, 4))  # large enough for a soft cap to show
        sample = _labels(x, TOKENS[0] * (TOKENS[1] - settings.is_shifted), *given)
        sample[target] = sample[target].view(TOKENS[0], -1) if is_turned else sample[target]
        x = x.flatten(0, 1) if logits is _before(reader, rows) else x
        yield {layer.x: x} | layer.sample(draw, NARROW, _PROBED_CLASSES) | sample

    call = run_linear_loss, layer.x, layer.operand, target, shape, options, settings, *sources
    found = fusion(reader, LINEAR_LOSS, call, [loss, *kept], samples)
    for user, maker in zip(holders, pending, strict=True):
        user.target = constant(maker) if found and may_pend else user.target
    return found


def _labels(like: Any, count: int, target: Node, shape: Any, options: Any) -> Sample:
    labels = torch.arange(count, device=like.device) * 37 % _PROBED_CLASSES
    ignored = options["ignore_index"]
    value = (
        ignored if type(ignored) is int else ignored.value if type(ignored.value) is int else -100
    )
    sample: Sample = {target: labels.where(labels % 3 > 0, value)}
    sample |= {ignored: value} if type(ignored) is Node else {}
    return sample | ({shape: (-1, _PROBED_CLASSES)} if shape else {})


def _losses_at(reader: Reader, loss: Node) -> Iterator[Fusion | None]:
    unused = dict.fromkeys(("weight", "size_average"))
    later: Any = {"ignore_index": -100, "reduce": None, "reduction": "mean", "label_smoothing": 0.0}
    given = bound(loss, "cross_entropy", "input", "target", **unused, **later)
    if not given or any(given[index] is not None for index in (2, 3, 5)):
        return
    rows, target, smoothing = given[0], given[1], reader.value(given[7])
    flattened = type(rows) is Node and _flattened(reader, _before(reader, rows))
    if not flattened or type(target) is not Node or given[6] not in ("mean", "sum"):
        return
    if type(smoothing) not in (int, float) or not 0 <= smoothing <= 1:
        return
    logits, shape = flattened
    options = {"ignore_index": given[4], "reduction": given[6], "label_smoothing": smoothing}
    yield _with_projection(reader, loss, rows, logits, (target, shape, options))

    if operation(_before(reader, rows)) not in ("view", "flatten"):
        return
    # Where the logits are there anyway, the loss reads them with no float32 copy.
    logits = _before(reader, logits)

    def samples(draw: Draw) -> Iterator[Sample]:
        x = draw((*TOKENS, _PROBED_CLASSES), (2, 4))
        yield {logits: x} | _labels(x, math.prod(TOKENS), target, shape, options)

    sources = _sources(reader, logits, rows)
    if sources and torch.float32 in sources:
        _ask_for_device(reader, logits, rows)
        yield fusion(
            reader,
            LINEAR_LOSS,
            (run_loss, logits, target, shape, options, sources),
            [loss],
            samples,
        )


def losses(reader: Reader) -> list[Fusion]:
    return [x for loss in reader.find("cross_entropy") for x in _losses_at(reader, loss) if x]
