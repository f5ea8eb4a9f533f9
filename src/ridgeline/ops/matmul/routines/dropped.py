"""The three thin products of LoRA that meet its dropout. No mask is stored: each makes it anew.

Adapters of one rank share an input, and each has a mask of its own. None of the products
scales what it keeps. They take PyTorch's tensors.
"""

from functools import cache, partial
from typing import Any, NamedTuple

from ....arrays.library import library_of
from ....arrays.plan import Array, Extents, Layout, Plan, dense_strides
from ....arrays.routine import CPU_PLAN, Routine
from ....errors import ArgumentValueError
from ....kernel import Cuda, Kernel
from ....spec import DType, Shape, Tensor, Var
from ....spec.interface import Struct
from ....system import cuda
from ...operands import FLOATS, check_array
from ..planning.signature import DEVICE_FOLDER, HALVES
from ..shapes import check_extents

LEVELS = 2**15  # an element is dropped if its random number, below this, is below the threshold
RANK_MULTIPLE, WIDTH_MULTIPLE = 16, 8

_WORD = 2**32 - 1
_FORWARD, _WGRAD, _DGRAD = "dropped_forward", "dropped_wgrad", "dropped_dgrad"
_BLOCKS_AN_SM, _FEWEST_ROWS_A_SPLIT = 4, 256


