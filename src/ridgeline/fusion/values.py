"""The stand-ins that an epilogue is run on. torch.compile reads this file, so it stays simple."""

from numbers import Real
from typing import Any, NoReturn

from ..arrays.library import is_array
from ..errors import ArgumentTypeError, ArgumentValueError
from ..spec.dtypes import dtype_name
from ..system.modules import imported
from .graph import COMPARISONS, MASK, Node
from .versions import version_of

MAX_NODES = 512
CASTS = ("float16", "bfloat16", "float32", "bool")
OWN_GRADIENT = (
    "the fused gradient would ignore this `no_grad` or autograd.Function. Do that step outside, or "
    "for inference make the whole call under `torch.no_grad()`"
)

# What a value depends on: the inputs alone, an accumulator, or a finished reduction.
OUTSIDE, TILE, REDUCED = 0, 1, 2
# These give a truth value if their last two operands are such.
_KEEPING_TRUTH = ("where", "add", "multiply", "maximum", "minimum")

# What PyTorch calls an operator with a tensor on its left, and the method that answers it.
_REFLECTED = {
    **{name: f"__r{name}__" for name in ("add", "sub", "mul", "pow")},
    **{f"__{name}__": f"__r{name}__" for name in ("pow", "and", "or", "xor")},
    "div": "__rtruediv__",
    "lt": "__gt__",
    "le": "__ge__",
    "gt": "__lt__",
    "ge": "__le__",
    "eq": "__eq__",
    "__eq__": "__eq__",
    "ne": "__ne__",
}


def _is_grad_enabled() -> bool:
    torch = imported("torch")
    return torch is not None and torch.is_grad_enabled()


class Tape:
    """The nodes so far, and the numbers and arrays that were met on the way.

    Each of those becomes an input, since a literal looks like a variable of a closure. With
    `trusts_numbers`, as in a derivative, numbers become constants, and nothing is refused.
    """

    def __init__(self, trusts_numbers: bool = False) -> None:
        self.nodes: list[Node] = []
        self.captured: list[Any] = []
        self.trusts_numbers = trusts_numbers
        self.kind = Value
        self.versions: list[tuple[Any, int | None]] = []
        self.refusal: str | None = None
        self.needs_autograd = not trusts_numbers and _is_grad_enabled()

    def refuse(self, reason: str) -> NoReturn:
        """It is kept, since code that catches the error goes on as it would not for a number."""
        self.refusal = reason
        raise ArgumentTypeError(reason)

    def has_changed(self) -> bool:
        return True in [version_of(operand) != version for operand, version in self.versions]

    def add(self, node: Node, stage: int = OUTSIDE, dtype: str | None = None) -> "Value":
        if len(self.nodes) >= MAX_NODES and not self.trusts_numbers:
            raise ArgumentValueError(f"expected at most {MAX_NODES} operations, got more")
        if self.needs_autograd and not _is_grad_enabled():
            self.refuse(OWN_GRADIENT)
        self.nodes.append(node)
        return self.kind(self, len(self.nodes) - 1, stage, dtype)

    def constant(self, number: float) -> "Value":
        return self.add(("constant", (), float(number)))

    def input(self, name: str) -> "Value":
        return self.add(("input", (), name))

    def lift(self, operand: Any) -> "Value":
        if isinstance(operand, Value):
            if operand.tape is not self:
                raise ArgumentTypeError("this value was kept from another call")
            return operand
        is_truth = type(operand).__name__ == "bool"  # Python's or NumPy's
        if self.trusts_numbers or is_truth:
            value = self.constant(operand)
            value.is_truth = is_truth
            return value
        if not (isinstance(operand, int | float | Real) or is_array(operand)):
            raise ArgumentTypeError(f"expected a number or an array, got {type(operand).__name__}")
        for position, earlier in enumerate(self.captured):
            if is_array(operand) and earlier is operand:
                node = "input", (), f"closure[{position}]"
                return self.kind(self, self.nodes.index(node), OUTSIDE, None)
        self.captured.append(operand)
        self.versions.append((operand, version_of(operand)))
        return self.input(f"closure[{len(self.captured) - 1}]")

    def apply(self, operation: str, *operands: Any, detail: Any = None) -> "Value":
        values = [self.lift(operand) for operand in operands]
        stages = [value.stage for value in values]
        if TILE in stages and REDUCED in stages:
            raise ArgumentTypeError(
                "a reduction is fed back into the tile, but it is finished only after every tile. "
                "Return both, and combine them afterwards"
            )
        node = operation, tuple([value.position for value in values]), detail
        dtype = "bool" if operation in COMPARISONS else detail
        result = self.add(node, max(stages), dtype)
        if values[-1].is_truth and operation in _KEEPING_TRUTH:
            result.is_truth = values[-2].is_truth
        return result

    def truth(self, operand: Any, zero: "Value") -> "Value":
        """An operand of &, |, ^ or ~. The detail has each call check an array's dtype."""
        value = self.lift(operand)
        is_given = self.nodes[value.position][0] == "input"
        if not (value.is_truth or (is_given and (value is operand or is_array(operand)))):
            raise ArgumentTypeError(
                "&, |, ^ and ~ take comparisons and bool arrays, since on numbers they would be "
                "bitwise. Write `x != 0`"
            )
        return self.apply("not_equal", value, zero, detail=MASK)


