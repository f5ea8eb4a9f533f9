"""How tokens are ordered and cut into chunks.

The tokens that count move to the front. On a GPU only the device knows how many there are, so each
chunk tells its GEMMs where to stop. The chunks are equal and padded, so that few are ever planned.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...arrays.library import library_of
from ...arrays.plan import Array, Layout, Plan, dense_strides
from ...spec.dtypes import dtype_name
from ...system import cuda
from . import gemms

# Each chunk reads the weight, may add to its float32 gradient, and costs the host some 60 launches.
GPU_ROWS, CPU_ROWS = (1024, 16384), (128, 1024)
GPU_CHUNKS, CPU_CHUNKS = 2, 8  # while their rows stay between those bounds
GPU_ROW_MULTIPLE, CPU_ROW_MULTIPLE = 256, 16
UNSORTED_ROWS = 2048


def row_multiple(on_gpu: bool) -> int:
    return GPU_ROW_MULTIPLE if on_gpu else CPU_ROW_MULTIPLE


def chunk_rows(tokens: int, on_gpu: bool, room: int) -> int:
    """`room` is how many rows the budget holds."""
    (fewest, most), usual = (GPU_ROWS, GPU_CHUNKS) if on_gpu else (CPU_ROWS, CPU_CHUNKS)
    multiple = row_multiple(on_gpu)
    most = max(multiple, min(most, room - room % multiple))
    count = max(-(-tokens // most), min(usual, -(-tokens // fewest)))
    return -(-tokens // (count * multiple)) * multiple


def is_counted(target: Any, ignore_index: int) -> Any:
    can_occur = dtype_name(target.dtype) == "int64" or -(2**31) <= ignore_index < 2**31
    return target != ignore_index if can_occur else target == target


class Order:
    """Of `rows` places. The tokens that count come first, by their keys if they have any."""

    def __init__(self, counts: Any, rows: int, keys: Any = None) -> None:
        self._library = library = library_of([counts])
        self._order = library.argsort(library.cast(~counts, "int8") if keys is None else keys)
        places, self.count = library.arange(rows, counts), counts.sum()
        self._sources = library.take(self._order, places % len(counts))
        self.is_filled = places < self.count

    def sorted(self, values: Any, rest: Any = 0) -> Any:
        return self._library.masked(self._library.take(values, self._sources), self.is_filled, rest)

    def rows(self, x: Any) -> Any:
        return self.sorted(x.reshape(len(self._order), x.shape[-1]))

    def places(self) -> Any:
        """Where each token went."""
        return self._library.argsort(self._order)


def unsorted(values: Any, places: Any, counts: Any) -> Any:
    library = library_of([values])
    return library.masked(library.take(values, places), counts)


def _limit(target: Any, is_first: bool) -> list[Any]:
    return [library_of([target]).cast((target >= 0).sum().clip(int(is_first)), "int32")]


def record_limit(plan: Plan, target: Array, is_first: bool) -> Any:
    """How many rows have a target of 0 or more. The first chunk has one, as it clears the sums."""
    return plan.compute(_limit, (target, is_first), Layout((), "int32"))[0]


def _filled(x: Any, shape: tuple[int, ...], dtype: str, value: float) -> list[Any]:
    library = library_of([x])
    return [library.cast(library.zeros(shape, x) + value, dtype)]


def record_fill(plan: Plan, example: Array, result: Array | Layout, value: float = 0) -> Any:
    return plan.compute(_filled, (example, result.shape, result.dtype, value), result)[0]


def token_counts(width: int) -> list[int]:
    """For packs: one chunk and two, with each kind of config for the input's gradient."""
    sizes = range(GPU_ROW_MULTIPLE, GPU_ROWS[1] + 1, GPU_ROW_MULTIPLE)
    hoppers = [gpu.multiprocessors for gpu in cuda.MODELS.values() if gpu.capability == 90]
    kinds = {(n, gemms.input_config(x, width, n).split_k > 1): x for n in hoppers for x in sizes}
    return [GPU_ROW_MULTIPLE, *(2 * rows for rows in dict.fromkeys(kinds.values()))]


def other_batches(request: Any, by_token: Sequence[str], results: Sequence[str]) -> Iterator[Any]:
    """`request` with each of those counts, in the arrays that `by_token` names."""
    axes = len(request.x.shape) - 1

    def resized(array: Any, count: int) -> Any:
        shape = array and (count, *array.shape[axes:])
        return array and replace(array, shape=shape, strides=dense_strides(shape))

    for count in token_counts(request.x.shape[-1]):
        arrays = {name: resized(getattr(request, name), count) for name in by_token}
        yield request._replace(**arrays, **dict.fromkeys(results))


def count_of(x: Array) -> int:
    return math.prod(x.shape[:-1])
