"""Wraps a kernel's source: dtype variables and constants before it, a prototype check after."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from ..errors import ArgumentValueError
from ..spec.dtypes import ELEMENTS
from ..spec.expr import Expr, dtype_of
from ..spec.interface import Arg, Interface, Struct, concrete
from ..spec.params import Tensor

Constant: TypeAlias = bool | int | float | str

CPU_ENTRY = "rl_entry"
_MAX_CUDA_ARGS = 200  # the prototype check recurses once for each, and NVRTC goes no deeper

# C would convert a mismatched argument silently.
_STRICT_CALLS = (
    "conversion",
    "sign-conversion",
    "int-conversion",
    "pointer-sign",
    "incompatible-pointer-types",
)


def _escaped(character: str) -> str:
    """Only what could end the string or start a trigraph, since #include reads no escapes."""
    if character.isprintable() and character not in '"\\?':
        return character
    data = character.encode(errors="surrogateescape")  # as in a path that is not UTF-8
    return "".join(f"\\{byte:03o}" for byte in data)


def _literal(value: Constant) -> str:
    if isinstance(value, str):
        return f'"{"".join(map(_escaped, value))}"'
    if isinstance(value, float) and not math.isfinite(value):
        return f"({'0.0' if math.isnan(value) else math.copysign(1, value)} / 0.0)"
    text = repr(float(value) if isinstance(value, float) else int(value))
    return f"({text})" if text.startswith("-") else text


def _c_type(arg: Arg, dtypes: Mapping[str, str]) -> str:
    if isinstance(arg, Tensor):
        return ELEMENTS[concrete(arg.dtype, dtypes)].c_type + "*"
    if isinstance(arg, Struct):
        return arg.c_type
    if isinstance(arg, Expr | int):
        return ELEMENTS[concrete(dtype_of(arg), dtypes)].c_type
    return "void*"


def _is_written(arg: Arg) -> bool:
    return isinstance(arg, Tensor) and arg.is_written


def _label(arg: Arg) -> str:
    return str(getattr(arg, "name", arg))


def _size_checks(interface: Interface, keyword: str) -> Iterator[str]:
    for arg in interface.args:
        if isinstance(arg, Struct):
            yield f'{keyword}(sizeof({arg.c_type}) == {8 * sum(arg.words)}, "{arg.name}");'


def _cuda_check(interface: Interface, dtypes: Mapping[str, str]) -> Iterator[str]:
    name, count = interface.name, len(interface.args)
    if count > _MAX_CUDA_ARGS:
        raise ArgumentValueError(
            f"Kernel {name}: expected at most {_MAX_CUDA_ARGS} args for CUDA, got {count}"
        )
    yield f"using rl_kernel = rl_prototype::Of<decltype(&{name})>;"
    yield (
        f"static_assert(rl_kernel::count == {count}, "
        f'"args has {count} items, and the prototype of {name} has another number");'
    )
    for index, arg in enumerate(interface.args):
        given = described = _c_type(arg, dtypes)
        if _is_written(arg):
            given, described = f"rl_prototype::Written<{given[:-1]}>", f"a written {given}"
        yield (
            f'static_assert(rl_kernel::takes<{index}, {given}>, "args[{index}], {_label(arg)}, '
            f'is {described}, which does not fit the prototype of {name}");'
        )


def _cpu_entry(interface: Interface, dtypes: Mapping[str, str]) -> Iterator[str]:
    yield "#if __has_attribute(access)  // GCC refuses it on a pointer to const"
    for index, arg in enumerate(interface.args):
        if _is_written(arg):
            yield (
                f"__typeof__({interface.name}) rl_writes_{index} __attribute__(("
                f"access(read_write, {index + 1})));  // args[{index}], {_label(arg)}, is written"
            )
    yield "#endif"
    yield from (f'#pragma GCC diagnostic error "-W{warning}"' for warning in _STRICT_CALLS)
    yield f'__attribute__((visibility("default"))) void {CPU_ENTRY}(void** rl_args) {{'
    yield f"  {interface.name}(  // args has to fit the prototype"
    for index, arg in enumerate(interface.args):
        comma = "," if index + 1 < len(interface.args) else ""
        value = f"*({_c_type(arg, dtypes)}*)rl_args[{index}]"
        yield f"      {value}{comma}  // args[{index}], {_label(arg)}"
    yield "  );\n}"


def wrap(
    interface: Interface,
    dtypes: Mapping[str, str],
    constants: Mapping[str, Constant],
    source: str,
    *,
    cuda: bool,
    pdl: bool,
) -> dict[str, str]:
    """The files of a unit. The user's text is a file of its own, so its line numbers hold."""
    suffix, header = (".cu", "prototype.cuh") if cuda else (".c", "types.h")
    lines = [
        f'#include "ridgeline/{header}"',
        *(f"typedef {ELEMENTS[dtype].c_type} {name};" for name, dtype in sorted(dtypes.items())),
        *(f"#define {name} {_literal(value)}" for name, value in constants.items()),
        # The compiler would move loads through such a pointer ahead of the wait.
        *(["#define __restrict__", "#define __restrict"] if pdl else []),
        f'#include "{interface.name}{suffix}"',
        *(f"#undef {name}" for name in constants),
        *_size_checks(interface, "static_assert" if cuda else "_Static_assert"),
        *(_cuda_check if cuda else _cpu_entry)(interface, dtypes),
    ]
    return {f"ridgeline-main{suffix}": "\n".join(lines) + "\n", interface.name + suffix: source}
