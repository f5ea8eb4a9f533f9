"""Elementwise formulas in one form: a sum of products. Two spellings of a formula are then equal.

Casts are not part of that form. `Formula.dtype` follows them on their own.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import torch

from ..recording.graph import Node, Role, is_plain, nodes_in
from .patterns import Reader, bound, operation

# A factor is a node, or a function's name and its argument. Each has an exponent.
Product: TypeAlias = frozenset[tuple[Hashable, float]]

ONE: Product = frozenset()
_MOST_TERMS = 32


class Differs(Exception):
    """The formula has no such form, or terms cancel in it, as in a trick of rounding."""


@dataclass(frozen=True)
class Sum:
    terms: frozenset[tuple[Product, float]]  # each with its coefficient

    def __add__(self, other: Any) -> "Sum":
        other = as_sum(other)
        if not dict(self.terms).keys().isdisjoint(dict(other.terms)):
            raise Differs
        return Sum(self.terms | other.terms)

    def __sub__(self, other: Any) -> "Sum":
        return self + as_sum(other) * -1

    def __mul__(self, other: Any) -> "Sum":
        found: dict[Product, float] = {}
        for left, first in self.terms:
            for right, second in as_sum(other).terms:
                exponents = dict(left)
                for base, power in right:
                    if exponents.get(base, 0) * power < 0:
                        raise Differs
                    exponents[base] = exponents.get(base, 0) + power
                product = frozenset(exponents.items())
                found[product] = found.get(product, 0) + first * second
        if len(found) > _MOST_TERMS or not all(found.values()):
            raise Differs
        return Sum(frozenset(found.items()))

    def __pow__(self, power: float) -> "Sum":
        if power in (1, 2, 3):
            return reduce(Sum.__mul__, [self] * int(power))
        if power != -1 or len(self.terms) != 1:
            return Sum(frozenset({(frozenset({(("group", self), power)}), 1)}))
        ((product, scale),) = self.terms
        return Sum(frozenset({(frozenset((base, -x) for base, x in product), 1 / scale)}))

    def factors(self) -> set[Any]:
        return {base for product, _ in self.terms for base, _ in product}

    def rounded(self) -> Hashable:
        """For constants such as sqrt(2 / pi), which people write to eight digits or more."""
        return frozenset(
            (frozenset((_rounded(base), power) for base, power in product), f"{scale:.6e}")
            for product, scale in self.terms
        )


def _rounded(base: Any) -> Hashable:
    return (base[0], base[1].rounded()) if type(base) is tuple else base


def as_sum(x: Any) -> Sum:
    if isinstance(x, Sum):
        return x
    if type(x) in (int, float):
        return Sum(frozenset({(ONE, x)} if x else ()))
    return Sum(frozenset({(frozenset({(x, 1)}), 1)}))


def function(name: str, x: Sum) -> Sum:
    return as_sum((name, x))


def normalized(x: Sum, eps: float, is_centered: bool) -> Sum:
    x = x - function("mean", x) if is_centered else x
    return x * (function("mean", x**2) + eps) ** -0.5


ACTIVATIONS: dict[str, Callable[[Sum], Sum]] = {
    "silu": lambda x: x * function("sigmoid", x),
    "quick_gelu": lambda x: x * function("sigmoid", x * 1.702),
    "gelu": lambda x: x * 0.5 * (function("erf", x * math.sqrt(0.5)) + 1),
    "gelu_tanh": lambda x: (
        x * 0.5 * (function("tanh", (x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    ),
    "relu": lambda x: function("relu", x),
    "relu2": lambda x: function("relu", x) ** 2,
}
_UNARY: dict[str, Callable[[Sum], Sum]] = {
    "neg": lambda x: x * -1,
    "square": lambda x: x**2,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: x**-1,
    "sigmoid": lambda x: function("sigmoid", x),
    "tanh": lambda x: function("tanh", x),
    "erf": lambda x: function("erf", x),
}
_BINARY: dict[str, Callable[[Sum, Sum], Sum]] = {
    "add": Sum.__add__,
    "sub": Sum.__sub__,
    "mul": Sum.__mul__,
    "div": lambda x, y: x * y**-1,
}
_OTHERS = ("pow", "silu", "relu", "gelu", "mean", "var", "rms_norm", "layer_norm")
_KNOWN = {*_UNARY, *_BINARY, *_OTHERS}


class Formula:
    """Reads operations back to its `variables`. What does not depend on those is one too.

    With `opens_all` such an operand is read as well, as the `1 + weight` of a norm has to be.
    """

    def __init__(self, reader: Reader, *variables: Node, opens_all: bool = False) -> None:
        self._reader, self._variables, self._opens_all = reader, variables, opens_all
        self._sums: dict[Node, Sum] = {}
        self._inner: set[Node] = set()
        self._dependent = {*variables}
        for node in reader.graph.nodes:
            if node.kind is not tuple and not self._dependent.isdisjoint(node.inputs):
                self._dependent.add(node)

    def results(self, start: Node) -> Iterator[tuple[Node, Sum]]:
        """All that elementwise operations make of `start`, from the last to `start` itself."""
        reached = {start: None}
        for node in self._reader.graph.nodes:
            is_known = operation(node) in _KNOWN or self._reader.cast(node)
            if is_known and node.kind is not tuple and not reached.keys().isdisjoint(node.inputs):
                reached[node] = None
        for node in reversed(reached):
            try:
                yield node, self.of(node)
            except (Differs, ZeroDivisionError):
                continue

    def of(self, x: Any) -> Sum:
        if type(x) is not Node or not x.is_dynamic:
            known = self._reader.value(x)
            if type(known) not in (int, float) and type(x) is not Node:
                raise Differs
            return as_sum(known if type(known) in (int, float) else x)
        if x not in self._sums:
            found = None
            is_open = self._opens_all or x in self._dependent or self._reader.uncast(x) is not x
            if is_open and x not in self._variables:
                cast = self._reader.cast(x)
                found = self.of(cast[0]) if cast else self._read(x)
            self._inner |= {x} if found is not None else set()
            self._sums[x] = as_sum(x) if found is None else found
        return self._sums[x]

    def _read(self, node: Node) -> Sum | None:
        name, reader = str(operation(node)), self._reader
        if name in _UNARY and (given := bound(node, name, "input")):
            return _UNARY[name](self.of(given[0]))
        if name in _BINARY and (given := bound(node, name, "input", "other")):
            return _BINARY[name](self.of(given[0]), self.of(given[1]))
        if given := bound(node, "pow", "input", "exponent"):
            power = reader.value(given[1])
            return self.of(given[0]) ** power if type(power) in (int, float) else None
        if name in ("silu", "relu") and (given := bound(node, name, "input", inplace=False)):
            return ACTIVATIONS[name](self.of(given[0]))
        if given := bound(node, "gelu", "input", approximate="none"):
            kind = {"none": "gelu", "tanh": "gelu_tanh"}.get(reader.value(given[1]))
            return ACTIVATIONS[kind](self.of(given[0])) if kind else None
        if given := bound(node, "mean", "input", "dim", keepdim=False):
            return function("mean", self.of(given[0])) if self._is_per_row(*given[1:]) else None
        if given := bound(
            node, "var", "input", "dim", unbiased=True, keepdim=False, correction=None
        ):
            is_biased = reader.are(given[2::2], False, None) or reader.are(given[2::2], True, 0)
            x = self.of(given[0])
            fits = is_biased and self._is_per_row(given[1], given[3])
            return function("mean", (x - function("mean", x)) ** 2) if fits else None
        return self._read_norm(node)

    def _is_per_row(self, dim: Any, keepdim: Any) -> bool:
        return self._reader.value((dim, keepdim)) in ((-1, True), ((-1,), True), ([-1], True))

    def _read_norm(self, node: Node) -> Sum | None:
        if not (given := native_norm(node)):
            return None
        x, _, weight, bias, eps = given
        eps = torch.finfo(torch.float32).eps if eps is None else self._reader.value(eps)
        if type(eps) not in (int, float):
            return None
        y = normalized(self.of(x), eps, operation(node) == "layer_norm")
        y = y if weight is None else y * self.of(weight)
        return y if bias is None else y + self.of(bias)

    def dtype(self, result: Node, like: dict[Node, Node] | None = None) -> tuple[Any, ...] | None:
        """What decides the result's dtype: tensors, dtypes, and operations that autocast may widen.

        None stands for the first variable, and `like` says whose dtype the other variables have.
        It gives None if the code rounds to fewer bits on the way than both that variable and the
        result have, since no kernel would.
        """
        casts: list[frozenset[Any]] = []

        def sources(x: Node) -> frozenset[Any]:
            self.of(x)
            if like and x in like:
                return sources(like[x])
            if x not in self._inner:
                return frozenset({x})
            if cast := self._reader.cast(x):
                sources(cast[0])
                casts.append(sources(cast[1]) if type(cast[1]) is Node else frozenset({cast[1]}))
                return casts[-1]
            given = native_norm(x)
            tensors = nodes_in(given[0] if given else (x.args, x.kwargs))
            own = frozenset({operation(x)}) & WIDENED
            found = own.union(*(sources(y) for y in tensors if not is_plain(y.value)))
            # `y *= weight` is not promoted.
            return sources(x.args[0]) if x.role is Role.IN_PLACE and x.args else found

        found, first = sources(result), self._variables[0]
        wanted = found - WIDENED
        if not all(torch.float32 in own or first in own or own >= wanted for own in casts):
            return None
        if torch.float32 in found:
            return (torch.float32,)
        order = {node: index for index, node in enumerate(self._reader.graph.nodes)}
        listed = sorted(
            found, key=lambda x: (x is not first, order.get(x, -1), type(x) is Node or str(x))
        )
        return tuple(None if x is first else x for x in listed)


# Autocast runs these in float32, on some devices.
WIDENED = frozenset(("pow", "square", "rsqrt", "reciprocal", "rms_norm", "layer_norm"))


def native_norm(node: Node) -> list[Any] | None:
    """The input, shape, weight, bias and eps of one of PyTorch's own norms."""
    if given := bound(node, "rms_norm", "input", "normalized_shape", weight=None, eps=None):
        return [*given[:3], None, given[3]]
    return bound(node, "layer_norm", "input", "normalized_shape", weight=None, bias=None, eps=1e-5)
