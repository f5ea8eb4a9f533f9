"""The direct kernels, on a GPU and emulated, against PyTorch in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.matmul.test_plans import GPUS, check_compiles, launches, plans_of
from tests.support.conv import IMAGE_LAYOUTS, OPS, Layer, check_exact, image
from tests.support.gemm import check_near, coarse, whole

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
each_op = pytest.mark.parametrize("op", OPS)
LAYERS = {
    "depthwise": Layer((1, 1), 40, size=(5, 16)),
    "7 x 7": Layer((1, 1), 19, size=(6, 14), taps=(7, 7), padding=3, flip=True),
    "strided": Layer((1, 1), 8, size=(9, 15), taps=(5, 5), stride=2, padding=2),
    "dilated": Layer((1, 1), 8, size=(7, 12), stride=(2, 3), dilation=2, padding=(0, 3)),
    "more tasks than teams": Layer((1, 1), 8, (1,), (3, 5), (55, 11), padding=(27, 5)),
    "groups of 2": Layer((2, 2), 21, taps=(2, 3), flip=True),
    "groups of 4": Layer((4, 4), 10, size=(5, 9), stride=2),
    "groups of 8": Layer((8, 8), 5, size=(5, 14), flip=True),
    "groups of 16": Layer((16, 16), 3, size=(5, 13), taps=(3, 5), stride=2),
    "groups of 32": Layer((32, 32), 3, images=(1,), size=(4, 4)),
}
# Only some of their directions are direct.
UNEVEN = [
    ("conv2d", Layer((20, 27))),
    ("conv2d_dgrad", Layer((13, 32))),
    ("conv2d", Layer((8, 16), 3)),
    ("conv2d", Layer((24, 64), 2)),
    ("conv2d_wgrad", Layer((24, 64), 2)),
    ("conv2d_wgrad", Layer((2, 4), 9)),
]


@pytest.mark.parametrize(
    ("op", "layer"), [*((op, layer) for op in OPS for layer in LAYERS.values()), *UNEVEN]
)
def test_these_layers_take_a_direct_kernel(op, layer):
    steps = launches(plans_of(lambda: layer.ours(op, *layer.factors(op))))
    assert sum("RUN" in step.load.func.__self__._constants for step in steps) == 1


@each_op
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_is_exact(place, op, name):
    check_exact(LAYERS[name], op, LAYERS[name].factors(op, device=place))


@pytest.mark.parametrize(("op", "layer"), UNEVEN)
def test_a_group_may_make_more_channels_than_it_reads(place, op, layer):
    check_exact(layer, op, layer.factors(op, device=place))


@each_op
@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (torch.float16, "groups of 8"),
        (torch.float32, "groups of 4"),
        (torch.float64, "groups of 2"),
    ],
    ids=str,
)
def test_other_dtypes(place, op, dtype, name):
    factors = LAYERS[name].factors(op, device=place, dtype=dtype)
    check_near(LAYERS[name].ours(op, *factors), LAYERS[name].stock(op, *factors))


def test_int8(place):
    layer = LAYERS["groups of 4"]
    factors = layer.factors("conv2d", whole, device=place)
    assert torch.equal(layer.ours("conv2d", *factors).double(), layer.stock("conv2d", *factors))


@st.composite
def layers(draw):
    def pair(*values):
        return draw(st.tuples(*[st.sampled_from(values)] * 2))

    channels, taps = draw(st.sampled_from([1, 4, 8, 32])), pair(3, 1, 2, 4, 9)
    dilation, stride, padding = pair(1, 2, 3), pair(1, 2, 3, 4), pair(1, 0, 3, 9)
    extents = zip(taps, dilation, pair(4, 0, 1, 9, 17), strict=True)
    size = tuple((count - 1) * step + 1 + spare for count, step, spare in extents)
    images, flip = draw(st.sampled_from([(2,), (1,), ()])), draw(st.booleans())
    return Layer((channels,) * 2, 3, images, size, taps, stride, padding, dilation, flip)


@each_op
@settings(max_examples=12)
@given(layer=layers(), layouts=st.tuples(*[st.sampled_from(IMAGE_LAYOUTS)] * 2))
def test_any_geometry_in_any_layout(place, op, layer, layouts):
    check_exact(layer, op, list(map(image, layer.factors(op, device=place), layouts)))


@pytest.mark.parametrize("splits", [1, 3, 40])
def test_a_filters_gradient_in_any_number_of_parts(place, splits):
    layer = LAYERS["groups of 8"]._replace(groups=2, images=(9,), size=(40, 14))
    check_exact(layer, "conv2d_wgrad", layer.factors("conv2d_wgrad", device=place), split_k=splits)


@pytest.mark.parametrize("name", ["depthwise", "groups of 8"])
def test_an_epilogue_sees_no_position_that_pads_a_line(place, name):
    layer = LAYERS[name]._replace(images=(7,))
    factors, shape = layer.factors("conv2d", device=place), layer.result("conv2d")
    c, shift = image(coarse(*shape, device=place)), coarse(shape[0], shape[1], 1, 1, device=place)

    def function(y, shift):
        return y + shift, (y + 1).sum(axis=(0, 2, 3)), y.sum(axis=1)

    results = layer.ours("conv2d", *factors, c=c, epilogue=function, args=[shift])
    expected = function(layer.stock("conv2d", *factors) + c, shift)
    for result, reference in zip(results, expected, strict=True):
        check_near(result, reference)


@pytest.mark.parametrize("name", ["groups of 2", "groups of 8"])
@pytest.mark.parametrize("axes", [(2, 3), (0, 2, 3), (1, 2, 3), (0,)])
def test_reductions_of_a_filters_gradient(place, name, axes):
    layer = LAYERS[name]
    factors = layer.factors("conv2d_wgrad", device=place)
    result = layer.ours("conv2d_wgrad", *factors, epilogue=lambda w: w.sum(axis=axes))
    assert torch.equal(result.double(), layer.stock("conv2d_wgrad", *factors).sum(axes))


@pytest.mark.parametrize("channels", [1, 8])
@pytest.mark.parametrize("width", [5, 7, 9, 14])
def test_an_infinity_at_the_end_of_a_line_reaches_only_its_taps(place, channels, width):
    layer = Layer((channels, channels), 3, size=(2, width))
    x, gradient = (x.fill_(1) for x in layer.factors("conv2d_wgrad", device=place))
    x[..., -1] = torch.inf
    result = layer.ours("conv2d_wgrad", x, gradient)
    assert result[..., 0].isfinite().all()
    assert torch.equal(result.double(), layer.stock("conv2d_wgrad", x, gradient))


@each_op
@pytest.mark.parametrize("name", ["strided", "groups of 4", "groups of 8", "groups of 16"])
def test_nan_reaches_only_the_results_that_it_is_a_term_of(place, op, name):
    """The last column is one that no tap reads, if there is a stride."""
    layer = LAYERS[name]._replace(size=(9, 14), padding=0)
    a, b = layer.factors(op, device=place)
    spoiled, channel = b if op == "conv2d_dgrad" else a, layer.channels[0]
    spoiled[1, channel, 2, 6 if op == "conv2d_wgrad" else 2] = torch.nan
    if op != "conv2d_dgrad" and layer.stride == 2:
        a[..., -1] = torch.nan
    result, expected = layer.ours(op, a, b), layer.stock(op, a, b)
    assert expected.isnan().any() and torch.equal(result.isnan(), expected.isnan())
    check_near(result.nan_to_num(), expected.nan_to_num())


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_spills_a_few_words_at_most(op, name):
    check_compiles(lambda: LAYERS[name].ours(op, *LAYERS[name].factors(op)), spill_bytes=64)


@pytest.mark.long
@pytest.mark.parametrize("op", ["conv2d", "conv2d_wgrad"])
@pytest.mark.parametrize("capability", GPUS)
def test_the_tensor_cores_kernels_compile_for_each_gpu(op, capability):
    layer = LAYERS["groups of 8"]
    check_compiles(lambda: layer.ours(op, *layer.factors(op)), capability, spill_bytes=64)
