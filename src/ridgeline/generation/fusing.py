"""Rewrites a trace into the steps of `kernels`. What no rule takes stays PyTorch's, in the graph.

A node is rewritten in place, into one of the results of a step. A rule first makes a single
operation a step, and later rules merge steps where nothing else reads the values between them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..arrays.routine import Routine
from ..blocks import KERNEL_DTYPES
from ..blocks.projections import adapted
from ..ops.mixture import forward as mixture
from ..ops.mixture.gate import Gate
from ..ops.rows import norm as norm_ops
from ..ops.rows import rotary as rotary_ops
from ..recording.graph import Node, Role, map_nodes
from .graph import in_order, operation_of, result_of, source_of, users_in, viewed
from .kernels import experts, heuristics
from .kernels.attention import Softmax, attend, has_kernel
from .kernels.launching import PIECE, gpu_of, has_kernels, is_aligned
from .kernels.products import MOST_LAYERS, Ending, Layer, project, project_and_normalize
from .kernels.rows import WIDEST, Rows, normalize
from .routers import routing_of, top_k_of
from .tracing import Trace

_NORMS = {"rms_norm": False, "add_rms_norm": False, "layer_norm": True, "add_layer_norm": True}
_GATES = ("swiglu", "geglu", "silu_and_mul", "gelu_and_mul")
_GELUS = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}  # by `approximate`
_NUMBERS = (int, float)


class _Rewriter:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.items = trace, len(trace.tokens.value)
        self.users: dict[Node, list[Node | None]] = {}

    def apply(self, rule: Callable[[Node], None]) -> None:
        """A rule rewrites only what no later node of the same pass has to count the users of."""
        nodes = in_order(self.trace.logits)
        self.users = users_in(nodes)
        for node in nodes:
            rule(node)

    def become(self, olds: Sequence[Node | None], function: Any, *args: Any, **kwargs: Any) -> Node:
        step = Node(function, args, kwargs, Role.PURE)
        for at, old in enumerate(olds):
            if old:
                old.target, old.args, old.kwargs = result_of, (step, at, tuple(old.value.shape)), {}
        self.users[step] = [old for old in olds if old]
        return step

    def results(self, step: Node) -> list[Node | None]:
        """Those that are read, by their places."""
        if isinstance(step.value, Tensor):
            return [step, None]
        found = {x.args[1]: x for x in self.users[step] if x}
        return [found.get(at) for at in range(MOST_LAYERS + 1)]

    def made_by(self, function: Any, x: Any, is_alone: bool = True) -> tuple[Node, int] | None:
        """The step that makes `x`, and its place there. `is_alone` asks that it has one reader."""
        source = source_of(x) if type(x) is Node else None
        if not source or source.target is not result_of or source.args[0].target is not function:
            return None
        return None if is_alone and len(self.users[source]) != 1 else source.args[:2]

    # What the kernels take

    def is_rows(self, x: Any, *others: Any) -> bool:
        if type(x) is not Node or not isinstance(x := x.value, Tensor) or not x.ndim:
            return False
        is_served = has_kernels(x) or (x.is_cpu and x.dtype in KERNEL_DTYPES)
        is_alike = all(y is None or getattr(y.value, "dtype", None) == x.dtype for y in others)
        return is_served and is_alike and x.shape[-1] % PIECE == 0 and x.numel() > 0

    def are_weights(self, *nodes: Node | None) -> bool:
        """A kernel reads those before the previous one has ended."""
        for node in filter(None, nodes):
            root = node
            while earlier := viewed(root):
                root = earlier
            if root not in self.trace.held or not node.value.ndim or node.value.stride(-1) != 1:
                return False
        return True

    def is_norm(self, x: Node, weight: Node | None, bias: Node | None, *others: Any) -> bool:
        is_fit = self.is_rows(x, weight, bias, *others) and self.are_weights(weight, bias)
        return is_fit and x.value.shape[-1] <= WIDEST and (not weight or is_aligned(weight.value))

    def is_layer(self, x: Node, y: Node, layer: Layer) -> bool:
        weight, bias, a, b, _ = layer
        if not (self.is_rows(x, y, weight, bias) and self.are_weights(weight, bias, a, b)):
            return False
        if a and not (is_aligned(a.value) and a.value.is_contiguous() and b.value.is_contiguous()):
            return False
        is_few = x.value.numel() == self.items * x.value.shape[-1]
        is_few &= self.items <= heuristics.most_tokens(gpu_of(x.value), bool(a))
        takes_factors = not a or {a.value.dtype, b.value.dtype} <= {x.value.dtype, torch.float32}
        return is_few and takes_factors and weight.value.ndim == 2 and is_aligned(weight.value)

    # Single operations

    def as_step(self, node: Node) -> None:
        name, args = operation_of(node)
        if isinstance(node.target, Routine) and node.target.title in _NORMS:
            self._norm(node, norm_ops.Forward(*node.args), _NORMS[node.target.title])
        elif node.target is functional.layer_norm and len(args) == 2 and len(args[1]) == 1:
            weight, bias, eps = (node.kwargs[x] for x in ("weight", "bias", "eps"))
            self._norm(node, norm_ops.Forward(args[0], None, weight, bias, eps, *[0.0] * 5), True)
        elif node.kwargs:
            return
        elif node.target in (functional.linear, adapted) and self.is_layer(
            args[0], node, Layer(*args[1:])
        ):
            self.become([node], project, args[0], [(*Layer(*args[1:]),)], (*Ending(),))
        elif (
            name == "add"
            and all(map(self.is_rows, args))
            and self.is_norm(args[0], None, None, args[1], node)
        ):
            if args[0].value.shape == args[1].value.shape:
                self.become([None, node], normalize, args[0], (*Rows(args[1]),))
        elif name == "matmul" and _is_outer_product(node):
            node.target = torch.mul  # as in rotary tables, where it spares cuBLAS

    def _norm(self, node: Node, call: norm_ops.Forward, is_centered: bool) -> None:
        results = self.results(node)[:2]
        if self.is_norm(call.x, call.weight, call.bias, call.residual, *results):
            norm = call.weight, call.bias, call.eps, call.weight_offset, is_centered
            self.become(results, normalize, call.x, (*Rows(call.residual, None, norm),))

    # Experts

    def as_mixture(self, node: Node) -> None:
        if not (isinstance(node.target, Routine) and node.target.title == mixture.NAME):
            return
        call = mixture.Forward(*node.args)
        x, gate_up, down, ids, shares = call[:5]
        gate, chooser = Gate(*call.gate), top_k_of(ids, 1)
        is_plain = gate == Gate(gate.activation) and not (call.gate_up_bias or call.down_bias)
        if not (
            is_plain
            and chooser
            and self.is_rows(x, gate_up, down)
            and self.are_weights(gate_up, down)
        ):
            return
        count, logits = len(gate_up.value), chooser.args[0].value
        is_few = x.value.ndim == 2 and ids.value.numel() <= count == logits.shape[-1]
        if not (is_few and is_aligned(gate_up.value) and is_aligned(down.value)):
            return
        fits = ids.value.shape[1] <= experts.MOST_CHOICES and count <= experts.MOST_EXPERTS
        if fits and (routed := routing_of(chooser, shares)) and self.is_rows(x, routed[0]):
            shares, ids = (Node(None, value=y.value) for y in (shares, ids))
            self.become([shares, ids], experts.route, routed[0], ids.value.shape[1], routed[1])
        self.become(
            self.results(node)[:1], experts.mix, x, gate_up, down, ids, shares, gate.activation
        )

    # Products

    def _lone_product(self, x: Any) -> tuple[Node, Ending] | None:
        """The step that makes `x` for one reader, and nothing else."""
        step, _ = self.made_by(project, x) or (None, None)
        return (step, Ending(*step.args[2])) if step else None

    def into_ending(self, node: Node) -> None:
        if isinstance(node.target, Routine) and node.target.title in _GATES:
            return self._gate(node, *node.args[:3])
        name, args = operation_of(node)
        if not (args and (found := self._lone_product(args[0]))) or not self.is_rows(args[0], node):
            return None
        step, ending = found
        number: Any = args[1] if len(args) == 2 else None
        is_scaled = type(number) in _NUMBERS and number and not node.kwargs
        if name in ("silu", "gelu", "relu") and ending == Ending():
            ending = Ending(
                _GELUS[node.kwargs.get("approximate", "none")] if name == "gelu" else name
            )
        elif name == "tanh" and not ending.cap:
            ending = ending._replace(cap=1.0)
        elif name in ("mul", "rmul", "div", "truediv") and is_scaled:
            field, factor = (
                "cap" if ending.cap else "scale",
                number if "mul" in name else 1 / number,
            )
            ending = ending._replace(**{field: getattr(ending, field) * factor})
        else:
            return None
        self.become([node], project, *step.args[:2], (*ending,))
        return None

    def _gate(self, node: Node, gate: Node, up: Node | None, approximate: str | None) -> None:
        found: list[Any] = [self._lone_product(x) for x in (gate, up) if x]
        if not all(found) or any(ending != Ending() for _, ending in found):
            return
        steps = [step for step, _ in found]
        width = sum(len(step.args[1][0][0].value) for step in steps)
        is_whole = (
            self.items * width == 2 * node.value.numel() and width == 2 * node.value.shape[-1]
        )
        if (
            is_whole
            and len({source_of(x.args[0]) for x in steps}) == 1
            and self.is_rows(gate, node)
        ):
            layers, ending = [x.args[1][0] for x in steps], Ending(_GELUS[approximate], True)
            self.become([node], project, steps[0].args[0], layers, (*ending,))

    def with_siblings(self, node: Node) -> None:
        """Queries, keys and values. Layers that only share a weight are its users too."""
        steps = [x for x in self.users.get(node, ()) if x and x.target is project]
        steps = [x for x in steps if source_of(x.args[0]) is node]
        steps = [x for x in steps if x.args[2] == Ending() and len(x.args[1]) == 1][:MOST_LAYERS]
        if len(steps) > 1 and len({x.args[0].value.shape[-1] for x in steps}) == 1:
            results, layers = [self.results(x)[0] for x in steps], [x.args[1][0] for x in steps]
            self.become(results, project, steps[0].args[0], layers, (*Ending(),))

    # Rows

    def _lone_norm(self, x: Any, width: int) -> tuple[Node, Any] | None:
        """The input and the norm, if `x` is no more than that and has one reader."""
        step, _ = self.made_by(normalize, x) or (None, None)
        if not step or any(step.args[1][:2]) or step.args[0].value.shape[-1] != width:
            return None
        return step.args[0], step.args[1][2]

    def into_attention(self, node: Node) -> None:
        if node.target is not attend:
            return
        (q, k, v), softmax = node.kwargs["heads"], node.kwargs["softmax"]
        values = map_nodes((q, k, v, softmax), lambda x: x.value)
        options = Softmax(*values[3])
        if options.up is not None or not (q.value.is_cpu or has_kernel(values[:3], options)):
            return
        heads, width = [q, k], q.value.shape[-1]
        if turned := self._rotation(q, k):
            *heads, node.kwargs["rotation"] = turned
        found = [self._lone_norm(x, width) for x in heads]
        found = [x if x and not (x[1][1] or x[1][4]) else None for x in found]
        node.kwargs["norms"] = [x and x[1] for x in found]
        given = [x[0] if x else own for x, own in zip(found, heads, strict=True)]
        node.kwargs["heads"] = (*map(_shaped_like, given, (q, k)), v)

    def _rotation(self, q: Node, k: Node) -> tuple[Node, Node, tuple[Any, ...]] | None:
        sources = [source_of(q), source_of(k)]
        if any(x.target is not operator.getitem or len(self.users[x]) != 1 for x in sources):
            return None
        step = sources[0].args[0]
        if step.target not in rotary_ops.OF_PAIRS or [x.args for x in sources] != [
            (step, 0),
            (step, 1),
        ]:
            return None
        call = rotary_ops.Args(*step.args)
        x, key, cos, sin = map_nodes(step.args[:4], lambda node: node.value)
        leading = [1] * (x.ndim - cos.ndim) + [*cos.shape[:-1]]
        is_by_item = len(x) == self.items and all(n == 1 for n in leading[1:])
        is_fit = x.dtype == key.dtype == q.value.dtype and {cos.dtype, sin.dtype} <= {
            x.dtype,
            torch.float32,
        }
        if (
            call.positions
            or call.backward
            or not (is_by_item and is_fit)
            or x.shape[-1] != q.value.shape[-1]
        ):
            return None
        has_whole_tables = rotary_ops.OF_PAIRS[step.target]
        return call.x, call.key, (call.cos, call.sin, call.interleaved, has_whole_tables)

    def after_norm(self, node: Node) -> None:
        """A residual sum takes in the norm of one of its terms."""
        if node.target is not normalize or not (rows := Rows(*node.args[1])).residual or rows.first:
            return
        for x, other in ((node.args[0], rows.residual), (rows.residual, node.args[0])):
            if found := self._lone_norm(x, x.value.shape[-1]):
                node.args = found[0], (*Rows(other, found[1], rows.second),)
                return

    def after_sum(self, node: Node) -> None:
        """A norm joins the sum that it reads."""
        if node.target is not normalize or any(node.args[1][:2]):
            return
        step, at = self.made_by(normalize, node.args[0], is_alone=False) or (None, None)
        if step and at == 1 and not step.args[1][2] and _width_of(step) == _width_of(node):
            results = self.results(node)[0], self.results(step)[1]
            self.become(results, normalize, step.args[0], (*step.args[1][:2], node.args[1][2]))

    def into_product(self, node: Node) -> None:
        """Each block of a product normalises a few rows for itself."""
        if node.target is not project or any(Layer(*x).a for x in node.args[1]):
            return
        step, at = self.made_by(normalize, node.args[0], is_alone=False) or (None, None)
        width = _width_of(node)
        if (
            not step
            or _width_of(step) != width
            or not heuristics.can_be_resident(self.items, width)
        ):
            return
        y, total = self.results(step)[:2]
        if (y and self.users[y] == [node]) if at == 0 else not step.args[1][2]:
            count = 1 if Ending(*node.args[2]).is_gated else len(node.args[1])
            results = *self.results(node)[:count], total
            self.become(results, project, step.args[0], *node.args[1:], step.args[1])

    def after_product(self, node: Node) -> None:
        if node.target is not normalize:
            return
        x, rows = node.args[0], Rows(*node.args[1])
        swapped = [(rows.residual, rows._replace(residual=x))] * bool(
            rows.residual and not rows.first
        )
        for term, rest in [(x, rows), *swapped]:
            step, ending = self._lone_product(term) or (None, None)
            if not (step and ending) or len(step.args) > 3 or len(step.args[1]) > 1:
                continue
            layer = step.args[1][0]
            if ending._replace(scale=1.0) == Ending() and len(layer[0].value) == _width_of(node):
                operands = step.args[0], layer, ending.scale, (*rest,)
                self.become(self.results(node)[:2], project_and_normalize, *operands)
                return


def _width_of(step: Node) -> int:
    return int(step.args[0].value.shape[-1])


def _shaped_like(x: Node, like: Node) -> Node:
    shape = tuple(like.value.shape)
    return Node(torch.reshape, (x, shape), {}, Role.PURE, x.value.reshape(shape))


def _is_outer_product(node: Node) -> bool:
    a, b, y = (x.value for x in (*node.args, node))
    is_alike = a.dtype == b.dtype == y.dtype
    return bool(is_alike and a.ndim == b.ndim > 1 and a.shape[-1] == 1)


def fuse(trace: Trace) -> None:
    """Rewrites its nodes."""
    rewriter = _Rewriter(trace)
    for rule in (
        rewriter.as_step,
        rewriter.as_mixture,
        rewriter.into_ending,
        rewriter.with_siblings,
        rewriter.into_attention,
        rewriter.after_norm,
        rewriter.after_sum,
        rewriter.into_product,
        rewriter.after_product,
    ):
        rewriter.apply(rule)
