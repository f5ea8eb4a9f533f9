"""What PyTorch's settings and autograd ask of an op. Other frameworks' arrays pass through."""

from collections.abc import Callable, Sequence
from typing import Any

from ...spec.dtypes import dtype_name
from ...system.modules import imported
from .of_numpy import is_array


def allows_tf32(array: Any) -> bool:
    """Whether PyTorch's own GEMM of this array would round to TF32 on a GPU."""
    torch = imported("torch")
    if torch is None or not isinstance(array, torch.Tensor) or array.dtype is not torch.float32:
        return False
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_dtensor(array: Any) -> bool:
    return isinstance(array, getattr(imported("torch.distributed.tensor"), "DTensor", ()))


def must_repeat(array: Any) -> bool:
    """Whether results have to repeat bit for bit, at any cost. Only PyTorch waives that."""
    torch = imported("torch")
    is_tensor = torch is not None and isinstance(array, torch.Tensor)
    return not is_tensor or bool(torch.are_deterministic_algorithms_enabled())


def is_column_major(array: Any) -> bool:
    """Of a PyTorch tensor, whose gradient autograd would copy into the same layout."""
    return hasattr(array, "stride") and bool(array.stride(-2) < array.stride(-1))


def may_need_gradient(value: Any) -> bool:
    return is_array(value) and getattr(value, "requires_grad", True)


def autocast_dtype(array: Any) -> str | None:
    """What PyTorch's autocast makes of the operands of a GEMM on this array's device."""
    torch = imported("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return None
    device = "cuda" if array.is_cuda else array.is_cpu and "cpu"  # faster than `device.type`
    if not device or not torch.is_autocast_enabled(device):
        return None
    return dtype_name(torch.get_autocast_dtype(device))


def autocast(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands of a GEMM, as PyTorch's autocast would have them."""
    if not (name := autocast_dtype(arrays[0])):
        return arrays
    torch = imported("torch")
    eligible, dtype = (torch.float16, torch.bfloat16, torch.float32), getattr(torch, name)
    return tuple(
        [x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in eligible else x for x in arrays]
    )


def has_values(tensor: Any) -> bool:
    """Whether Python may read them: not if they are batched, or if a trace would keep them."""
    torch = imported("torch")
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
    is_real = not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))
    return is_real and not (is_traced or functorch.is_functorch_wrapped_tensor(tensor))


def needs_formula(*incoming: Any) -> bool:
    """In a backward: whether PyTorch records or batches it, and so has to see all its steps."""
    torch = imported("torch")
    tensors = [x for x in incoming if torch and isinstance(x, torch.Tensor)]
    if not tensors or torch.compiler.is_compiling():
        return False
    return bool(
        torch.is_grad_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
    )


def vjp(function: Callable[..., Any], inputs: Sequence[Any], incoming: Sequence[Any]) -> list[Any]:
    """The gradients of `function(*inputs)`, which are differentiable if grad mode is on.

    Args:
        function: Returns a tensor, or a sequence of them.
        inputs: Its arguments. Each tensor has to be an input or an output of the forward.
        incoming: A gradient, or None, for each of its results.

    Returns:
        A gradient for each input that requires grad and is used, and None for the others.
    """
    torch = imported("torch")
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # At an alias the derivative stops, even if one input was computed from another.
        leaves = {i: x.view_as(x) for i, x in enumerate(inputs) if getattr(x, "requires_grad", 0)}
        results = function(*(leaves.get(i, x) for i, x in enumerate(inputs)))
    pairs = zip([results] if is_array(results) else results, incoming, strict=True)
    given = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
    if not (given and leaves):
        return [None] * len(inputs)
    ys, dys = zip(*given, strict=True)
    found = torch.autograd.grad(
        ys, [*leaves.values()], dys, create_graph=creates_graph, allow_unused=True
    )
    return [*map(dict(zip(leaves, found, strict=True)).get, range(len(inputs)))]
