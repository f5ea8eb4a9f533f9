"""A kernel's whole declaration, checked for consistency."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..errors import ArgumentTypeError, ArgumentValueError
from .dtypes import FP4, DType, options_of
from .expr import DeviceId, Expr, IntLike, Var, bound_by, integer, terms, variables
from .names import check_source_name
from .params import (
    DataPointer,
    EnvStream,
    Param,
    Shape,
    Stream,
    Tensor,
    View,
    check_params,
    signature,
)


@dataclass(frozen=True)
class TensorMap:
    """For built-in ops: a TMA descriptor that the launcher encodes, as a field of a `Struct`.

    It copies boxes of the last two axes of `tensor`. `box` has the contiguous axis last, which is
    the tensor's second last if `transposed`. A box's lines are swizzled over their whole length.
    With `as_tf32`, floats are rounded to TF32 on the way.

    With `corners`, `tensor` is (image, y, x, channel), and a box's lines are pixels of a walk over
    it. They are the walk's lower and upper corner and its stride, each across and then down.

    With `ragged`, the map is for `ptx/ragged.cuh`, and `tensor` is (item, line, inner, along).
    The two are how much of `inner` a box has, and how much of it the map has.
    """

    tensor: Tensor
    box: tuple[IntLike, int]
    transposed: bool = False
    as_tf32: bool = False
    corners: tuple[IntLike, ...] = ()
    ragged: tuple[int, IntLike] | None = None


@dataclass(frozen=True)
class Struct:
    """For built-in ops: several args as one, of a C type whose fields are 8 bytes each."""

    name: str
    c_type: str
    fields: "tuple[Arg, ...]"

    @property
    def words(self) -> list[int]:
        """How many times 8 bytes each field takes."""
        return [16 if isinstance(field, TensorMap) else 1 for field in self.fields]


# What the C function can receive. None is a null pointer.
Arg: TypeAlias = Tensor | Stream | EnvStream | DataPointer | Expr | Struct | TensorMap | int | None

MAX_PARAMS = 128
MAX_OPERATIONS = 4096  # the time to compile a launcher grows faster than their number


def integers_in(param: Param) -> tuple[IntLike, ...]:
    if isinstance(param, Tensor):
        return param.shape + (param.strides or ())
    if isinstance(param, Shape):
        return param.dims
    return (param,) if isinstance(param, Var) else ()


def concrete(dtype: str | DType, dtypes: Mapping[str, str]) -> str:
    return dtypes[dtype.name] if isinstance(dtype, DType) else dtype


class Interface:
    """`params` are what Python passes, and `args` what the C function receives."""

    def __init__(self, name: str, params: Sequence[Param], args: Sequence[Arg] | None) -> None:
        self.name = check_source_name(name, "Kernel")
        declared = check_params(params)
        is_built_in = any(isinstance(param, View) for param in declared)
        if len(declared) > MAX_PARAMS and not is_built_in:
            raise self._invalid(f"expected at most {MAX_PARAMS} params, got {len(declared)}")
        self.params = tuple(param for param in declared if not isinstance(param, EnvStream))
        self.tensors = tuple(param for param in declared if isinstance(param, Tensor))
        self.text = signature(name, declared)
        self._check_params(declared)
        self.variables = self._by_name(
            bound[0]
            for param in declared
            for value in integers_in(param)
            if (bound := bound_by(value))
        )
        self.dtype_variables = self._dtype_variables()
        for param in declared:
            self.check_bound(integers_in(param), param.name)
        self.args = tuple(self._default_args() if args is None else self._checked_args(args))
        values = [*self.args, *(value for param in declared for value in integers_in(param))]
        if (count := sum(len(terms(value)[1:]) for value in values)) > MAX_OPERATIONS:
            raise self._invalid(
                f"expected at most {MAX_OPERATIONS} operations in all expressions, got {count}"
            )

    def refusal(self, what: str, expected: object, got: object) -> str:
        """The form that the launcher's refusals have too."""
        return f"{self.text}: {what}: expected {expected}, got {got}"

    def check_bound(self, values: Iterable[object], role: str) -> None:
        for value in values:
            for variable in variables(value):
                if variable.name not in self.variables:
                    raise self._invalid(
                        f"{role} uses {variable}, which no parameter binds: a variable has to "
                        "stand alone as a parameter, an extent or a stride"
                    )
                self._by_name([self.variables[variable.name], variable])
            for term in terms(value):
                if isinstance(term, DeviceId) and all(t.name != term.tensor for t in self.tensors):
                    raise self._invalid(f"{role} uses {term}, but no tensor has that name")

    def _invalid(self, problem: str) -> ArgumentValueError:
        return ArgumentValueError(f"Kernel {self.name}: {problem}")

    def _by_name(self, found: Iterable[Var]) -> dict[str, Var]:
        named: dict[str, Var] = {}
        for variable in found:
            if named.setdefault(variable.name, variable) != variable:
                raise self._invalid(f"two different variables are named {variable}")
        return named

    def _check_params(self, declared: Sequence[Param]) -> None:
        for name, count in Counter(param.name for param in declared).items():
            if count > 1:
                raise self._invalid(f"{count} parameters are named {name}")
        if sum(isinstance(param, Stream | EnvStream) for param in declared) > 1:
            raise self._invalid("expected at most one Stream or EnvStream, got more")
        if len({tensor.device_type for tensor in self.tensors} - {None}) > 1:
            raise self._invalid("all tensors of a call share one device, got both cpu and cuda")
        for tensor in self.tensors:
            if FP4 in options_of(tensor.dtype):
                raise self._invalid(
                    f"frameworks pass {FP4} in pairs: use spec.packed_fp4({tensor.name})"
                )

    def _dtype_variables(self) -> dict[str, DType]:
        named = {t.dtype.name: t.dtype for t in self.tensors if isinstance(t.dtype, DType)}
        for param in self.params:
            if isinstance(param, Tensor | Var) and isinstance(param.dtype, DType):
                if param.dtype.name not in named:
                    raise self._invalid(f"{param.name} uses {param.dtype}, which no tensor binds")
                if named[param.dtype.name] != param.dtype:
                    raise self._invalid(f"two different dtype variables are named {param.dtype}")
        return named

    def _default_args(self) -> Iterator[Arg]:
        """The params that hold data, then the variables that they bind."""
        passed = [param for param in self.params if isinstance(param, Tensor | Var | DataPointer)]
        yield from passed
        yield from (variable for variable in self.variables.values() if variable not in passed)

    def _checked_args(self, args: object) -> Iterator[Arg]:
        if not isinstance(args, list | tuple):
            raise ArgumentTypeError(f"args: expected a list, got {type(args).__name__}")
        for index, arg in enumerate(args):
            role = f"args[{index}]"
            if isinstance(arg, Shape):
                raise self._invalid(f"{role} is the Shape {arg.name}: pass its variables instead")
            if isinstance(arg, Tensor | Stream | DataPointer):
                if arg not in self.params:
                    raise self._invalid(f"{role} is {arg.name}, which is not among the params")
            elif isinstance(arg, EnvStream) and any(isinstance(p, Stream) for p in self.params):
                raise self._invalid(f"{role} is an EnvStream, but the launch is on a Stream")
            elif isinstance(arg, Struct):
                arg = Struct(arg.name, arg.c_type, tuple(self._checked_args(arg.fields)))
            elif not (arg is None or isinstance(arg, Var | EnvStream | TensorMap)):
                arg = integer(arg, role)
            self.check_bound([arg], role)
            yield arg
