"""A routine as an operator, for torch.compile, fake tensors and tensor subclasses.

One operator serves every routine. The trace allocates the outputs and the operator writes them,
so it needs no shape function; the plan is chosen when the graph runs, from the real layouts.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch

from ..errors import UnsupportedError
from ..settings import NAMESPACE
from ..spec.dtypes import dtype_name
from .plan import as_result
from .routine import Routine, by_token
from .torch_adapter import ADAPTER, allocate

_library = torch.library.Library(NAMESPACE, "DEF")
_library.define(
    "run(str routine, str form, Tensor[] read, Tensor(a!)[] written, SymInt[] ints, "
    "float[] floats) -> ()"
)

_LISTS = ("read", "written", "ints", "floats")
_parse = lru_cache(maxsize=1024)(json.loads)


def _placed(arg: Any, home_of_tensors: str, lists: dict[str, list[Any]], what: str) -> Any:
    """Puts `arg` into one of the operator's lists, and says where to find it."""
    if arg is None or isinstance(arg, bool | str | torch.dtype):
        return {"constant": dtype_name(arg) if isinstance(arg, torch.dtype) else arg}
    if isinstance(arg, tuple | list):
        return [_placed(item, home_of_tensors, lists, what) for item in arg]
    if isinstance(arg, torch.Tensor):
        home = home_of_tensors
    elif isinstance(arg, int | torch.SymInt):
        home = "ints"
    elif isinstance(arg, float | torch.SymFloat):
        home, arg = "floats", float(arg)
    else:
        raise UnsupportedError(f"{what}: a {type(arg).__name__} cannot be traced")
    lists[home].append(arg)
    return home


def _take_apart(routine: Routine, args: Sequence[Any]) -> tuple[Any, ...]:
    lists: dict[str, list[Any]] = {name: [] for name in _LISTS}
    form = [
        _placed(
            arg, "written" if i in routine.written else "read", lists, f"{routine.title}: {name}"
        )
        for i, (name, arg) in enumerate(zip(routine.names, args, strict=True))
    ]
    return routine.token_for_graph(), json.dumps(form), *lists.values()


# Not a closure: a recursive one is a reference cycle, which would keep the tensors alive.
def _rebuilt(form: Any, lists: dict[str, Iterator[Any]]) -> Any:
    if isinstance(form, list):
        return tuple([_rebuilt(item, lists) for item in form])
    value = form["constant"] if isinstance(form, dict) else next(lists[form])
    is_subclass = isinstance(value, torch.Tensor) and type(value) is not torch.Tensor
    return value.as_subclass(torch.Tensor) if is_subclass else value


def _run(token: str, form: str, *lists: Any) -> None:
    routine = by_token(token)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in lists[0]):
        raise UnsupportedError(f"{routine.title}: this graph was traced without its gradient")
    args = _rebuilt(_parse(form), dict(zip(_LISTS, map(iter, lists), strict=True)))
    routine.call(args, lambda *args: ADAPTER.run(routine, args))


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::run", lambda *args: None, lib=_library)


def call_through_dispatcher(routine: Routine, args: Sequence[Any]) -> Any:
    # Numbers keep their values, symbolic or not: one may size an output.
    described = [
        ADAPTER.describe(arg, slot) if isinstance(arg, torch.Tensor) else arg
        for slot, arg in enumerate(args)
    ]
    if not routine.written:
        raise UnsupportedError(f"{routine.title}: it writes no tensor, so a trace would drop it")
    layouts = routine.missing_outputs(described)
    routine.device_of(described)
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
    filled = [allocate(layouts[i], device) if i in layouts else arg for i, arg in enumerate(args)]
    getattr(torch.ops, NAMESPACE).run(*_take_apart(routine, filled))
    return as_result([filled[position] for position in routine.results])
