"""The part of a signature's meaning that is needed before there is a launcher to ask.

Dtypes pick the code to compile, and extents size the outputs. The launcher checks everything.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays.plan import VECTOR_BYTES, Array, Layout, Number
from ..errors import ArgumentTypeError, ArgumentValueError
from ..spec.dtypes import ELEMENTS, DType, options_of
from ..spec.expr import IntLike, Var, bound_by, ceil_div, evaluate
from ..spec.interface import Interface, concrete
from ..spec.params import Shape, Tensor


def kind_of(arg: object) -> str:
    """What came, for an error message."""
    if isinstance(arg, Array):
        return "an array"
    kind = arg.type if isinstance(arg, Number) else type(arg)
    home = "numpy." if kind.__module__ == "numpy" else ""  # which has a `bool` of its own
    return "None" if arg is None else home + kind.__name__


def bind_dtypes(interface: Interface, args: Sequence[Any]) -> dict[str, str]:
    """Also checks that arrays came where they should, with the right rank."""
    dtypes: dict[str, str] = {}
    sources: dict[str, str] = {}
    for param, arg in zip(interface.params, args, strict=True):
        if not isinstance(param, Tensor):
            if isinstance(arg, Array):
                raise ArgumentTypeError(interface.refusal(param.name, "a Python value", "an array"))
            continue
        if arg is None and param.is_output:
            continue
        if not isinstance(arg, Array):
            raise ArgumentTypeError(interface.refusal(param.name, "an array", kind_of(arg)))
        allowed, origin = options_of(param.dtype), ""
        if isinstance(param.dtype, DType):
            name = param.dtype.name
            if name in dtypes:
                allowed, origin = (dtypes[name],), f" ({name}, from {sources[name]})"
            else:
                dtypes[name], sources[name] = arg.dtype, param.name
        if arg.dtype not in allowed:
            expected = " or ".join(allowed) + origin
            raise ArgumentTypeError(interface.refusal(f"{param.name}.dtype", expected, arg.dtype))
        if len(arg.shape) != len(param.shape) and not param.folds:
            ranks = f"rank {len(param.shape)}", f"rank {len(arg.shape)}"
            raise ArgumentValueError(interface.refusal(param.name, *ranks))
    return dtypes


def _bind_variables(interface: Interface, args: Sequence[Any]) -> dict[str, int]:
    values: dict[str, int] = {}
    for param, arg in zip(interface.params, args, strict=True):
        pairs: list[tuple[IntLike, Any]] = []
        if isinstance(param, Tensor) and arg is not None:
            values.update({str(t.device_id): arg.device.ordinal for t in interface.tensors})
            pairs += zip(param.shape, arg.shape, strict=True)
            if param.strides:
                strides = zip(param.strides, arg.strides, arg.shape, strict=True)
                pairs += [(declared, given) for declared, given, extent in strides if extent != 1]
        elif isinstance(param, Shape):
            if not isinstance(arg, tuple | list) or not all(map(_is_integer, arg)):
                raise ArgumentTypeError(
                    interface.refusal(param.name, "a tuple of ints", kind_of(arg))
                )
            if len(arg) != len(param.dims):
                expected = f"{len(param.dims)} ints"
                raise ArgumentValueError(interface.refusal(param.name, expected, len(arg)))
            pairs += zip(param.dims, arg, strict=True)
        elif isinstance(param, Var) and param.is_integer and not isinstance(arg, Number):
            if not _is_integer(arg):
                raise ArgumentTypeError(interface.refusal(param.name, "an int", kind_of(arg)))
            pairs.append((param, arg))
        elif isinstance(param, Var) and param.is_integer and arg.type is not int:
            raise ArgumentTypeError(interface.refusal(param.name, "an int", kind_of(arg)))
        for declared, given in pairs:
            if bound := bound_by(declared):
                values.setdefault(bound[0].name, given * bound[1])
                if not isinstance(param, Tensor):
                    _check_range(interface, param.name, bound[0], given * bound[1])
    return values


def _check_range(interface: Interface, name: str, variable: Var, value: int) -> None:
    """An array's extents are sizes that exist. A bare number might size an absurd output."""
    element = ELEMENTS[str(variable.dtype)]
    least = -(2 ** (element.bits - 1)) if element.kind == "int" else 0
    if isinstance(value, int) and not least <= value < least + 2**element.bits:
        raise ArgumentValueError(
            interface.refusal(name, f"a value that fits {variable.dtype}", value)
        )


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def _strides(
    tensor: Tensor, shape: Sequence[int], values: dict[str, int]
) -> tuple[int, ...] | None:
    """A stride variable that no input bound gets the least value that its divisibility allows."""
    if tensor.strides is None:
        return None
    strides, reach = {}, 1
    innermost_first = sorted(enumerate(tensor.strides), key=lambda item: (item[1] != 1, -item[0]))
    for axis, declared in innermost_first:
        if (bound := bound_by(declared)) and bound[0].name not in values:
            variable, factor = bound
            multiple = variable.divisibility or 1
            values[variable.name] = (
                evaluate(ceil_div(variable, multiple), {variable.name: reach * factor}) * multiple
            )
        strides[axis] = evaluate(declared, values)
        reach = max(reach, strides[axis] * shape[axis])
    return tuple(strides[axis] for axis in range(len(shape)))


def output_layouts(interface: Interface, args: Sequence[Any]) -> Mapping[str, Layout]:
    """The outputs that `args` leaves out, by name."""
    dtypes = bind_dtypes(interface, args)
    values = _bind_variables(interface, args)
    layouts = {}
    for param, arg in zip(interface.params, args, strict=True):
        if not (isinstance(param, Tensor) and arg is None):
            continue
        try:
            shape = tuple(evaluate(extent, values) for extent in param.shape)
            strides = _strides(param, shape, values)
            dtype = concrete(param.dtype, dtypes)
        except KeyError as unbound:
            expected = f"an array, since no input binds {unbound.args[0]}"
            raise ArgumentTypeError(interface.refusal(param.name, expected, "nothing")) from None
        except ZeroDivisionError:
            raise ArgumentValueError(
                interface.refusal(f"{param.name}.shape", "extents", "a division by zero")
            ) from None
        if any(isinstance(size, int) and size < 0 for size in (*shape, *(strides or ()))):
            expected = "extents and strides of 0 or more"
            raise ArgumentValueError(
                interface.refusal(param.name, expected, f"{list(shape)} and {list(strides or ())}")
            )
        layouts[param.name] = Layout(shape, dtype, strides, param.data_alignment or VECTOR_BYTES)
    return layouts
