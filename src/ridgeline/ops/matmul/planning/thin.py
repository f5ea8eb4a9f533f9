"""The launches of LoRA's small kernels. A step waits for the host, so each serves several adapters.

They take dense 16-bit matrices, whose widths are whole vectors.
"""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from ....arrays.plan import Array, Extents, Layout, Plan, dense_strides
from ....kernel import Cuda, Kernel
from ....spec import DType, Shape, Tensor, Var
from ....spec.interface import Struct
from ....system import cuda
from ...operands import FLOATS
from .signature import DEVICE_FOLDER, HALVES

_FORWARD, _WGRAD, _DGRAD = "thin_forward", "thin_wgrad", "thin_dgrad"
_PROBLEMS, _PATCHES, _PATCH_BLOCK = 3, 9, 256
_FEWEST_ROWS_A_SPLIT = 256
_FOLDER = DEVICE_FOLDER / "low_rank"


class Dropout(NamedTuple):
    seed: Array  # an int64
    threshold: int


class Patch(NamedTuple):
    """The fields of patches.cuh, which counts in elements."""

    source: Array
    target: Array
    place: tuple[int, int, int, int]  # the target's offset, pitch, rows and columns
    extents: tuple[int, int, int]  # the sum's height and width, and its first column
    walk: tuple[int, int, int]  # the source's offset, and its strides along those two
    terms: tuple[int, int] = (1, 0)  # their number, and their stride
    scale: float = 1.0


def dense(plan: Plan, array: Array) -> Array:
    is_dense = array.aligned and array.strides == dense_strides(array.shape)
    return array if is_dense else plan.dense_copy(array)


def _integers(names: str, suffix: object = "") -> list[Var]:
    return [Var(f"{name}{suffix}", "int64") for name in names.split()]


def _matrix(name: str, dtype: Any, is_written: bool, alignment: int = 16) -> Tensor:
    """A slot that is not used repeats an array, which as scratch is not compared with others."""
    access: Any = "scratch" if is_written else "read"
    shape = _integers(f"{name}_rows {name}_columns")
    return Tensor(name, shape, dtype, access=access, data_alignment=alignment)


@cache
def thin_kernel(name: str, ranks_a_block: int, drops: bool) -> Kernel:
    widths, element = _integers("width0 width1 width2 grid"), DType("T", HALVES)
    sizes = _integers("rows pitch count first rank ranks threshold splits")
    arrays = [
        *(_matrix(f"wide{at}", element, name == _DGRAD) for at in range(_PROBLEMS)),
        _matrix("thin", element, name == _FORWARD),
        None if name == _WGRAD else _matrix("factors", element, False),
        _matrix("partials", "float32", True) if name == _WGRAD else None,
        Tensor("seed", _integers("seeds"), "int64") if drops else None,
    ]
    threads = 128 if name == _DGRAD else 256
    return Kernel(
        name,
        [Shape("widths", widths), Shape("sizes", sizes), *filter(None, arrays)],
        [Struct("params", "Params", (*arrays, *widths[:-1], *sizes))],
        cuda=Cuda(_FOLDER / f"{name}.cuh", grid=widths[-1], block=threads, pdl=True),
        constants={"RANKS": ranks_a_block, "DROPS": drops},
    )


@cache
def patches_kernel() -> Kernel:
    params, fields = list[Any](), list[Any]()
    for at in range(_PATCHES):
        source = _matrix(f"source{at}", DType("T", FLOATS), False, 2)
        target = _matrix(f"target{at}", DType("U", FLOATS), True, 2)
        place = _integers("end_block target_offset pitch rows columns", at)
        walk = _integers("height width left offset row_stride column_stride terms term_stride", at)
        scale = Var(f"scale{at}", "float32")
        params += source, target, Shape(f"place{at}", place), Shape(f"walk{at}", walk), scale
        fields += source, target, *place, *walk, scale
    return Kernel(
        "patches",
        params,
        [Struct("given", "Patches", tuple(fields))],
        cuda=Cuda(_FOLDER / "patches.cuh", grid=place[0], block=_PATCH_BLOCK, pdl=True),
        constants={"PATCHES": _PATCHES, "BLOCK": _PATCH_BLOCK},
    )


