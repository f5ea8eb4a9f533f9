"""Names go into C source, so they are identifiers and nothing else."""

import re

from ..errors import ArgumentTypeError, ArgumentValueError

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


def check_name(name: object, role: str) -> str:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"{role} name: expected a string, got {type(name).__name__}")
    if not _IDENTIFIER.fullmatch(name):
        raise ArgumentValueError(
            f"{role} name: expected a C identifier of at most 128 characters, got {name[:140]!r}"
        )
    return name
