"""For packs. The loss calls other routines as it runs, so only a run shows what it needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...arrays.plan import Array, Number, dense_strides
from ...system.modules import imported
from .chunks import GPU_ROW_MULTIPLE, GPU_ROWS, Request
from .products import input_config


def list_kernels(compute: Callable[..., Any], request: Request, total: Array | None) -> None:
    """Calls on tensors with no data are announced to the pack, and run nothing."""
    torch = imported("torch")
    if not torch or request.group:
        return

    def without_data(arg: Any) -> Any:
        if isinstance(arg, Array):
            return torch.empty(arg.shape, dtype=getattr(torch, arg.dtype), device="meta")
        return arg.type(1) if isinstance(arg, Number) else arg

    compute(*map(without_data, (*request, None, total)))


def other_batches(*args: Any) -> Iterator[Sequence[Any]]:
    """With two chunks, and with each kind of config for the input's gradient."""
    count = len(Request._fields)
    request = Request(*args[:count])
    if not (isinstance(request.x, Array) and request.x.shape):
        return
    width, sizes = request.x.shape[-1], range(GPU_ROW_MULTIPLE, GPU_ROWS[1] + 1, GPU_ROW_MULTIPLE)

    def shaped(array: Any, *shape: int) -> Any:
        is_array = isinstance(array, Array)
        return replace(array, shape=shape, strides=dense_strides(shape)) if is_array else array

    for rows in {input_config(rows, width).split_k > 1: rows for rows in sizes}.values():
        changed = request._replace(
            x=shaped(request.x, 2 * rows, width),
            target=shaped(request.target, 2 * rows),
            dloss=shaped(request.dloss, 2 * rows),
        )
        yield (*changed, *args[count:])
