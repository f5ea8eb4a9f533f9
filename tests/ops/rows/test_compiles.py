"""Every built-in kernel compiles for every architecture, with no GPU, and barely spills."""

import pytest

from ridgeline.ops.rows import config, gated, loss, norm, rotary, softmax
from ridgeline.ops.rows.column_sum import column_sum_kernel
from ridgeline.ops.rows.config import Chip, Vectors, Walk, Work

# Every config is picked by one of these.
WIDTHS = sorted({1, *(factor << shift for factor in (2, 3) for shift in range(22))})
VECTORS = [
    ("bfloat16", Vectors(8)),
    ("bfloat16", Vectors(8, True)),
    ("float16", Vectors(8, True, True, folds=False)),
    ("float32", Vectors(4)),
    ("float16", Vectors(1)),
]

# The kernels of each kind of work that need the most registers.
KERNELS = {
    Work.ONE: lambda c: [softmax.softmax_kernel(c, False, False)],
    Work.WEIGHTED: lambda c: [norm.forward_kernel(c, norm.Form(False, False, True, True))],
    Work.MOMENTS: lambda c: [norm.forward_kernel(c, norm.Form(True, False, True, True, True))],
    Work.TWO: lambda c: [
        norm.forward_kernel(c, norm.Form(*[True] * 5)),
        softmax.softmax_kernel(c, True, True),
    ],
    Work.SUMMARY: lambda c: [loss.forward_kernel(c, loss.Form(True, False, False, *[True] * 3))],
    Work.RICH_SUMMARY: lambda c: [loss.forward_kernel(c, loss.Form(*[True] * 6))],
    Walk(2, 1): lambda c: [
        norm.backward_kernel(c, norm.Form(True, False, True, False, False, True))
    ],
    Walk(2, 2): lambda c: [
        norm.backward_kernel(c, norm.Form(True, False, True, True, False, True))
    ],
    Walk(3, 2): lambda c: [norm.backward_kernel(c, norm.Form(*[True] * 6))],
}
CHIPS = {
    "sm_80": Chip(1, 163 * 1024),
    "sm_86": config.OLDER_CHIP,
    "sm_89": config.OLDER_CHIP,
    "sm_90a": Chip(8, 227 * 1024),
    "sm_100": Chip(8, 227 * 1024),
    "sm_120": Chip(8, 99 * 1024),
}


def configs(work, vectors, chip):
    widths = WIDTHS if vectors.length > 1 else WIDTHS[:10]
    return list(dict.fromkeys(config.row_config(work, w, vectors, chip) for w in widths))


def heaviest_of_each_path(found):
    """Registers depend on the path and on the vectors that a thread holds, not on the width."""
    return {(c.vecs, c.cluster > 1, c.streams): c for c in found}.values()


def kernels(vectors, chip, select):
    for work, kernels_of in KERNELS.items():
        for chosen in select(configs(work, vectors, chip)):
            yield from kernels_of(chosen)
    tiles = config.tile_config(None, vectors)
    yield loss.backward_kernel(config.tile_config(None, vectors, inputs=1), loss.Form(*[True] * 6))
    yield from (gated.gated_kernel(tiles, "halves", 1, backward) for backward in (False, True))
    if not vectors.ragged:
        yield from (
            rotary.rotary_kernel(
                config.rotary_config(64, vectors.length), rotary.Form(True, *[on] * 3)
            )
            for on in (False, True)
        )


def resources(kernel, architecture, dtype):
    names = kernel.code.interface.dtype_variables
    return kernel.compile(architecture, **{n: "int64" if n == "T" else dtype for n in names})


def check(kernel, architecture, dtype):
    found = resources(kernel, architecture, dtype)
    assert found["registers"] > 0
    # Four registers' worth shows in no timing; an array in local memory is far more.
    assert max(found["spill_bytes"], found["stack_bytes"]) <= 16, (
        kernel.name,
        kernel.code._constants,
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "vectors"),
    [VECTORS[0], *(pytest.param(*other, marks=pytest.mark.slow) for other in VECTORS[1:])],
    ids=str,
)
def test_each_path_on_hopper(dtype, vectors):
    for kernel in kernels(vectors, CHIPS["sm_90a"], heaviest_of_each_path):
        check(kernel, "sm_90a", dtype)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "vectors"), VECTORS[1:], ids=str)
def test_each_kind_of_vector_on_hopper(dtype, vectors):
    for kernel in kernels(vectors, CHIPS["sm_90a"], lambda found: [found[len(found) // 2]]):
        check(kernel, "sm_90a", dtype)


@pytest.mark.long
@pytest.mark.parametrize("architecture", CHIPS)
def test_each_kernel_on_each_architecture(architecture):
    others = [loss.total_kernel(config.TOTAL_CONFIG, True, True), column_sum_kernel(True)]
    for kernel in (*kernels(Vectors(8), CHIPS[architecture], lambda found: found[-2:]), *others):
        check(kernel, architecture, "bfloat16")


@pytest.mark.parametrize("work", KERNELS, ids=str)
@pytest.mark.parametrize("chip", [*dict.fromkeys(CHIPS.values()), Chip(4, 227 * 1024)], ids=str)
def test_configs_cover_their_rows(work, chip):
    for _, vectors in VECTORS[:-1]:
        for width in {base + step for base in WIDTHS for step in (-1, 0, 1)} | {2**40}:
            chosen = config.row_config(work, width, vectors, chip)
            assert chosen.blocks_per_sm > 0
            assert chosen.streams or chosen.span >= width
            assert chosen.threads * chosen.rows in (128, 256, 512, 1024)
            assert chosen.cluster <= chip.largest_cluster
            assert chosen.shared_bytes + 2**14 <= chip.block_shared_bytes


def test_a_growing_sequence_needs_few_kernels():
    def vectors(width):
        return Vectors(8) if width % 8 == 0 else Vectors(1) if width < 32 else Vectors(8, True)

    widths = [*range(1, 5000), *range(5000, 2_000_000, 997)]
    assert len({config.row_config(Work.ONE, w, vectors(w), CHIPS["sm_90a"]) for w in widths}) < 40
