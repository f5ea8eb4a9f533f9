"""What PyTorch's settings and autograd ask of an op. Other frameworks' arrays pass through."""

from typing import Any

from ...errors import UnsupportedError
from ...spec.dtypes import dtype_name
from ...system.modules import imported
from .of_numpy import is_array


def allows_tf32(array: Any) -> bool:
    """Whether PyTorch's own product of this array would round to TF32 on a GPU."""
    torch = imported("torch")
    if torch is None or not isinstance(array, torch.Tensor) or array.dtype is not torch.float32:
        return False
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_column_major(array: Any) -> bool:
    """Of a PyTorch tensor, whose gradient autograd would copy into the same layout."""
    return hasattr(array, "stride") and bool(array.stride(-2) < array.stride(-1))


def may_need_gradient(value: Any) -> bool:
    return is_array(value) and getattr(value, "requires_grad", True)


def autocast_dtype(array: Any) -> str | None:
    """What PyTorch's autocast makes of the factors of a product on this array's device."""
    torch = imported("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return None
    device = array.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return None
    return dtype_name(torch.get_autocast_dtype(device))


def autocast(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """The factors of a product, as PyTorch's autocast would have them."""
    if not (name := autocast_dtype(arrays[0])):
        return arrays
    torch = imported("torch")
    eligible, dtype = (torch.float16, torch.bfloat16, torch.float32), getattr(torch, name)
    return tuple(
        [x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in eligible else x for x in arrays]
    )


def refuse_second_order(name: str, gradient: Any) -> None:
    """For a backward whose steps PyTorch would record as constants, and say nothing."""
    torch = imported("torch")
    is_tensor = torch and isinstance(gradient, torch.Tensor)
    if torch and is_tensor and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise UnsupportedError(f"{name}: its backward has no derivative (create_graph=True)")
