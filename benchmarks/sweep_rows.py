"""Times every plausible RowConfig at some widths. The thresholds in config.py come from here.

python benchmarks/sweep_rows.py forward 4096 32768
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from ridgeline.arrays.routine import BY_TOKEN
from ridgeline.bench.case import Case
from ridgeline.bench.timing import estimate, graph_clock, take_turns
from ridgeline.ops.rows import config, gated, norm
from ridgeline.ops.rows.config import RowConfig
from ridgeline.spec.dtypes import dtype_name
from ridgeline.system import cuda

# The op, the module that holds its config function, that function, and the kernel of a config.
KINDS = {
    "forward": ("rms_norm", norm, "forward_config", lambda c: norm.forward_kernel(c, True, False)),
    "backward": (
        "rms_norm",
        norm,
        "backward_config",
        lambda c: norm.backward_kernel(c, True, True, False),
    ),
    "gated": (
        "silu_and_mul",
        gated,
        "tile_config",
        lambda c: gated.gated_kernel(c, "halves", False),
    ),
}


def candidates(kind: str, width: int, vec: int) -> list[RowConfig]:
    if kind == "gated":
        shapes = itertools.product((1, 2, 4), (64, 128, 256, 512))
        return [RowConfig(vec, vecs, threads) for vecs, threads in shapes]
    found, most_vecs = [], (8 if kind == "forward" else 4) * (4 if vec == 1 else 1)
    for threads, cluster in itertools.product((16, 32, 64, 128, 256, 512, 1024), (1, 2, 4, 8)):
        vecs, rows = -(-width // (vec * threads * cluster)), max(1, 128 // threads)
        is_wasteful = width * 2 <= vec * threads * cluster or (
            cluster > 1 and (threads < 128 or vecs < 2)
        )
        if vecs > most_vecs or is_wasteful:
            continue
        for sm_threads, holds in itertools.product((512, 768, 1024, 1536, 2048), (False, True)):
            blocks = sm_threads // (threads * rows)
            if blocks and (sm_threads <= 1024 if kind == "backward" else sm_threads >= 1024):
                found.append(RowConfig(vec, vecs, threads, rows, cluster, False, holds, blocks))
    return list(dict.fromkeys(found))


def sweep(kind: str, width: int, dtype: torch.dtype, elements: int, top: int) -> None:
    op, module, chooser, kernel_of = KINDS[kind]
    case = Case(
        op, (max(1, elements // width), width), dtype, torch.device("cuda"), kind == "backward"
    )
    vec = 1 if width * dtype.itemsize % 16 else 16 // dtype.itemsize
    arguments = {"forward": (width, vec, True), "backward": (width, vec, True, False)}
    current = getattr(config, chooser)(*arguments.get(kind, (width // 2, vec)))
    configs = list(dict.fromkeys([current, *candidates(kind, width, vec)]))
    architecture = cuda.gpu(0).architecture

    def resources(candidate: RowConfig) -> dict[str, int]:
        kernel = kernel_of(candidate)
        variables = kernel.code.interface.dtype_variables
        return dict(kernel.compile(architecture, **dict.fromkeys(variables, dtype_name(dtype))))

    with ThreadPoolExecutor() as pool:
        reports = dict(zip(configs, pool.map(resources, configs), strict=True))
    calls = [partial(case.run, case.suite.functions["ridgeline"], s) for s in case.input_sets()]
    copy, copied = case.copy_clock(1)
    shares = {}
    for candidate in (c for c in configs if not reports[c]["spill_bytes"]):
        use(module, chooser, candidate)
        times = take_turns({"ours": graph_clock(calls), "copy": copy}, 3)
        ours, limit = estimate(times["ours"]).median, estimate(times["copy"]).median
        shares[candidate] = case.bytes_moved / copied * limit / ours, ours * 1e6
    ranked = sorted(shares, key=shares.__getitem__, reverse=True)
    use(module, chooser, ranked[0])
    case.verify(case.suite.functions["ridgeline"])
    use(module, chooser, None)
    print(
        f"{case}: share, us, vecs, threads, rows, cluster, holds_weight, blocks_per_sm, registers"
    )
    for c in dict.fromkeys([*ranked[:top], current]):
        fields = (c.vecs, c.threads, c.rows, c.cluster, int(c.holds_weight), c.blocks_per_sm)
        print(
            "  {:.3f} {:.2f}".format(*shares[c]),
            *fields,
            reports[c]["registers"],
            "*" * (c == current),
        )


def use(module: object, chooser: str, candidate: RowConfig | None) -> None:
    """Makes the op pick `candidate`, or its own config again."""
    setattr(module, chooser, (lambda *_: candidate) if candidate else getattr(config, chooser))
    for routine in BY_TOKEN.values():
        routine.forget()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("widths", type=int, nargs="+")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--elements", type=int, default=2**26, help="in the input")
    parser.add_argument("--top", type=int, default=8, help="configs to print; * is today's")
    options = parser.parse_args()
    for width in options.widths:
        sweep(options.kind, width, getattr(torch, options.dtype), options.elements, options.top)
