"""`rl.MemoryPool`: stream-ordered GPU memory, with a limit and usage figures."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple, Self

from ...errors import ArgumentTypeError, ArgumentValueError, OutOfMemoryError, SetupError
from ...system.cuda import check
from ...system.forking import fork_safe_lock
from . import driver
from .driver import Stream

ALIGNMENT = 256  # of every block
_RELEASE_THRESHOLD, _MOST_BYTES = 4, 2**63 - 1
_RESERVATION_STEP = 2**26  # at least the driver's, so that a small limit still keeps one

_ENTERED: ContextVar[tuple["MemoryPool", ...]] = ContextVar("pools", default=())
_DEFAULTS: dict[int, "MemoryPool"] = {}


class Usage(NamedTuple):
    """In bytes."""

    used: int
    peak: int
    reserved: int
    limit: int | None


_importing = fork_safe_lock()


def _check_size(name: str, size: object) -> None:
    if type(size) is not int:
        raise ArgumentTypeError(
            f"MemoryPool: {name}: expected an int of bytes, got {type(size).__name__}"
        )
    if not 0 <= size <= _MOST_BYTES:
        raise ArgumentValueError(f"MemoryPool: {name}: expected 0 to 2**63 - 1 bytes, got {size}")


def _new_resource(ordinal: int) -> Any:
    try:
        with _importing:  # cuda.core shows itself to other threads while it is half imported
            from cuda.core import DeviceMemoryResource, DeviceMemoryResourceOptions
    except ImportError as error:
        raise SetupError(
            f"GPU memory with no framework needs cuda-core ({error}): pip install cuda-core"
        ) from None
    try:
        # With options it is a new pool, and not the device's own, which other libraries share.
        return DeviceMemoryResource(ordinal, DeviceMemoryResourceOptions())
    except Exception as error:  # cuda-core's error types are private
        raise SetupError(f"cuda-core made no memory pool on cuda:{ordinal}: {error}") from error


class MemoryPool:
    """Where `DeviceArray`s get their memory, inside `with pool:`.

    It reserves `initial_size` bytes at once. Its live arrays hold at most `limit` bytes.
    """

    def __init__(
        self, device: str = "cuda", *, initial_size: int = 0, limit: int | None = None
    ) -> None:
        self._limit = _MOST_BYTES if limit is None else limit
        _check_size("initial_size", initial_size)
        _check_size("limit", self._limit)
        if initial_size > self._limit:
            raise ArgumentValueError(
                f"MemoryPool: initial_size: expected at most the limit, {limit}, got {initial_size}"
            )
        self._ordinal = driver.ordinal_named(device, "MemoryPool")
        self._initial_size, self._used, self._peak = initial_size, 0, 0
        self._lock = fork_safe_lock()  # reentrant: a collection may free a block while it is held
        self._resource = _new_resource(self._ordinal)
        self._handle = c_void_p(int(self._resource.handle))
        # Otherwise each wait for the GPU would hand the idle memory back.
        kept = byref(c_uint64(self._limit + _RESERVATION_STEP))
        self._call("cuMemPoolSetAttribute", self._handle, _RELEASE_THRESHOLD, kept)
        if initial_size:
            Block(self, initial_size, Stream(self._ordinal, None, "MemoryPool"))
            self._call("cuStreamSynchronize", None)  # after which any stream may reuse it
            self._peak = 0

    @staticmethod
    def current(device: str = "cuda") -> "MemoryPool":
        """The pool of the innermost `with` for that GPU, or else its default, with no limit."""
        return pool_of(driver.ordinal_named(device, "MemoryPool.current"))

    def usage(self) -> Usage:
        """The bytes that arrays hold now and held at most, and those taken from the driver."""
        limit = None if self._limit == _MOST_BYTES else self._limit
        return Usage(self._used, self._peak, self._resource.attributes.reserved_mem_current, limit)

    def trim(self) -> None:
        """Waits for the GPU, and gives back the idle memory beyond `initial_size`."""
        driver.wait_for(self._ordinal)
        self._call("cuMemPoolTrimTo", self._handle, c_size_t(self._initial_size))

    def __enter__(self) -> Self:
        _ENTERED.set((self, *_ENTERED.get()))
        return self

    def __exit__(self, *_: object) -> None:
        # A generator's `with` may end inside another, or on another thread.
        entered = list(_ENTERED.get())
        if self in entered:
            entered.remove(self)
        _ENTERED.set(tuple(entered))

    def __repr__(self) -> str:
        return f"<MemoryPool on cuda:{self._ordinal}: {self.usage()}>"

    def _call(self, function: str, *args: object) -> None:
        check("manage a memory pool", driver.status_of(self._ordinal, function, *args))

    def _out_of_memory(self, size: int, cause: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"out of memory on cuda:{self._ordinal}: {size:,} bytes were asked for, the pool's "
            f"arrays hold {self._used:,}, and {cause}"
        )

    def _take(self, size: int, stream: int) -> int:
        """Straight from the driver, whose status tells a full GPU from any other fault."""
        pointer = c_uint64()
        with self._lock:
            if self._used + size > self._limit:
                raise self._out_of_memory(size, f"its limit is {self._limit:,}")
            request = byref(pointer), c_size_t(size), self._handle, c_void_p(stream)
            status = driver.status_of(self._ordinal, "cuMemAllocFromPoolAsync", *request)
            if status == driver.OUT_OF_MEMORY:
                raise self._out_of_memory(size, "the GPU has no room for more")
            check("allocate", status)
            self._used += size
            self._peak = max(self._peak, self._used)
        return pointer.value

    def _give_back(self, pointer: int, size: int, stream: int) -> None:
        # A finalizer cannot raise, and a broken context fails the next call too.
        driver.status_of(self._ordinal, "cuMemFreeAsync", c_uint64(pointer), c_void_p(stream))
        with self._lock:
            self._used -= size


def pool_of(ordinal: int) -> MemoryPool:
    for pool in _ENTERED.get():
        if pool._ordinal == ordinal:
            return pool
    return _DEFAULTS.get(ordinal) or _DEFAULTS.setdefault(ordinal, MemoryPool(f"cuda:{ordinal}"))


class Block:
    """Memory that returns to its pool, behind the work on its stream, with its last reference."""

    pointer = 0

    def __init__(self, pool: MemoryPool, size: int, stream: Stream) -> None:
        self._pool, self._size, self._stream = pool, size, stream
        self.pointer = pool._take(size, stream.handle)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.pointer and not is_finalizing():
            self._pool._give_back(self.pointer, self._size, self._stream.handle)