def kept(seed: Any, adapter: int, rows: int, width: int, threshold: int) -> Any:
    """The (rows, width) booleans that dropout.cuh makes, by the framework's own ops."""
    library = library_of([seed])
    vectors, down = library.arange(width // 8, seed), library.arange(rows, seed)[:, None]
    state: Any = vectors, down, adapter, 0
    for round in range(7):
        # An int64 product may wrap round, which leaves its bits as they are.
        first, second = state[0] * 0xD2511F53, state[2] * 0xCD9E8D57
        low, high = (seed & _WORD) + round * 0x9E3779B9, (seed >> 32) + round * 0xBB67AE85
        words = second >> 32 ^ state[1] ^ low, second, first >> 32 ^ state[3] ^ high, first
        state = [word & _WORD for word in words]
    numbers = [word >> shift & LEVELS - 1 for word in state for shift in (0, 16)]
    return library.module.stack([x >= threshold for x in numbers], -1).reshape(rows, width)


class _Call(NamedTuple):
    """One of the three matrices is the result."""

    wide: Any  # (rows, width)
    thin: Any  # (rows, adapters * rank)
    factors: Any  # (adapters * rank, width)
    seed: Any  # an int64
    adapters: int
    threshold: int


@cache
def dropped_kernel(name: str, ranks_a_block: int) -> Kernel:
    names = "rows", "width", "count", "rank", "threshold", "splits", "ranks", "parts", "one", "grid"
    sizes = [Var(size, "int64") for size in names]
    rows, width, *_, ranks, parts, one, grid = sizes
    element = DType("T", HALVES)

    def matrix(label: str, shape: list[Var], writer: str, dtype: Any = element) -> Tensor:
        access: Any = "write" if name == writer else "read"
        return Tensor(label, shape, dtype, access=access, data_alignment=16)

    arrays = [
        matrix("wide", [rows, width], _DGRAD),
        matrix("thin", [rows, ranks], _FORWARD),
        None if name == _WGRAD else matrix("factors", [ranks, width], _WGRAD),
        matrix("partials", [parts, width], _WGRAD, "float32") if name == _WGRAD else None,
        Tensor("seed", [one], "int64"),
    ]
    threads = 128 if name == _DGRAD else 256
    return Kernel(
        name,
        [Shape("sizes", sizes), *filter(None, arrays)],
        [Struct("params", "Params", (*arrays, *sizes[:6]))],
        cuda=Cuda(DEVICE_FOLDER / f"{name}.cuh", grid=grid, block=threads, pdl=True),
        constants={"RANKS": ranks_a_block},
    )


def _sizes(name: str, call: _Call) -> tuple[int, int, int]:
    """The rows, the width and all ranks."""
    rows = (call.thin if name == _DGRAD else call.wide).shape[0]
    width = (call.factors if name == _DGRAD else call.wide).shape[-1]
    return rows, width, call.factors.shape[0] if name == _FORWARD else call.thin.shape[-1]


def _outputs(name: str, result: str, call: _Call) -> dict[str, Layout]:
    rows, width, ranks = _sizes(name, call)
    shapes = {"wide": (rows, width), "thin": (rows, ranks), "factors": (ranks, width)}
    dtype = (call.thin if name == _DGRAD else call.wide).dtype
    for label in shapes.keys() - {result}:
        check_array(name, label, getattr(call, label), shapes[label], [dtype] * (dtype in FLOATS))
    check_array(name, "seed", call.seed, (1,), ["int64"])
    check_extents(name, {"rows": rows, "columns": width})
    if ranks % (call.adapters * RANK_MULTIPLE) or width % WIDTH_MULTIPLE:
        raise ArgumentValueError(
            f"{name}: expected {call.adapters} ranks that are multiples of {RANK_MULTIPLE} and a "
            f"width that is one of {WIDTH_MULTIPLE}, got {ranks} in all and {width}"
        )
    return {result: Layout(shapes[result], "float32" if name == _WGRAD else dtype)}


def _on_cpu(name: str, first: Any, second: Any, seed: Any, count: int, threshold: int) -> list[Any]:
    library, dtype = library_of([seed]), first.dtype
    first, second = first.float(), second.float()
    rows, width = len(first), (second if name == _DGRAD else first).shape[1]
    masks = [kept(seed, adapter, rows, width, threshold) for adapter in range(count)]
    if name == _DGRAD:
        parts = zip(masks, first.chunk(count, 1), second.chunk(count), strict=True)
        terms = [(x @ y).where(mask, 0) for mask, x, y in parts]
        return [library.module.stack(terms).sum(0).to(dtype)]
    pairs = zip(masks, second.chunk(count, int(name == _WGRAD)), strict=True)
    if name == _WGRAD:
        return [library.module.cat([thin.T @ first.where(mask, 0) for mask, thin in pairs])]
    return [library.module.cat([first.where(mask, 0) @ a.T for mask, a in pairs], 1).to(dtype)]


def _added_up(partials: Any, splits: int) -> list[Any]:
    return [partials.unflatten(0, (splits, -1)).sum(0)]


def dense(plan: Plan, array: Array) -> Array:
    is_dense = array.aligned and array.strides == dense_strides(array.shape)
    return array if is_dense else plan.dense_copy(array)


def record_launch(name: str, result: str, plan: Plan, call: _Call) -> None:
    (rows, width, ranks), target = _sizes(name, call), getattr(call, result)
    rank, splits = ranks // call.adapters, 1
    chunk = 16 if name == _DGRAD else next(n for n in (64, 32, 16) if rank % n == 0)
    blocks = (
        -(-rows // 64) * -(-width // 256) if name == _DGRAD else -(-rows // 32) * ranks // chunk
    )
    if name == _WGRAD:
        blocks = -(-width // 64) * ranks // chunk
        wanted = _BLOCKS_AN_SM * cuda.gpu(plan.device.ordinal).multiprocessors
        splits = max(1, min(wanted // max(1, blocks), rows // _FEWEST_ROWS_A_SPLIT))
    written = plan.allocate(Layout((splits * ranks, width), "float32")) if splits > 1 else target
    sizes = rows, width, call.adapters, rank, call.threshold, splits, ranks, splits * ranks, 1
    arrays = [written if x is target else dense(plan, x) for x in call[:3]]
    kernel = dropped_kernel(name, chunk)
    kernel.code.record(plan, Extents((*sizes, blocks * splits)), *arrays, call.seed)
    if splits > 1:
        plan.compute(_added_up, (written, splits), target)


def _record(name: str, result: str, plan: Plan, call: _Call) -> None:
    if plan.device.type == "cuda":
        record_launch(name, result, plan, call)
    else:
        target = getattr(call, result)
        plan.compute(partial(_on_cpu, name), [x for x in call if x is not target], target)


def _routine(name: str, result: str, lead: int) -> Routine:
    outputs, record = partial(_outputs, name, result), partial(_record, name, result)
    second = 1 if name == _WGRAD else 2
    options: Any = {"lead": lead, "second": second, "unkeyed": (), "formula": CPU_PLAN}
    return Routine(name, _Call, outputs, record, results=[result], **options)


# Each takes the fields of `_Call`, with None for its result.
forward = _routine(_FORWARD, "thin", 0)  # dropout(wide) @ factors.T
wgrad = _routine(_WGRAD, "factors", 0)  # thin.T @ dropout(wide), in float32
dgrad = _routine(_DGRAD, "wide", 1)  # dropout(thin @ factors), summed over the adapters
