"""GPU memory with no framework. It is on this floor because its copies are a `Kernel`."""

from ...arrays import register
from .adapter import ADAPTER
from .array import DeviceArray
from .pool import MemoryPool

register(DeviceArray, ADAPTER)

__all__ = ["DeviceArray", "MemoryPool"]
