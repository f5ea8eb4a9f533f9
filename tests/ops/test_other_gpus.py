"""What the ops and `kernelize` make of GPUs and drivers other than an H100."""

import copy
import math
from dataclasses import replace

import pytest
import torch

import ridgeline as rl
from ridgeline.arrays import routine
from ridgeline.ops.linear_loss import gemms
from ridgeline.ops.matmul.planning import heuristics
from ridgeline.swap import devices
from ridgeline.system import clusters, cuda
from tests.ops.conv.test_plans import call_of
from tests.ops.linear_loss import test_plans as loss
from tests.ops.matmul.test_plans import GPUS, check_compiles, family, launches, plans_of
from tests.support.conv import LAYERS
from tests.support.framework_calls import CALLS, CONVOLUTIONS
from tests.support.gemm import draw
from tests.support.twins import batch, gradients, tiny


@pytest.mark.parametrize("name", {**CALLS, **CONVOLUTIONS})
def test_sm_75_is_refused_by_name(name, monkeypatch):
    def make(*shape):
        return torch.ones(shape).half().numpy()

    def load():
        plans = plans_of(lambda: {**CALLS, **CONVOLUTIONS}[name](make, lambda x: x), 75)
        code, dtypes = (step := launches(plans)[0]).load.func.__self__, step.load.args[1]
        code.unit("sm_75", dtypes)

    monkeypatch.setitem(GPUS, 75, cuda.Gpu("T4", 75, 40, 2**22, 2**16))
    with pytest.raises(rl.RidgelineError, match=r"sm_80 \(Ampere\) or later, got sm_75"):
        load()


@pytest.mark.parametrize("check", [True, False])
def test_kernelize_leaves_a_model_on_sm_75_stock(check, monkeypatch):
    monkeypatch.setattr(devices, "capability_of", lambda _: 75)
    model = torch.nn.Sequential(torch.nn.RMSNorm(64))
    with pytest.warns(rl.RidgelineWarning, match="swapped nothing.*sm_80 or later, got sm_75"):
        rl.kernelize(model, device="cuda:0", check=check)
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize(("hip", "cause"), [(None, "or later, got sm_75"), ("7.0", "NVIDIA GPU")])
def test_a_model_that_is_moved_to_an_unfit_gpu_runs_its_original_code(hip, cause, monkeypatch):
    """As when `Trainer` moves it."""
    stock, inputs, called = tiny("cpu"), batch("cpu"), []
    model = rl.kernelize(copy.deepcopy(stock), check=False)
    (expected := stock(**inputs).loss).backward()

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cuda, "gpu", lambda _: cuda.Gpu("T4", 75, 40, 2**22, 2**16))
    monkeypatch.setattr(routine, "OBSERVERS", [lambda owner, *_: called.append(owner)])
    routine.forget_plans()
    with pytest.warns(rl.RidgelineWarning, match=f"original code.*{cause}"):
        (found := model(**inputs).loss).backward()
    assert not called
    torch.testing.assert_close((found, gradients(model)), (expected, gradients(stock)))


def cluster_sizes(call):
    def size(step):
        geometry = step.load.func.__self__._geometry.cluster
        return math.prod(x if isinstance(x, int) else step.args[0][5] for x in geometry)

    return max(map(size, launches(plans_of(call))))


def test_a_small_slice_gets_no_cluster_that_it_cannot_run(monkeypatch):
    x, a = draw(2, 2**17), draw(64, 8192)
    pinned = rl.GemmConfig(tile_m=64, tile_n=64, split_k=8, split_mode="cluster")
    assert cluster_sizes(lambda: rl.softmax(x)) == 8
    assert cluster_sizes(lambda: rl.linear(a, a, config=pinned)) == 8

    monkeypatch.setattr(cuda, "library", lambda: None)
    monkeypatch.setattr(clusters, "resident", lambda *_: {n: 6 // n * 2 for n in clusters.SIZES})
    monkeypatch.setitem(GPUS, 90, replace(GPUS[90], multiprocessors=12, ordinal=0))
    assert cluster_sizes(lambda: rl.softmax(x)) == 4
    assert cluster_sizes(lambda: rl.linear(a, a)) <= 6
    assert cluster_sizes(lambda: rl.linear(a, a, split_k=8)) == 1
    with pytest.raises(ValueError, match="a cluster of 8 blocks is too large"):
        plans_of(lambda: rl.linear(a, a, config=pinned))


def test_the_loss_splits_k_for_the_sms_at_hand(monkeypatch):
    asked, config = set(), gemms.input_config
    monkeypatch.setattr(gemms, "input_config", lambda *x: asked.add(x[2]) or config(*x))
    monkeypatch.setattr(cuda, "gpu", lambda _: replace(GPUS[90], multiprocessors=78))
    loss.launches(512)
    assert asked == {78}
    assert [config(1536, 3328, count).split_k > 1 for count in (78, 132)] == [False, True]


def test_a_list_fits_the_arguments_of_driver_525(monkeypatch):
    def problems():
        plans = plans_of(lambda: rl.grouped_gemm([draw(64, 64)] * 8, [draw(64, 64)] * 8))
        return [step.load.func.__self__._constants["PROBLEMS"] for step in launches(plans)]

    assert problems() == [8]
    monkeypatch.setitem(GPUS, 90, replace(GPUS[90], argument_bytes=4096))
    assert problems() == [4, 4]


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
@pytest.mark.parametrize(
    "name", ["conv2d", "conv2d_dgrad", "conv2d_wgrad", "depthwise", "experts", "list"]
)
def test_the_largest_tiles_of_each_family_compile_cleanly(name, capability, monkeypatch):
    """The row ops, dense GEMMs, attention and all of sm_90 have such tests of their own."""
    best = heuristics.best
    monkeypatch.setattr(
        heuristics, "best", lambda x, *rest: best(x._replace(m=8192, n=8192, k=8192), *rest)
    )
    if name in ("experts", "list"):
        call = family(name)
    elif name == "depthwise":
        call = call_of(LAYERS[name], "conv2d")
    else:
        call = call_of(LAYERS["strided"], name)
    check_compiles(call, capability)
