"""Notices a change in place to an operand, which a kernel reads only after the whole epilogue."""

import threading
import zlib
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ..arrays import dynamo_is_tracing
from ..arrays.opaque import constant
from ..system.modules import imported

_noted = threading.local()


def _note(context: Any) -> None:
    _noted.version = context.get_local("array").as_fake()._version


@constant
def _last_noted() -> int:
    return int(_noted.version)


def version_of(array: Any) -> int | None:
    torch, numpy = imported("torch"), imported("numpy")
    if torch and isinstance(array, torch.Tensor):
        if dynamo_is_tracing():  # where `_version` is a symbol that no branch may read
            from torch._dynamo.comptime import comptime

            comptime(_note)
            return int(_last_noted())
        return None if array.is_inference() else int(array._version)
    if numpy and not dynamo_is_tracing() and isinstance(array, numpy.ndarray):
        return zlib.crc32(array.tobytes("A"))
    return None


def keeping_versions() -> AbstractContextManager[Any]:
    """An inference tensor has none, but outside that mode PyTorch refuses to change one."""
    torch, modes = imported("torch"), ExitStack()
    if torch and torch.is_inference_mode_enabled():
        has_grad = torch.is_grad_enabled()
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.set_grad_enabled(has_grad))
    return modes
