"""Names go into C source, so they are identifiers and nothing else."""

import re

from ..errors import ArgumentTypeError, ArgumentValueError

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
# C and C++ share the keywords. A compiler calls the four functions by itself, as for a loop that
# fills an array, and would reach a kernel of that name.
_TAKEN = re.compile(
    "asm|auto|bool|break|case|char|const|continue|default|do|double|else|enum|extern|false|float"
    "|for|goto|if|inline|int|long|register|return|short|signed|sizeof|static|struct|switch|true"
    "|typedef|union|unsigned|void|volatile|while|memcmp|memcpy|memmove|memset"
)


def check_name(name: object, role: str) -> str:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"{role} name: expected a string, got {type(name).__name__}")
    if not _IDENTIFIER.fullmatch(name):
        raise ArgumentValueError(
            f"{role} name: expected a C identifier of at most 128 characters, got {name[:140]!r}"
        )
    return name


def check_source_name(name: object, role: str) -> str:
    """For a name that the kernel's source sees as it is. The others get a prefix."""
    checked = check_name(name, role)
    if _TAKEN.fullmatch(checked):
        raise ArgumentValueError(f"{role} name: expected one that C does not reserve, got {name!r}")
    return checked
