"""Small tensors between the host and a device, with as few waits as can be."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_KNOWN = "_ridgeline_on_host"


def _key(x: Tensor) -> Any:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def is_small(device: torch.device, elements: int) -> bool:
    """Whether a GPU is expected to wait for the host, in a layer whose input has so many."""
    return device.type == "cuda" and elements <= 2**21


def default_generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


def on_host(seen: dict[Any, Any], *tensors: Any) -> list[Any]:
    """Copies of them after one wait, or after none if all are in `seen`. Other values pass."""
    devices = set()
    for x in tensors:
        if isinstance(x, Tensor) and _key(x) not in seen:
            if (copy := vars(x).get(_KNOWN)) is None or x._version:
                copy = x.detach().to("cpu", non_blocking=x.is_cuda, copy=True)
                devices.add(x.device)
            seen[_key(x)] = x, copy
    for device in devices:
        _wait_for(device)
    return [seen[_key(x)][1] if isinstance(x, Tensor) else x for x in tensors]


def mirrored(copy: Tensor, device: torch.device) -> Tensor:
    """A host's tensor on `device`, for which `on_host` does not wait."""
    with torch.inference_mode(False):
        x = copy.to(device, non_blocking=True, copy=True)
    vars(x)[_KNOWN] = copy
    return x


def on_device(values: Any, device: torch.device, dtype: Any = np.int32) -> Tensor:
    """With no wait, since the driver stages pageable memory before it returns."""
    return torch.from_numpy(np.array(values, dtype)).to(device, non_blocking=True)


def spans(kept: Any) -> tuple[Any, Any]:
    """For each row of booleans, where its true ones start and end. Both are 0 if it has none."""
    start, end = kept.argmax(1), kept.shape[1] - kept[:, ::-1].argmax(1)
    return start, end * kept.any(1)
