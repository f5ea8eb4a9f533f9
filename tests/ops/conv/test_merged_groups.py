"""Groups of few channels that share a line of Hopper's GEMM."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.matmul.test_plans import check_compiles, launches, plans_of
from tests.support.conv import IMAGE_LAYOUTS, OPS, Layer, check_exact, image
from tests.support.gemm import check_near, coarse

each_op = pytest.mark.parametrize("op", OPS)
LAYERS = {
    "one line of 32": Layer((32, 32), 2, images=(1,), size=(4, 4)),
    "three lines of 16": Layer((16, 16), 12, size=(11, 13), taps=(3, 5), stride=2, flip=True),
    "one tap": Layer((16, 16), 8, images=(40,), taps=(1, 1), padding=0),
}
EIGHTS = Layer((8, 8), 16, images=(30,), dilation=(1, 2))


def diagonals(layer, op, capability=90):
    steps = launches(plans_of(lambda: layer.ours(op, *layer.factors(op)), capability))
    return {step.load.func.__self__._constants.get("B_DIAGONAL", 0) for step in steps} - {0}


@each_op
def test_which_groups_are_merged(op):
    for layer in LAYERS.values():
        assert diagonals(layer, op) == {layer.channels[0]}
        assert not diagonals(layer, op, 80)
    assert diagonals(EIGHTS, op) == ({8} if op == "conv2d_wgrad" else set())
    for layer in Layer((16, 16), 6), Layer((16, 32), 4), Layer((32, 32), 2, padding=(0, 200)):
        assert not diagonals(layer, op)


@pytest.mark.long
@each_op
def test_they_compile_cleanly(op):
    layer = LAYERS["three lines of 16"]
    check_compiles(lambda: layer.ours(op, *layer.factors(op)))


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("layer", [*LAYERS.values(), EIGHTS])
@pytest.mark.parametrize("split_k", [None, 1, 3])
def test_each_layer_is_exact(op, layer, split_k):
    check_exact(layer, op, layer.factors(op, device="cuda"), split_k=split_k)


@st.composite
def layers(draw):
    def pair(*values):
        return draw(st.tuples(*[st.sampled_from(values)] * 2))

    channels, lines = draw(st.sampled_from([16, 32])), draw(st.sampled_from([1, 2]))
    taps, dilation = pair(3, 1, 2), pair(1, 2)
    extents = zip(taps, dilation, pair(4, 0, 9), strict=True)
    size = tuple((count - 1) * step + 1 + spare for count, step, spare in extents)
    window = taps, pair(1, 2, 3), pair(1, 0, 3), dilation, draw(st.booleans())
    images = draw(st.sampled_from([(2,), (1,), ()]))
    return Layer((channels,) * 2, lines * 64 // channels, images, size, *window)


@pytest.mark.gpu
@each_op
@settings(max_examples=20)
@given(layer=layers(), layouts=st.tuples(*[st.sampled_from(IMAGE_LAYOUTS)] * 2))
def test_any_geometry_in_any_layout(op, layer, layouts):
    check_exact(layer, op, list(map(image, layer.factors(op, device="cuda"), layouts)))


@pytest.mark.gpu
@each_op
def test_an_epilogue_with_operands_and_reductions(op):
    layer = LAYERS["three lines of 16"]
    factors, shape = layer.factors(op, device="cuda"), layer.result(op)
    c, shift = image(coarse(*shape, device="cuda")), coarse(*shape[:2], 1, 1, device="cuda")

    def function(y, shift):
        return y + shift, y.sum(axis=(0, 2, 3)), y.sum(axis=1)

    results = layer.ours(op, *factors, c=c, epilogue=function, args=[shift])
    for result, reference in zip(
        results, function(layer.stock(op, *factors) + c, shift), strict=True
    ):
        check_near(result, reference)


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("channels", [16, 32])
def test_nan_stays_in_its_group(op, channels):
    layer = Layer((channels, channels), 4, padding=0)
    a, b = layer.factors(op, device="cuda")
    (b if op == "conv2d_dgrad" else a)[1, channels, 2, 2] = torch.nan
    result, expected = layer.ours(op, a, b), layer.stock(op, a, b)
    assert expected.isnan().any() and torch.equal(result.isnan(), expected.isnan())
    check_near(result.nan_to_num(), expected.nan_to_num())
