"""Replayed layers as CUDA graphs. The other tests of replays also run with graphs."""

import gc
import threading
import weakref

import pytest
import torch

from ridgeline.replay import graphs
from tests.replay.test_changes import check, results, twins
from tests.replay.test_models import DROPOUT, check_same, model_of
from tests.support.twins import batch

pytestmark = pytest.mark.parametrize("replays", ["graphed"], indirect=True)


def test_each_layer_has_a_graph_for_each_direction(replays, captures, device):
    stock, ours = twins(device)
    before = [*captures]
    check(stock, ours)
    assert sum(captures) - sum(before) == 4
    assert len(captures) == len(before)


@pytest.mark.long
@pytest.mark.parametrize(("family", "options"), [("qwen3", {}), ("gpt2", DROPOUT)])
def test_a_whole_layer_is_captured(replays, captures, device, family, options):
    check_same(replays, model_of(device, family, **options))
    assert captures == [2] * 4


def test_results_outlast_later_calls(replays, device):
    _, ours = twins(device)
    found = results(ours)[:3]
    kept = torch.utils._pytree.tree_map(torch.clone, found)
    results(ours, lambda model, x: (2 * model(x)).sum())
    torch.testing.assert_close(found, kept, rtol=0, atol=0)


def saved_bundles(y):
    return [x for x in y.grad_fn.saved_tensors if x is not None and x.dtype is torch.uint8]


def test_a_graph_saves_its_own_results_as_one_tensor(replays, device):
    _, ours = twins(device)
    x = torch.randn(2, 5, 16, device=device, requires_grad=True)
    assert len(saved_bundles(ours(x))) == 1
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert not saved_bundles(ours(x))


@pytest.mark.parametrize("is_forward", [True, False])
def test_only_one_direction_is_a_graph(replays, captures, device, monkeypatch, is_forward):
    def stream_on(_):
        return 0 if (torch._C._current_graph_task_id() < 0) == is_forward else None

    monkeypatch.setattr(graphs.Lane, "stream_on", stream_on)
    check(*twins(device))
    assert captures


def test_weights_are_read_where_they_are_now(replays, captures, device):
    stock, ours = twins(device)
    before = len(captures)
    for model in stock, ours:
        model[0].up.weight.data.mul_(2)
        model[1].up.weight.data = 3 * model[1].up.weight.data
    check(stock, ours)
    assert len(captures) == before + 2


@pytest.mark.parametrize("cut", [lambda x: x[:, 1::2], lambda x: x[:1].expand(3, -1, -1)])
def test_an_input_with_gaps_or_repeats(replays, captures, device, cut):
    stock, ours = twins(device)
    before = len(captures)
    for scale in 1, 2:
        check(stock, ours, lambda model, x, scale=scale: model(cut(scale * x)).square().sum())
    assert captures[before:] == [2] * 4


def test_a_busy_gpu_gets_no_graph(replays, captures, device, monkeypatch):
    monkeypatch.setattr(graphs.Lane, "is_idle", lambda _: False)
    twins(device)
    assert not captures


def test_large_copies_get_no_graph(replays, captures, device, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_BYTES_A_LAUNCH", 16)
    twins(device)
    assert not captures


def test_nothing_is_captured_beside_another_thread(replays, captures, device):
    (thread := threading.Thread(target=(is_done := threading.Event()).wait)).start()
    try:
        stock, ours = twins(device)
        assert not captures
    finally:
        is_done.set()
        thread.join()
    check(stock, ours)
    assert captures


@pytest.mark.gpu
def test_a_capture_that_fails_changes_nothing(replays, captures, monkeypatch):
    capture = graphs.Lane.capture

    def waiting(lane, run):
        return capture(lane, lambda: (run(), torch.ones(1, device="cuda").item()))

    monkeypatch.setattr(graphs.Lane, "capture", waiting)
    check(*twins("cuda"))
    assert not captures
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved
    monkeypatch.setattr(graphs.Lane, "capture", capture)
    check(*twins("cuda"))
    assert captures


@pytest.mark.gpu
def test_each_stream_has_graphs_of_its_own(replays, captures):
    stock, ours = (model.eval() for model in twins("cuda"))
    check(stock, ours)
    before = len(captures)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        check(stock, ours)
    assert captures[before:] == [1] * 4


@pytest.mark.gpu
def test_a_generator_that_swaps_its_state(replays):
    stock, ours = twins("cuda")
    generator = torch.cuda.default_generators[0]
    usual = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        check(stock, ours)
    finally:
        generator.graphsafe_set_state(usual)


@pytest.mark.gpu
def test_graphs_outlive_each_other_and_go_with_their_model(replays, captures):
    gc.collect()
    others = len(graphs._LANES)
    first, second = model_of("cuda", "qwen3"), model_of("cuda")
    for model in first, second:
        model(**batch("cuda", 0), use_cache=False).loss.backward()
    weight = weakref.ref(first.model.layers[0].mlp.up_proj.weight.untyped_storage())
    del first, model
    gc.collect()
    torch.cuda.empty_cache()
    assert weight() is None
    check_same(replays, second)
    assert captures[4:8] == [3] * 4
    del second
    gc.collect()
    assert len(graphs._LANES) == others
