"""The device and dtype that a command measures on, and the record of what it ran on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any
from unittest.mock import patch

import torch

from .. import __version__
from ..errors import ArgumentValueError, SetupError
from ..system import cpu, cuda

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
}

_CPU_CACHE_BYTES = 2**26


def pick_device(name: str | None) -> torch.device:
    chosen = (name or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    gpus = ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if chosen.startswith("cuda") and not torch.cuda.is_available():
        raise SetupError("--device: PyTorch sees no GPU; `ridgeline doctor` says what is missing")
    if chosen not in ("cpu", *gpus):
        raise ArgumentValueError(f"--device: expected cpu or {' or '.join(gpus)}, got {name!r}")
    device = torch.device(chosen)
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def pick_dtype(name: str) -> torch.dtype:
    if name.lower() not in _DTYPES:
        raise ArgumentValueError(f"--dtype: expected bfloat16, float16 or float32, got {name!r}")
    return _DTYPES[name.lower()]


def describe(device: torch.device) -> dict[str, Any]:
    versions = {"ridgeline": __version__, "torch": str(torch.__version__)}
    for package in ("transformers", "liger-kernel", "quack-kernels"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu.name()
    threads = torch.get_num_threads()
    return {"device": device.type, "name": name, "threads": threads, "versions": versions}


@contextmanager
def with_settings(**variables: str) -> Iterator[None]:
    with patch.dict(os.environ, variables):
        yield


@contextmanager
def with_cudnn(flag: str, value: bool) -> Iterator[None]:
    """PyTorch's own `flags` would reset all the others."""
    before = getattr(torch.backends.cudnn, flag)
    setattr(torch.backends.cudnn, flag, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, flag, before)


def bytes_past_the_cache(device: torch.device) -> int:
    """Inputs that together take more than this are read from memory."""
    if device.type == "cuda":
        return 2 * cuda.gpu(torch.cuda.current_device()).l2_bytes
    return _CPU_CACHE_BYTES
