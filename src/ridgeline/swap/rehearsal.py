"""Runs a probe's code with no launch of ours, to learn all of its kernels before any is there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..arrays.foresight import look_past, start_builds
from ..arrays.plan import Launch, as_result
from ..arrays.routine import Routine
from ..arrays.torch_adapter import ADAPTER, allocate
from ..system import ahead


class _Rehearsal(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import Dynamo

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})

    def call_routine(self, routine: Routine, args: Sequence[Any]) -> Any:
        plan = routine.plan_on(None, described := ADAPTER.described(routine, args))
        start_builds([step for step in plan.steps if isinstance(step, Launch)], set())
        look_past(routine, plan, args, set())
        device, layouts = torch.device(str(plan.device)), routine.missing_outputs(described)
        # Zeros, since PyTorch's operations may take them for indices.
        made = {at: allocate(layout, device).zero_() for at, layout in layouts.items()}
        return as_result([made.get(at, args[at]) for at in routine.results])


@contextmanager
def rehearsing() -> Iterator[None]:
    """Routines start their builds and give zeros. An error only ends the block."""
    with ahead.looking():
        # `with` would also set flags of the process, which probes that overlap would leave set.
        torch._C._push_on_torch_dispatch_stack(_Rehearsal())  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)