class Value:
    """An element of the accumulator, of an argument, or of something computed from them.

    It is a float32 whatever it came from. `stored_as` is the dtype that it has as a result.
    """

    is_stand_in = True  # for `Op`
    __array_ufunc__ = None  # NumPy's operators then defer to ours

    def __init__(self, tape: Tape, position: int, stage: int, stored_as: str | None) -> None:
        self.tape = tape
        self.position = position
        self.stage = stage
        self.stored_as = stored_as
        self.is_truth = stored_as == "bool"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        """Under torch.compile, a tensor on the left does not defer to us by itself."""
        if len(args) == 2 and isinstance(args[1], Value) and not named:
            tensor = imported("torch").Tensor
            for name, method in _REFLECTED.items():
                if function == getattr(tensor, name):  # `is` misses __eq__ in PyTorch 2.11
                    return getattr(args[1], method)(args[0])
        raise ArgumentTypeError(f"PyTorch's {function.__name__} cannot be fused. Use rl.math")

    def __add__(self, other: Any) -> "Value":
        return self.tape.apply("add", self, other)

    def __radd__(self, other: Any) -> "Value":
        return self.tape.apply("add", other, self)

    def __sub__(self, other: Any) -> "Value":
        return self.tape.apply("subtract", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.tape.apply("subtract", other, self)

    def __mul__(self, other: Any) -> "Value":
        return self.tape.apply("multiply", self, other)

    def __rmul__(self, other: Any) -> "Value":
        return self.tape.apply("multiply", other, self)

    def __truediv__(self, other: Any) -> "Value":
        return self.tape.apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.tape.apply("divide", other, self)

    def __pow__(self, other: Any) -> "Value":
        return self.tape.apply("power", self, other)

    def __rpow__(self, other: Any) -> "Value":
        return self.tape.apply("power", other, self)

    def __neg__(self) -> "Value":
        return self.tape.apply("negative", self)

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return self.tape.apply("absolute", self)

    def __lt__(self, other: Any) -> "Value":
        return self.tape.apply("less", self, other)

    def __le__(self, other: Any) -> "Value":
        return self.tape.apply("less_equal", self, other)

    def __gt__(self, other: Any) -> "Value":
        return self.tape.apply("less", other, self)

    def __ge__(self, other: Any) -> "Value":
        return self.tape.apply("less_equal", other, self)

    def __eq__(self, other: Any) -> "Value":  # type: ignore[override]
        return self.tape.apply("equal", self, other)

    def __ne__(self, other: Any) -> "Value":  # type: ignore[override]
        return self.tape.apply("not_equal", self, other)

    def _logical(self, operation: str, other: Any) -> "Value":
        zero = self.tape.constant(0)
        truths = [self.tape.truth(x, zero) for x in (self, other)]
        return self.tape.apply(operation, *truths).astype("bool")

    def __and__(self, other: Any) -> "Value":
        return self._logical("multiply", other)

    def __or__(self, other: Any) -> "Value":
        return self._logical("add", other)

    def __xor__(self, other: Any) -> "Value":
        return self._logical("not_equal", other)

    def __invert__(self) -> "Value":
        return self._logical("equal", False)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def astype(self, dtype: Any) -> "Value":
        name = dtype_name(dtype)
        if name not in CASTS:
            raise ArgumentTypeError(f"expected a cast to {', '.join(CASTS)}, got one to {name}")
        return self.tape.apply("cast", self, detail=name)

    to = astype

    def _reduce(self, operation: str, axis: Any, keepdims: bool, named: dict[str, Any]) -> "Value":
        """`named` may hold PyTorch's spellings."""
        axis, keepdims = named.pop("dim", axis), named.pop("keepdim", keepdims)
        if named:
            raise ArgumentTypeError(
                f"{operation} takes axis and keepdims, got {', '.join(named)}. "
                "NumPy's own functions cannot be fused"
            )
        axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        if axis is not None and not all(type(item) is int for item in axes):
            raise ArgumentTypeError(f"{operation}: expected an int or a tuple of them as its axis")
        if not isinstance(keepdims, int):  # such as a dtype, which NumPy takes in that place
            raise ArgumentTypeError(f"{operation}: expected a bool as keepdims, got {keepdims!r}")
        if self.stage == OUTSIDE:
            raise ArgumentTypeError(
                f"this {operation} does not depend on the accumulator: compute it beforehand"
            )
        detail = None if axis is None else axes, bool(keepdims)
        reduced = self.tape.add((operation, (self.position,), detail), REDUCED)
        reduced.is_truth = self.is_truth and operation in ("max", "min")
        return reduced

    def sum(self, axis: Any = None, keepdims: bool = False, **named: Any) -> "Value":
        return self._reduce("sum", axis, keepdims, named)

    def mean(self, axis: Any = None, keepdims: bool = False, **named: Any) -> "Value":
        return self._reduce("mean", axis, keepdims, named)

    def max(self, axis: Any = None, keepdims: bool = False, **named: Any) -> "Value":
        return self._reduce("max", axis, keepdims, named)

    def min(self, axis: Any = None, keepdims: bool = False, **named: Any) -> "Value":
        return self._reduce("min", axis, keepdims, named)

    amax, amin = max, min

    def __hash__(self) -> int:
        self.tape.refuse(
            "a look-up in a dict or a set needs a value that exists only in the kernel"
        )

    def __bool__(self) -> NoReturn:
        self.tape.refuse(
            "an `if`, `and`, `or`, `not`, `min` or `max` needs a value that exists only in the "
            "kernel. Use rl.math.where, rl.math.clamp, & and |"
        )

    def __float__(self) -> NoReturn:
        self.tape.refuse("this needs a value that exists only in the kernel. Use rl.math")

    def __repr__(self, *_: str) -> str:
        raise ArgumentTypeError("text needs a value that exists only in the kernel")

    __str__ = __format__ = __repr__

    def __array__(self, *args: Any, **named: Any) -> NoReturn:
        raise ArgumentTypeError("a NumPy call cannot be fused. Use rl.math")

    def float(self) -> "Value":
        return self.astype("float32")

    def half(self) -> "Value":
        return self.astype("float16")

    def bfloat16(self) -> "Value":
        return self.astype("bfloat16")

    def clamp(self, min: Any = None, max: Any = None) -> "Value":
        from .functions import clamp

        clamped: Value = clamp(self, min, max)
        return clamped

    clip = clamp