def record_patches(plan: Plan, patches: Sequence[Patch]) -> None:
    for _, group in groupby(patches, lambda x: (x.source.dtype, x.target.dtype)):
        alike = [*group]
        for start in range(0, len(alike), _PATCHES):
            args, end = list[Any](), 0
            for at in range(start, start + _PATCHES):
                x = alike[min(at, len(alike) - 1)]
                end += -(-x.place[2] * x.place[3] // _PATCH_BLOCK) * (at < len(alike))
                walk = Extents((*x.extents, *x.walk, *x.terms))
                args += x.source, x.target, Extents((end, *x.place)), walk, x.scale
            patches_kernel().code.record(plan, *args)


def _problems(
    wides: Sequence[Array], ranks: int, dropout: Dropout | None
) -> tuple[Sequence[Array], int, int]:
    """The wide matrices, the rank of each and that of a block. Without masks, one may serve all."""
    wides = wides[:1] if not dropout and len({*wides}) == 1 else wides
    rank = ranks // len(wides)
    return wides, rank, next(n for n in (64, 48, 32, 16) if rank % n == 0)


def _launch(
    plan: Plan,
    name: str,
    wides: Sequence[Array],
    thin: Array,
    third: Array,
    dropout: Dropout | None,
    places: int,
    splits: int = 1,
) -> None:
    (rows, ranks), seed = thin.shape, dropout[:1] if dropout else ()
    wides, rank, chunk = _problems(wides, ranks, dropout)
    for start in range(0, len(wides), _PROBLEMS):
        count = min(_PROBLEMS, len(wides) - start)
        own = [wides[start + min(at, count - 1)] for at in range(_PROBLEMS)]
        widths = Extents((*(x.shape[1] for x in own), places * count * rank // chunk))
        sizes = rows, third.shape[1], count, start * rank, rank, ranks
        more = dropout.threshold if dropout else 0, splits
        kernel = thin_kernel(name, chunk, bool(dropout))
        kernel.code.record(plan, widths, Extents((*sizes, *more)), *own, thin, third, *seed)


def record_forward(
    plan: Plan, wides: Sequence[Array], factors: Array, thin: Array, dropout: Dropout | None = None
) -> None:
    """Each adapter's columns of `thin` are its wide matrix times its rows of `factors`."""
    _launch(plan, _FORWARD, wides, thin, factors, dropout, -(-thin.shape[0] // 32))


def record_wgrad(
    plan: Plan, wides: Sequence[Array], thin: Array, dropout: Dropout | None = None
) -> tuple[Array, int]:
    """Each adapter's `thin.T @ wide`, as (parts * ranks, the largest width); and the parts."""
    (rows, ranks), pitch = thin.shape, max(x.shape[1] for x in wides)
    distinct, rank, chunk = _problems(wides, ranks, dropout)
    blocks = sum(-(-x.shape[1] // 64) for x in distinct) * rank // chunk
    resident = cuda.gpu(plan.device.ordinal).multiprocessors * (1 if chunk > 16 else 2)
    splits = max(1, min(resident // blocks, rows // _FEWEST_ROWS_A_SPLIT))
    partials = plan.allocate(Layout((splits * ranks, pitch), "float32"))
    _launch(plan, _WGRAD, wides, thin, partials, dropout, -(-pitch // 64) * splits, splits)
    return partials, splits


def record_dgrad(
    plan: Plan, thin: Array, factors: Array, count: int, dropout: Dropout, wide: Array
) -> None:
    """`wide` is the sum of each adapter's `dropout(thin @ factors)`."""
    (rows, ranks), width = thin.shape, wide.shape[1]
    widths = Extents((*[width] * _PROBLEMS, -(-rows // 64) * -(-width // 256)))
    sizes = Extents((rows, width, count, 0, ranks // count, ranks, dropout.threshold, 1))
    arrays = *[wide] * _PROBLEMS, thin, factors, dropout.seed
    thin_kernel(_DGRAD, 16, True).code.record(plan, widths, sizes, *arrays)
