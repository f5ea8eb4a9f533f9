"""Choosing a config: what it costs, and what a pack has to hold."""

from ridgeline.ops.matmul.planning import heuristics
from ridgeline.ops.matmul.planning.cost_model import Workload
from ridgeline.ops.matmul.planning.traits import traits_of
from ridgeline.system import cuda

H100 = cuda.Gpu("stand-in", 90, 132, 2**25, 227 * 1024)


def test_a_new_token_count_prepares_no_config_again():
    def choices(counts):
        return {heuristics.best(Workload(1, m, 2048, 2048), H100, None, False) for m in counts}

    choices([4001])
    prepared = traits_of.cache_info()
    assert len(choices(range(4002, 20000, 97))) > 1
    assert traits_of.cache_info() == prepared


def test_a_pack_made_at_one_size_holds_the_choices_for_small_and_large_gemms():
    sizes = [Workload(1, m, n, 4096) for m in (300, 512, 1024, 8192) for n in (1536, 3072, 4864)]
    chosen = {x: heuristics.best(x, H100, 1, False) for x in sizes}
    assert {x.is_small for x in sizes if chosen[x] in heuristics.SMALL_MENU} == {True}
    for size in (sizes[0], sizes[-1]):
        assert set(chosen.values()) <= set(heuristics.candidates(size, H100, 1))
