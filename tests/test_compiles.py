"""Every built-in kernel compiles for every architecture, with no GPU, and does not spill."""

import pytest

from ridgeline.ops.rows import config, gated, loss, norm, rotary, softmax
from ridgeline.ops.rows.column_sum import column_sum_kernel
from ridgeline.ops.rows.config import Vectors, Work

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"]
# Every config is picked by one of these.
WIDTHS = [1 << shift for shift in range(23)]
VECTORS = [
    ("bfloat16", Vectors(8)),
    ("bfloat16", Vectors(8, True)),
    ("float16", Vectors(8, True, True)),
    ("float32", Vectors(4)),
    ("float16", Vectors(1)),
]

# The kernels of each kind of work that need the most registers.
KERNELS = {
    Work.ONE: lambda c: [
        norm.forward_kernel(c, norm.Form(True, False, True, True, saves=True)),
        softmax.softmax_kernel(c, False, False),
    ],
    Work.TWO: lambda c: [
        norm.forward_kernel(c, norm.Form(True, True, True, True)),
        softmax.softmax_kernel(c, True, True),
    ],
    Work.SUMMARY: lambda c: [loss.forward_kernel(c, loss.Form(*[True] * 6))],
    Work.WALK: lambda c: [
        norm.backward_kernel(c, norm.Form(False, False, True, False, False, True))
    ],
    Work.HEAVY_WALK: lambda c: [norm.backward_kernel(c, norm.Form(*[True] * 7))],
}


def configs(work, vectors, has_clusters):
    widths = WIDTHS if vectors.length > 1 else WIDTHS[:6]
    return list(dict.fromkeys(config.row_config(work, w, vectors, has_clusters) for w in widths))


def heaviest_of_each_path(found):
    """Registers depend on the path and on the vectors that a thread holds, not on the width."""
    by_vecs = sorted(found, key=lambda c: c.vecs)
    return {(c.rows > 1, c.cluster > 1, c.streams): c for c in by_vecs}.values()


def kernels(vectors, has_clusters, select):
    for work, kernels_of in KERNELS.items():
        for chosen in select(configs(work, vectors, has_clusters)):
            yield from kernels_of(chosen)
    tiles = config.tile_config(None, vectors)
    yield loss.backward_kernel(tiles, loss.Form(*[True] * 6))
    yield from (gated.gated_kernel(tiles, "halves", 1, backward) for backward in (False, True))
    if not vectors.ragged:
        yield from (
            rotary.rotary_kernel(tiles, rotary.Form(True, *[on] * 3)) for on in (False, True)
        )


def resources(kernel, architecture, dtype):
    names = kernel.code.interface.dtype_variables
    return kernel.compile(architecture, **{n: "int64" if n == "T" else dtype for n in names})


def check(kernel, architecture, dtype):
    found = resources(kernel, architecture, dtype)
    assert found["registers"] > 0
    assert found["spill_bytes"] == found["stack_bytes"] == 0, (kernel.name, kernel.code._constants)


@pytest.mark.parametrize(("dtype", "vectors"), VECTORS, ids=str)
def test_each_path_on_hopper(dtype, vectors):
    for kernel in kernels(vectors, True, heaviest_of_each_path):
        check(kernel, "sm_90a", dtype)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_kernel_on_each_architecture(architecture):
    has_clusters = int(architecture[3:].rstrip("a")) >= 90
    others = [loss.total_kernel(config.TOTAL_CONFIG, True, True), column_sum_kernel(True)]
    for kernel in (*kernels(Vectors(8), has_clusters, lambda found: found[-2:]), *others):
        check(kernel, architecture, "bfloat16")


@pytest.mark.parametrize("work", Work)
@pytest.mark.parametrize("has_clusters", [False, True])
def test_configs_cover_their_rows(work, has_clusters):
    for _, vectors in VECTORS[:-1]:
        for width in {base + step for base in WIDTHS for step in (-1, 0, 1)} | {2**40}:
            chosen = config.row_config(work, width, vectors, has_clusters)
            assert chosen in configs(work, vectors, has_clusters)
            assert chosen.streams or chosen.span >= width
            assert chosen.threads * chosen.rows in (128, 256, 512, 1024)
            assert chosen.cluster <= (8 if has_clusters else 1)


def test_a_growing_sequence_needs_few_kernels():
    def vectors(width):
        return Vectors(8) if width % 8 == 0 else Vectors(1) if width < 32 else Vectors(8, True)

    widths = [*range(1, 5000), *range(5000, 2_000_000, 997)]
    assert len({config.row_config(Work.ONE, w, vectors(w), True) for w in widths}) <= 40
