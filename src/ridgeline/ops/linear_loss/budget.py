"""How much memory a chunk of logits may take.

It is an argument of each routine, so that a plan stays a pure function of its arguments. It comes
in a tuple, since a plan never sees the value of an int.
"""

import math
from functools import lru_cache
from typing import Any

from ...arrays import dynamo_is_tracing
from ...system.modules import imported

MOST, FEWEST = 2**30, 2**26  # bytes
_SHARE = 3  # of the free memory. An op holds up to two budgets, and the cache is fragmented
_SMALL_LOGITS = 2**24  # they fit the smallest budget in float32

_latest: dict[int, int] = {}  # by GPU


@lru_cache(maxsize=1)
def _reach(index: int, reserved: int) -> tuple[int, int]:
    """What PyTorch's cache could grow to, and the GPU's size. The driver is slow to ask."""
    free, total = imported("torch").cuda.mem_get_info(index)
    return free + reserved, total


def free_bytes(index: int) -> int:
    """What PyTorch could still allocate, from its cache and within any cap on the process."""
    cuda = imported("torch").cuda
    held = cuda.memory_stats_as_nested_dict(index)
    reserved, used = (
        held[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes")
    )
    reach, total = _reach(index, reserved)
    return int(min(reach, total * cuda.get_per_process_memory_fraction(index)) - used)


def within(free: int) -> int:
    """A power of two, so that it seldom changes from one step to the next."""
    return min(MOST, 1 << max(FEWEST, free // _SHARE).bit_length() - 1)


def budget_for(x: Any, weight: Any) -> tuple[int]:
    """Only PyTorch's eager calls can ask how much is free."""
    torch = imported("torch")
    kinds = (torch.Tensor, torch.nn.Parameter) if torch and not dynamo_is_tracing() else ()
    if not (type(x) in kinds and type(weight) in kinds and x.is_cuda):
        return (MOST,)
    if math.prod(x.shape[:-1]) * math.prod(weight.shape[:1]) <= _SMALL_LOGITS:
        return (MOST,)
    if not torch.cuda.is_current_stream_capturing():
        # The weight's gradient, in float32, and its copy in the dtype of the products.
        fixed = weight.numel() * (4 * weight.requires_grad + 2 * (weight.dtype == torch.float32))
        _latest[x.device.index] = within(free_bytes(x.device.index) - fixed)
    return (_latest.get(x.device.index, MOST),)
