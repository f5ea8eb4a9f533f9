"""PyTorch tensors. A plain call goes straight to the launcher; the dispatcher would double it."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.nn import Parameter

from ..errors import ArgumentTypeError, RidgelineError, UnsupportedError
from ..spec.dtypes import ELEMENTS, FP4_PAIR, dtype_name
from ..system import Device, cpu, torch_private
from .adapter import Differentiable, EagerAdapter
from .formula import run_formula
from .plan import VECTOR_BYTES, Array, Layout, Plan, dense_strides, has_distinct_elements
from .routine import Routine
from .torch_autograd import call_op, has_own_dispatch

torch_private.require_for_ops()
jit_is_tracing, dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack

# What PyTorch's CPU allocator guarantees; its CUDA allocator gives more.
_ALLOCATOR_ALIGNMENT = 64
_HUGE_PAGES_FROM_BYTES = 2**22


def torch_dtype(dtype: str) -> torch.dtype:
    found: torch.dtype = getattr(torch, "float4_e2m1fn_x2" if dtype == FP4_PAIR else dtype)
    return found


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Parameter) and not tensor.is_meta


def allocate(layout: Layout, device: torch.device) -> Tensor:
    dtype = torch_dtype(layout.dtype)
    if layout.strides is None:
        tensor = torch.empty(layout.shape, dtype=dtype, device=device)
    else:
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=device)
    if layout.alignment > _ALLOCATOR_ALIGNMENT and is_plain(tensor):
        storage = tensor.untyped_storage()
        storage.resize_(storage.nbytes() + layout.alignment)
        offset = -storage.data_ptr() % layout.alignment // tensor.itemsize
        tensor.as_strided_(tensor.shape, tensor.stride(), offset)
    return tensor


def _allocate_in_huge_pages(layout: Layout, device: torch.device) -> Tensor:
    tensor = allocate(layout, device)
    cpu.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class TorchAdapter(EagerAdapter):
    name = "PyTorch"
    array_type = Tensor

    def key(self, array: Any) -> Hashable:
        pointer = array.data_ptr()  # 0 for a wrapper that has no memory
        address = pointer % VECTOR_BYTES == 0, pointer == 0
        return array.shape, array.stride(), array.dtype, array.device, address, array.is_neg()

    def guard(self, arrays: Mapping[str, Any], name_of: Callable[[Any], str]) -> str:
        tracked = " or ".join(f"{array}.requires_grad" for array in arrays)
        special = [
            f"{name_of(dispatch_modes)}()",
            f"{name_of(jit_is_tracing)}()",
            f"{name_of(forward_ad)}._current_level >= 0",
            f"(({tracked}) and {name_of(is_grad_enabled)}())",
            *(f"{array}.is_neg()" for array in arrays),
        ]
        return f"not ({' or '.join(special)})"

    def describe(self, array: Any, slot: int) -> Array:
        return Array(
            slot,
            tuple(array.shape),
            array.stride(),
            dtype_name(array.dtype),
            Device(array.device.type, array.device.index or 0),
            aligned=is_plain(array) and array.data_ptr() % VECTOR_BYTES == 0,
            addressable=not array.is_neg(),
        )

    def allocation(self, layout: Layout, plan: Plan, name_of: Callable[[Any], str]) -> str:
        def call(function: Callable[..., Any], *args: Any) -> str:
            return f"{name_of(function)}({', '.join(map(name_of, args))})"

        device, dense = torch.device(str(plan.device)), dense_strides(layout.shape)
        size = math.prod(layout.shape) * ELEMENTS[layout.dtype].size
        if device.type == "cpu" and size >= _HUGE_PAGES_FROM_BYTES:
            return call(_allocate_in_huge_pages, layout, device)
        usual = call(allocate, layout, device)
        if layout.alignment > _ALLOCATOR_ALIGNMENT:
            return usual
        # Inductor's generated code allocates like this, which skips the dispatcher.
        on_current_device = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        if device.type == "cuda" and on_current_device:
            strides, dtype = layout.strides or dense, torch_dtype(layout.dtype)
            quick = call(on_current_device, layout.shape, strides, dtype)
            return f"{quick} if {call(torch._C._cuda_getDevice)} == {device.index} else {usual}"
        wanted = (layout.shape, layout.strides or dense, layout.dtype, True)
        for array in plan.args:
            if (
                isinstance(array, Array)
                and layout.strides is None
                and (array.shape, array.strides, array.dtype, array.addressable) == wanted
            ):
                return f"{name_of(torch.empty_like)}(s{array.slot})"  # twice as quick as empty
        return usual

    def copy(self, target: Any, source: Any, swapped_axis: int) -> None:
        target.detach().copy_(source.detach().transpose(swapped_axis, -1))

    def dense(self, result: Any) -> Any:
        return result.contiguous()

    def computing(self, device: Device) -> AbstractContextManager[Any]:
        """Autograd records nothing: a call that it would have to record gets no plan."""
        return _without_autocast(device.type)

    def reusable(self, array: Any) -> Any:
        """Only if autograd would notice that a tensor which it saved was overwritten.

        It does not for one saved through hooks, as under checkpointing, or by compiled code.
        """
        makers = (type(t.grad_fn).__name__ for t in (array, array._base) if t is not None)
        is_watched = "CompiledFunctionBackward" not in makers and not (
            torch._C._autograd._top_saved_tensors_default_hooks(True)
        )
        is_distinct = is_plain(array) and has_distinct_elements(array.shape, array.stride())
        return array.detach() if is_watched and is_distinct else None

    def mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def call(self, routine: Routine, args: Sequence[Any]) -> Any:
        mode: Any = dispatch_modes() and torch.utils._python_dispatch._get_current_dispatch_mode()
        if hasattr(mode, "call_routine"):  # a tape, which takes the call as one step
            return mode.call_routine(routine, args)
        tensors = {n: a for n, a in zip(routine.names, args, strict=True) if isinstance(a, Tensor)}
        if loss := _what_a_launch_would_lose(routine.title, tensors):
            if not routine.formula or any(args[at] is not None for at in routine.written):
                raise UnsupportedError(f"{routine.title}: a bare Kernel or a call with out= {loss}")
            with _naming_subclasses(routine.title, tensors):
                return _by_formula(routine, args, next(iter(tensors.values())).device)
        if dispatch_modes() or not all(map(is_plain, tensors.values())):
            from .torch_tracing import call_through_dispatcher

            return call_through_dispatcher(routine, args)
        return self.run(routine, args)

    def run(self, routine: Routine, args: Sequence[Any]) -> Any:
        """For plain tensors, once nothing is left for PyTorch to record."""
        return super().call(routine, args)

    def differentiate(self, op: Differentiable, args: tuple[Any, ...]) -> Any:
        return call_op(op, args)


@contextmanager
def _naming_subclasses(title: str, tensors: dict[str, Tensor]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AssertionError) as error:
        name = next((name for name, x in tensors.items() if has_own_dispatch(x)), None)
        if not name or isinstance(error, RidgelineError | torch.OutOfMemoryError):
            raise
        raise UnsupportedError(
            f"{title}: {name} is a {type(tensors[name]).__name__}, which refuses one of the "
            f"PyTorch ops that make up this call: {error}"
        ) from error


def _without_autocast(device_type: str) -> AbstractContextManager[Any]:
    is_cast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_cast else nullcontext()


def _by_formula(routine: Routine, args: Sequence[Any], device: torch.device) -> Any:
    described = [
        _without_memory(arg, slot) if isinstance(arg, Tensor) else arg
        for slot, arg in enumerate(args)
    ]
    with _without_autocast(device.type):
        return run_formula(routine, described, args)


def _without_memory(tensor: Tensor, slot: int) -> Array:
    shape = tuple(map(int, tensor.shape) if jit_is_tracing() else tensor.shape)
    device = Device(tensor.device.type, tensor.device.index or 0)
    return Array(slot, shape, dense_strides(shape), dtype_name(tensor.dtype), device)


def _what_a_launch_would_lose(title: str, tensors: dict[str, Tensor]) -> str | None:
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise ArgumentTypeError(f"{title}: {name}: expected a dense tensor, got a {kind} one")
    if torch._C._are_functorch_transforms_active():
        return "cannot run under torch.func"
    if jit_is_tracing() or torch.compiler.is_exporting():
        return "would be lost by torch.export and torch.jit.trace; use torch.compile"
    for name, tensor in tensors.items():
        if has_own_dispatch(tensor):
            return f"needs plain tensors, and {name} is a {type(tensor).__name__}"
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            return f"has no forward-mode derivative, and {name} has a tangent"
        if tensor.requires_grad and is_grad_enabled():
            return (
                f"has no derivative, and {name} requires grad. Give a Kernel one with rl.Op, in a "
                "backward too (create_graph=True), or detach what needs none"
            )
    return None


ADAPTER = TorchAdapter()
