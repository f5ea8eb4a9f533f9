"""Declares the kernels. They all take one struct, whose fields are those of params.cuh."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from ...kernel import Cuda, Kernel
from ...spec import DType, Shape, Tensor, Var
from ...spec.interface import Arg, Struct, TensorMap
from ...spec.params import Access, Param, View
from .arguments import HALVES, VECTORS
from .config import Config, Head, Work

_DEVICE_FOLDER = Path(__file__).parent / "device"
PASS_THREADS = 256

SIZES = (
    *("items", "tokens", "keys", "heads", "key_heads", "group", "sequences", "before", "after"),
    *("parts", "tiles", "jobs", "last_jobs", "blocks"),
)
_VECTORS = (*VECTORS, "sinks")
_VECTOR_DTYPES = ("int32", "int64", "float32", *HALVES)
_HALF_HEADS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv", "dk_parts", "dv_parts")
_FLOAT_HEADS = ("lse", "dlse", "out_parts", "lse_parts")
HEADS = (*_HALF_HEADS, *_FLOAT_HEADS)
_FLAT = ("statistics", "dq_sums", "dsinks", "counter")
_ZEROED = ("dq_sums", "counter")

# Each array that a launch is given: its name, its dtype, and whether it is written.
Operands = tuple[tuple[str, str, bool], ...]


def _declared(name: str, dtype: str, is_written: bool) -> Tensor:
    access: Access = "write" if is_written else "read"
    count = Var(f"{name}_count", "int64")
    if name in _VECTORS:
        return Tensor(name, [count], dtype, strides=[Var(f"{name}_stride", "int64")])
    if name in _FLAT:
        return Tensor(name, [count], dtype, access=access, zeroed=is_written and name in _ZEROED)
    shape = [Var(f"{name}_extent{axis}", "int64") for axis in range(4)]
    strides = [Var(f"{name}_stride{axis}", "int64") for axis in range(4)]
    kind = DType("T", HALVES) if name in _HALF_HEADS else dtype
    return View(name, shape, kind, strides=strides, access=access)


def _fields(tensors: Mapping[str, Tensor]) -> Iterator[Arg]:
    for name in _VECTORS:
        x = tensors.get(name)
        yield from (x, *(x.strides or ()), 1 + _VECTOR_DTYPES.index(x.dtype)) if x else [None] * 3
    for name in HEADS:
        x = tensors.get(name)
        yield from (x, *(x.strides or ())[:3]) if x else [None] * 4
    yield from map(tensors.get, _FLAT)


def _maps(config: Config, tensors: Mapping[str, Tensor], group: Var) -> Iterator[TensorMap]:
    of_keys = config.work.of_keys
    queries, keys = (
        (config.columns, config.rows) if of_keys else (64 // config.pack, config.columns)
    )
    names = ["q", "k", "v"] + ["dout"] * (config.work is not Work.FORWARD)
    for name in names + ["out"] * (config.work is Work.QUERIES):
        lines, heads = (keys, (1, 1)) if name in "kv" else (queries, (config.pack, group))
        yield TensorMap(tensors[name], (lines, 64), ragged=heads)


def _constants(config: Config, head: Head) -> dict[str, int]:
    work = config.work
    return {
        "ROWS": config.rows,
        "COLUMNS": config.columns,
        "PACK": config.pack,
        "SPLITS": config.splits,
        "ROLES": config.roles,
        "TURNS": config.turns,
        "PREFETCHED": config.prefetched,
        **dict(zip(("ROW_STAGES", "STAGES", "VALUE_STAGES"), config.stages, strict=True)),
        "BACKWARD": work is not Work.FORWARD,
        "OF_KEYS": work.of_keys,
        "FUSED": work is Work.FUSED,
        "BLOCKS_PER_SM": config.blocks_per_sm,
        "LOADER_REGISTERS": 32 if config.threads >= 512 else 24 if work.of_keys else 40,
        "SHARED_BYTES": config.shared_bytes(head),
    }


def _source(config: Config, head: Head) -> str:
    """A source compiles sooner with only its own widths of wgmma."""
    widths = {config.columns, 64, *head.summed}
    listed = " ".join(f"F({width})" for width in sorted(widths))
    kind = "hopper" if config.is_hopper else "portable"
    loop = f"{kind}_{'keys' if config.work.of_keys else 'queries'}"
    return f'#define RL_WGMMA_WIDTHS(F) {listed}\n#include "{loop}.cuh"\n'


@lru_cache(maxsize=512)
def kernel(what: Config | str, head: Head, operands: Operands) -> Kernel:
    """A main loop, or a function of passes.cuh.

    It takes the `SIZES`, the scale, the soft cap, and then each operand, after its layout if it is
    one of the `HEADS`.
    """
    sizes = {name: Var(name, "int64") for name in SIZES}
    *passed, blocks = sizes.values()
    numbers = [Var("scale", "float32"), Var("softcap", "float32")]
    tensors = {operand[0]: _declared(*operand) for operand in operands}
    params: list[Param] = [Shape("sizes", [*passed, blocks]), *numbers]
    for tensor in tensors.values():
        params += [tensor.layout, tensor] if isinstance(tensor, View) else [tensor]
    args = [Struct("p", "Params", (*passed, *numbers, *_fields(tensors)))]
    constants = {name.upper(): value for name, value in head._asdict().items()}
    if isinstance(what, Config):
        name, source, threads = what.work.value, _source(what, head), what.threads
        constants |= _constants(what, head)
        if what.is_hopper:
            args.insert(0, Struct("maps", "Maps", tuple(_maps(what, tensors, sizes["group"]))))
    else:
        name, threads = f"attention_{what}", PASS_THREADS
        source = f'#define PASS {what}\n#include "passes.cuh"\n'
    shared = constants.get("SHARED_BYTES", 0)
    return Kernel(
        name,
        params,
        args,
        cuda=Cuda(
            f"#define KERNEL {name}\n{source}",
            grid=blocks,
            block=threads,
            shared_memory=shared,
            pdl=True,
        ),
        constants=constants | {"THREADS": threads},
        include_dirs=[_DEVICE_FOLDER],
    )
