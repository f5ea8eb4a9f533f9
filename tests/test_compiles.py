"""Every built-in kernel compiles for every architecture, with no GPU, and does not spill."""

from functools import partial

import pytest

from ridgeline.ops.rows import config, gated, norm
from ridgeline.ops.rows.column_sum import column_sum_kernel

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"]
# Every config is picked by one of these.
WIDTHS = sorted({factor << shift for factor in (2, 3) for shift in range(21)} | {1})

light_backward = partial(config.backward_config, is_heavy=False)
heavy_backward = partial(config.backward_config, is_heavy=True)


def configs(choose, vec, has_clusters):
    return list(dict.fromkeys(choose(width, vec, has_clusters) for width in WIDTHS))


def heaviest_of_each_path(found):
    """Registers depend on the path and on the vectors that a thread holds, not on the width."""
    paths = {
        (
            c.threads >= 32,
            c.rows > 1,
            c.cluster > 1,
            c.streams,
            c.blocks_per_sm * c.threads * c.rows,
        ): c
        for c in sorted(found, key=lambda c: c.vecs)
    }
    return paths.values()


def check(kernel, architecture, dtype, **dtypes):
    dtypes = {name: dtypes.get(name, dtype) for name in kernel.code.interface.dtype_variables}
    resources = kernel.compile(architecture, **dtypes)
    assert resources["registers"] > 0
    assert resources["spill_bytes"] == resources["stack_bytes"] == 0, (
        kernel.code._constants,
        dtypes,
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("dtype", "vec"), [("bfloat16", 8), ("float32", 4), ("float16", 1)])
def test_kernels_do_not_spill(architecture, dtype, vec):
    has_clusters = int(architecture[3:].rstrip("a")) >= 90
    select = list if (architecture, vec) == ("sm_90a", 8) else heaviest_of_each_path
    for chosen in select(configs(config.forward_config, vec, has_clusters)):
        check(norm.forward_kernel(chosen, True, True), architecture, dtype)
    for chosen in select(configs(light_backward, vec, has_clusters)):
        check(norm.backward_kernel(chosen, True, True, False), architecture, dtype)
    for chosen in heaviest_of_each_path(configs(heavy_backward, vec, has_clusters)):
        kernel = norm.backward_kernel(chosen, True, True, True)
        check(kernel, architecture, dtype, W="float32", Y="float32")
    for backward in (False, True):
        for form, width in (("flat", None), ("halves", 64)):
            check(
                gated.gated_kernel(config.tile_config(width, vec), form, backward),
                architecture,
                dtype,
            )
    check(column_sum_kernel(True), architecture, dtype)


@pytest.mark.parametrize("choose", [config.forward_config, light_backward, heavy_backward])
@pytest.mark.parametrize("has_clusters", [False, True])
@pytest.mark.parametrize("vec", [1, 4, 8])
def test_configs_cover_their_rows_and_are_few(choose, has_clusters, vec):
    known = configs(choose, vec, has_clusters)
    assert len(known) <= 36
    for width in {max(1, base + step) for base in WIDTHS for step in (-1, 0, 1)} | {0, 2**40}:
        chosen = choose(width, vec, has_clusters)
        assert chosen in known
        assert chosen.streams or chosen.span >= width
        assert chosen.threads * chosen.rows in (128, 256, 512, 1024)
        assert chosen.cluster <= (8 if has_clusters else 1)
