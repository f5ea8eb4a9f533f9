"""What a GPU would run for a convolution, with none at hand."""

import math
from contextlib import suppress

import numpy as np
import pytest
import torch

import ridgeline as rl
from ridgeline.arrays import routine
from ridgeline.arrays.plan import Allocate
from ridgeline.arrays.resizing import with_arrays
from ridgeline.system import Device, cuda
from tests.ops.matmul.test_plans import GPUS, check_compiles, launches, plans_of
from tests.support.conv import LAYERS, OPS, Layer, image
from tests.support.gemm import coarse, whole

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
GPU = Device("cuda", 0)


def call_of(layer, op, make=coarse, dtype=None, **options):
    factors = [x.to(dtype) for x in layer.factors(op, make)]
    return lambda: layer.ours(op, *factors, **options)


@pytest.mark.long
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", ["strided", "few channels", "strided depthwise"])
def test_each_loader_compiles_cleanly(op, name):
    check_compiles(call_of(LAYERS[name], op))


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "call"),
    [
        (90, call_of(LAYERS["groups"], "conv2d_dgrad", epilogue=lambda y: (y, y.sum((0, 2, 3))))),
        (90, call_of(LAYERS["dense"], "conv2d", whole)),
        (90, call_of(LAYERS["depthwise"], "conv2d", whole)),
        (80, call_of(LAYERS["dense"], "conv2d", dtype=torch.float32, precision="tf32")),
        (86, call_of(LAYERS["strided"], "conv2d_dgrad", dtype=torch.float16)),
        (89, call_of(LAYERS["dense"], "conv2d", whole)),
        (100, call_of(LAYERS["odd groups"], "conv2d_wgrad", dtype=torch.float32)),
        (120, call_of(LAYERS["depthwise"], "conv2d_wgrad")),
    ],
)
def test_other_types_and_gpus_compile_cleanly(capability, call):
    check_compiles(call, capability)


def allocated(call):
    steps = (step for plan in plans_of(call) for step in plan.steps)
    return [math.prod(step.target.shape) for step in steps if isinstance(step, Allocate)]


@pytest.mark.parametrize("op", ["conv2d", "conv2d_dgrad"])
@pytest.mark.parametrize("name", ["dense", "strided", "groups", "depthwise"])
def test_channels_last_images_are_read_in_place(op, name):
    layer = LAYERS[name]
    factors = layer.factors(op)
    sizes = allocated(lambda: layer.ours(op, *factors, split_k=1))
    of_filter = [math.prod(layer.shapes[1])] * (name == "depthwise")
    assert sizes == [math.prod(layer.result(op)), *of_filter]


def test_another_image_is_copied_once_and_never_unfolded():
    layer = Layer((5, 8), size=(20, 20))
    x, weight = layer.factors("conv2d")
    sizes = allocated(lambda: layer.ours("conv2d", image(x, "channels first"), weight))
    # The result, the image and the filter, all with 8 channels.
    assert sizes == [2 * 400 * 8, 2 * 400 * 8, 8 * 9 * 8]


def test_a_residual_block_is_one_launch():
    x, weight = LAYERS["dense"].factors("conv2d")
    options = {"padding": 1, "c": x, "activation": "relu", "split_k": 1}
    assert len(launches(plans_of(lambda: rl.conv2d(x, weight, coarse(64), **options)))) == 1


@pytest.mark.parametrize(
    ("layer", "op", "dtype", "obstacle"),
    [
        (Layer(stride=9), "conv2d", None, "this padding, stride or dilation"),
        (Layer((8, 8), padding=(0, 130)), "conv2d", None, "this padding, stride or dilation"),
        (LAYERS["odd groups"], "conv2d", None, "these groups"),
        (LAYERS["dense"], "conv2d_wgrad", torch.float32, "this dtype"),
    ],
)
def test_a_config_that_tma_cannot_serve_is_refused(layer, op, dtype, obstacle):
    assert launches(plans_of(call_of(layer, op, dtype=dtype, precision="tf32")))
    with pytest.raises(rl.RidgelineError, match=f"expected 'portable' for {obstacle}"):
        plans_of(call_of(layer, op, dtype=dtype, precision="tf32", config=rl.GemmConfig()))


def planned_calls(call, monkeypatch, capability=90):
    """The routines that `call` runs on arrays with no data, and their arguments on a GPU."""
    calls = []
    monkeypatch.setattr(cuda, "gpu", lambda ordinal: GPUS[capability])
    monkeypatch.setattr(routine, "OBSERVERS", [lambda *seen: calls.append(seen[:2])])
    call()
    monkeypatch.setattr(routine, "OBSERVERS", [])
    return [(owner, with_arrays(args, device=GPU, aligned=True)) for owner, args in calls]


def meta(*shape):
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, device="meta", dtype=torch.float16, memory_format=layout)


def test_rounding_up_to_tiles_may_pass_the_limit(monkeypatch):
    x, weight = meta(1, 1, 1, 2**31 - 2**12), meta(1, 1, 1, 1)
    ((owner, args),) = planned_calls(lambda: rl.conv2d(x, weight), monkeypatch)
    with pytest.raises(ValueError, match=r"expected extents up to \d+, got \d+ pixels along"):
        owner.plan_on(None, args)


def test_lines_are_not_padded_past_the_limit(monkeypatch):
    x, weight = meta(2**29, 8, 1, 1), meta(8, 1, 1, 1)
    ((owner, args),) = planned_calls(lambda: rl.conv2d(x, weight, groups=8), monkeypatch)
    assert launches([owner.plan_on(None, args)])


@pytest.mark.parametrize("seen", [1, 64])
@pytest.mark.parametrize(("size", "groups"), [(1, 1), (4, 1), (7, 64)])
def test_a_pack_would_hold_the_kernels_of_every_batch_size(seen, size, groups, monkeypatch):
    def calls(images):
        shapes = (images, 64, size, size), (64, 64 // groups, 1, 1), (64,)
        x, weight, bias = (meta(*shape).requires_grad_() for shape in shapes)

        def step():
            rl.conv2d(x, weight, bias, groups=groups, c=x, activation="relu").backward(x.detach())

        return planned_calls(step, monkeypatch)

    def kernels(owner, args, device):
        with suppress(ValueError):
            return {step.load.func for step in launches([owner.plan_on(device, args)])}
        return set()

    listed = [(owner, x) for owner, args in calls(seen) for x in (args, *owner.resized(*args))]
    packed = set().union(*(kernels(owner, call, GPU) for owner, call in listed))
    for images in (1, 2, 3, 9, 20, 65, 1001):
        for owner, args in calls(images):
            assert set() < kernels(owner, args, None) <= packed, (images, args)


def test_a_gradients_size_may_hold_numpys_integers():
    x, weight, y = (coarse(*shape) for shape in LAYERS["dense"].shapes)
    assert plans_of(lambda: rl.conv2d_dgrad(tuple(np.array(x.shape)), weight, y, padding=1))
    assert plans_of(lambda: rl.conv2d_wgrad(x, tuple(np.array(weight.shape)), y, padding=1))


def test_a_stride_past_the_image_adds_no_phases():
    def sizes(stride):
        steps = launches(plans_of(call_of(Layer(stride=stride), "conv2d_dgrad")))
        return [step.args[0] for step in steps]

    assert sizes(2000) == sizes((6, 7))
