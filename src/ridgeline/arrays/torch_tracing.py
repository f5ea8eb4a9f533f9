"""A routine as an operator, for torch.compile, fake tensors and tensor subclasses.

One operator serves every routine. The trace allocates the outputs and the operator writes them,
so it needs no shape function; the plan is chosen when the graph runs, from the real layouts.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from ..errors import UnsupportedError
from ..spec.dtypes import dtype_name
from .executable import MISS
from .plan import as_result
from .routine import Routine, by_token
from .torch_adapter import ADAPTER, allocate

_library = torch.library.Library("ridgeline", "DEF")
_library.define(
    "run(str routine, str form, Tensor[] read, Tensor(a!)[] written, SymInt[] ints, "
    "float[] floats) -> ()"
)

_parse = lru_cache(maxsize=1024)(json.loads)


def _take_apart(routine: Routine, args: Sequence[Any]) -> tuple[Any, ...]:
    """The operator's arguments. `form` says, for each of the routine's, which list holds it."""
    lists: dict[str, list[Any]] = {"read": [], "written": [], "ints": [], "floats": []}

    def placed(arg: Any, position: int) -> Any:
        if arg is None or isinstance(arg, bool | str | torch.dtype):
            return {"constant": dtype_name(arg) if isinstance(arg, torch.dtype) else arg}
        if isinstance(arg, tuple | list):
            return [placed(item, position) for item in arg]
        if isinstance(arg, torch.Tensor):
            home = "written" if position in routine.written else "read"
        elif isinstance(arg, int | torch.SymInt):
            home = "ints"
        elif isinstance(arg, float | torch.SymFloat):
            home, arg = "floats", float(arg)
        else:
            raise UnsupportedError(
                f"{routine.title}: {routine.names[position]}: "
                f"a {type(arg).__name__} cannot be traced"
            )
        lists[home].append(arg)
        return home

    form = [placed(arg, position) for position, arg in enumerate(args)]
    return routine.token, json.dumps(form), *lists.values()


def _run(token: str, form: str, read: Any, written: Any, ints: Any, floats: Any) -> None:
    lists = {
        "read": iter(read),
        "written": iter(written),
        "ints": iter(ints),
        "floats": iter(floats),
    }

    def rebuilt(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(rebuilt, item))
        value = item["constant"] if isinstance(item, dict) else next(lists[item])
        is_subclass = isinstance(value, torch.Tensor) and type(value) is not torch.Tensor
        return value.as_subclass(torch.Tensor) if is_subclass else value

    routine, args = by_token(token), rebuilt(_parse(form))
    if routine.warm(args) is MISS:
        ADAPTER.run(routine, args)


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ridgeline::run", lambda *args: None, lib=_library)


def call_through_dispatcher(routine: Routine, args: Sequence[Any]) -> Any:
    # Numbers keep their values, symbolic or not: one may size an output.
    described = [
        ADAPTER.describe(arg, slot) if isinstance(arg, torch.Tensor) else arg
        for slot, arg in enumerate(args)
    ]
    layouts = routine.missing_outputs(described)
    routine.device_of(described)
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
    filled = [allocate(layouts[i], device) if i in layouts else arg for i, arg in enumerate(args)]
    torch.ops.ridgeline.run(*_take_apart(routine, filled))
    return as_result([filled[position] for position in routine.results])
