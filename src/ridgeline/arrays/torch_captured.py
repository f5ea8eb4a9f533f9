"""Finds the trainable tensors that an op's forward names without getting them as arguments."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from inspect import getattr_static
from itertools import takewhile
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

_WITHOUT_GRADIENT = frozenset(
    """data detach device dim dtype grad is_cuda ndim new_empty new_full new_ones new_zeros numel
    requires_grad shape size""".split()  # noqa: SIM905
)


@lru_cache(256)
def _dotted_names(code: CodeType) -> list[tuple[bool, list[str]]]:
    """Whether each starts at a global, and its parts."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    found = [x for inner in code.co_consts if type(inner) is CodeType for x in _dotted_names(inner)]
    for at, step in enumerate(steps):
        if step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            rest = takewhile(lambda x: x.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[at + 1 :])
            first = step.argval[-1] if type(step.argval) is tuple else step.argval
            found.append((step.opname == "LOAD_GLOBAL", [first, *(x.argval for x in rest)]))
    return found


def _member(owner: Any, name: str) -> Any:
    """Looking runs no code, so a property is found as itself."""
    if isinstance(owner, nn.Module):
        for table in (owner._parameters, owner._buffers, owner._modules):
            if name in table:
                return table[name]
    return getattr_static(owner, name, None)


def _tensors_of(name: str, value: Any) -> list[tuple[str, Tensor]]:
    if isinstance(value, nn.Module):
        return [*value.named_parameters(name)]
    return [(name, value)] if isinstance(value, Tensor) else []


def captured_by(forward: Any) -> Iterator[tuple[str, Tensor]]:
    """By its own code, with their names. The functions that it calls are not read."""
    yield from _tensors_of("forward", forward)
    if isinstance(owner := getattr(forward, "__self__", None), Tensor):
        yield "self", owner
    if isinstance(forward, partial):
        for name, value in (*enumerate(forward.args), *forward.keywords.items()):
            yield from _tensors_of(f"partial's {name}", value)
        yield from captured_by(forward.func)
    function = forward.__func__ if type(forward) is MethodType else forward
    if type(function) is not FunctionType:
        return
    code, variables = function.__code__, {}
    if function is not forward:
        variables[code.co_varnames[0]] = forward.__self__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            variables[name] = cell.cell_contents
    for is_global, (name, *rest) in _dotted_names(code):
        value = (function.__globals__ if is_global else variables).get(name)
        while rest and not isinstance(value, Tensor):
            name, value = f"{name}.{rest[0]}", _member(value, rest[0])
            rest = rest[1:]
        if _WITHOUT_GRADIENT.isdisjoint(rest[:1]):
            yield from _tensors_of(name, value)
