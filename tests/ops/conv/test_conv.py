"""`conv2d` and its two gradients against PyTorch in float64."""

from functools import partial
from itertools import permutations, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline as rl
from ridgeline import math as m
from tests.support.conv import IMAGE_LAYOUTS, LAYERS, OPS, Layer, check_exact, image
from tests.support.gemm import (
    check_near,
    check_with_gradients,
    coarse,
    draw,
    untouched,
    whole,
    widened,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
each_op = pytest.mark.parametrize("op", OPS)
SMALL = Layer((8, 8))


def pairs(*values):
    return st.tuples(*[st.sampled_from(values)] * 2)


@st.composite
def layers(draw):
    groups, *channels = draw(
        st.sampled_from(
            [
                *((1, 64, 64), (1, 72, 40), (1, 35, 67), (2, 64, 64), (1, 3, 16), (3, 5, 7)),
                *((2, 16, 8), (24, 1, 1), (67, 1, 1), (4, 1, 2), (1, 1, 1)),
            ]
        )
    )
    taps, dilation, stride = draw(pairs(3, 1, 2, 4)), draw(pairs(1, 2, 3)), draw(pairs(1, 2, 3, 9))
    padding = draw(pairs(1, 0, 3) | st.sampled_from(["same", "valid"]))
    extents = zip(taps, dilation, draw(pairs(4, 0, 1, 9)), strict=True)
    size = tuple((count - 1) * step + 1 + spare for count, step, spare in extents)
    images, flip = draw(st.sampled_from([(2,), (1,), (3,), ()])), draw(st.booleans())
    stride = 1 if padding == "same" else stride
    return Layer(tuple(channels), groups, images, size, taps, stride, padding, dilation, flip)


@each_op
@settings(max_examples=40)
@given(layer=layers(), layouts=pairs(*IMAGE_LAYOUTS))
def test_any_geometry_in_any_layout(where, op, layer, layouts):
    factors = list(map(image, layer.factors(op, device=where), layouts))
    check_exact(layer, op, factors)


@each_op
@pytest.mark.parametrize(
    ("dtype", "precision", "name", "tolerance"),
    [
        (torch.float16, None, "dense", 2e-5),
        (torch.float32, None, "odd groups", 2e-6),
        (torch.float32, None, "depthwise", 2e-6),
        (torch.float32, "tf32", "strided", 2e-3),
        (torch.float64, None, "strided", 1e-14),
    ],
    ids=str,
)
def test_each_dtype_is_within_its_rounding(where, op, dtype, precision, name, tolerance):
    layer = LAYERS[name]
    factors = layer.factors(op, draw, device=where, dtype=dtype)
    result, expected = layer.ours(op, *factors, precision=precision), layer.stock(op, *factors)
    assert result.dtype == dtype
    bound = torch.finfo(dtype).eps * expected.abs() + tolerance * expected.abs().max()
    assert ((result - expected).abs() <= bound).all()


@pytest.mark.parametrize("precision", ["tf32", "3xtf32"])
@pytest.mark.parametrize(
    "layer",
    [
        *(LAYERS[name] for name in ("dense", "strided", "few channels", "odd groups")),
        Layer((128, 136), images=(1,)),
        Layer((8, 1), images=(1,), size=(3, 3), padding=0),
    ],
)
def test_a_filters_gradient_turns_its_floats(place, layer, precision):
    factors = layer.factors("conv2d_wgrad", device=place, dtype=torch.float32)
    result = layer.ours("conv2d_wgrad", *factors, precision=precision)
    assert torch.equal(result.double(), layer.stock("conv2d_wgrad", *factors))


@pytest.mark.parametrize("tile", [(32, 64), (64, 32)])
def test_floats_are_turned_in_narrow_tiles_too(place, tile):
    layer, config = Layer((16, 16)), rl.GemmConfig(kind="portable", tile_m=tile[0], tile_n=tile[1])
    factors = layer.factors("conv2d_wgrad", device=place, dtype=torch.float32)
    result = layer.ours("conv2d_wgrad", *factors, precision="tf32", config=config)
    assert torch.equal(result.double(), layer.stock("conv2d_wgrad", *factors))


@pytest.mark.parametrize("name", ["dense", "odd groups", "depthwise"])
def test_int8_is_exact(where, name):
    layer = LAYERS[name]
    factors = layer.factors("conv2d", whole, device=where)
    result = layer.ours("conv2d", *factors)
    assert result.dtype == torch.int32
    assert torch.equal(result.double(), layer.stock("conv2d", *factors))


def test_int8_results_round_and_saturate(where):
    factors = SMALL.factors("conv2d", whole, device=where)
    expected = (SMALL.stock("conv2d", *factors) / 256).round().clamp(-128, 127)
    assert (expected == 127).any()
    result = SMALL.ours("conv2d", *factors, alpha=1 / 256, out_dtype="int8")
    assert torch.equal(result, expected.to(torch.int8))


@pytest.mark.parametrize(
    "layer",
    [
        *(SMALL._replace(**change) for change in ({}, {"images": ()}, {"images": (1,)})),
        *(SMALL._replace(taps=(1, 1), size=size) for size in ((6, 7), (1, 7), (6, 1), (1, 1))),
        Layer((1, 8)),
        LAYERS["depthwise"],
    ],
)
def test_the_result_is_laid_out_as_pytorchs(layer):
    def in_order(shape, order):
        return torch.empty_permuted(shape, order).zero_()

    of_x, of_weight, _ = layer.shapes
    for order, of_filter in product(permutations(range(len(of_x))), [(0, 1, 2, 3), (0, 2, 3, 1)]):
        x, weight = in_order(of_x, order), in_order(of_weight, of_filter)
        expected = torch.conv2d(x, weight, padding=1, groups=layer.groups)
        assert layer.ours("conv2d", x, weight).is_contiguous() == expected.is_contiguous(), order


def test_bias_residual_and_activation(where):
    layer = LAYERS["dense"]
    x, weight = layer.factors("conv2d", device=where)
    bias, residual = coarse(64, device=where), image(coarse(*layer.result("conv2d"), device=where))
    result = rl.conv2d(x, weight, bias, 1, 1, c=residual, alpha=0.5, beta=-2, activation="relu")
    total = layer.stock("conv2d", x, weight) / 2 - 2 * residual + bias[:, None, None]
    check_near(result, total.relu())


FUSED = [
    ("conv2d", "groups"),
    ("conv2d", "depthwise"),
    ("conv2d_dgrad", "strided"),
    ("conv2d_wgrad", "odd groups"),
    ("conv2d_wgrad", "depthwise"),
]


@pytest.mark.parametrize(("op", "name"), FUSED)
@pytest.mark.parametrize("first", [0, 1], ids=["along the first axis", "repeated along it"])
def test_operands_of_every_broadcast(where, op, name, first):
    """Eight to a kernel."""
    layer = LAYERS[name]
    factors, (count, *rest) = layer.factors(op, device=where), layer.result(op)
    shapes = [[n if mask >> at & 1 else 1 for at, n in enumerate(rest)] for mask in range(8)]
    args = [coarse(*[count][first:], *shape, device=where) for shape in shapes]

    def function(acc, *operands):
        for operand in operands:  # which tells them apart
            acc = acc / 2 + operand
        return acc

    result = layer.ours(op, *factors, epilogue=function, args=args, out_dtype="float32")
    check_near(result, function(layer.stock(op, *factors), *widened(*args)), 1e-6)


@pytest.mark.parametrize(("op", "name"), FUSED)
def test_reductions_over_any_axes(where, op, name):
    layer = LAYERS[name]
    factors = layer.factors(op, device=where)
    expected = layer.stock(op, *factors)
    every = [tuple(at for at in range(4) if mask >> at & 1) for mask in range(1, 16)]
    # Each is a kernel, so a GPU gets one that is fused in each way, and one that is not.
    some = [(0, 2, 3), (1,), (0, 3)] if op == "conv2d" else [(2, 3), (0, 1)]
    for chosen in [some] if where == "cuda" else [every[:5], every[5:10], every[10:]]:

        def sums(acc, chosen=chosen):
            return [acc.sum(axis=axes) for axes in chosen]

        results = layer.ours(op, *factors, epilogue=sums)
        for result, reference in zip(results, sums(expected), strict=True):
            assert torch.equal(result.double(), reference)


def test_statistics_beside_the_result_of_one_image(where):
    layer = LAYERS["dense"]._replace(images=())
    factors = layer.factors("conv2d", device=where)
    results = layer.ours(
        "conv2d", *factors, epilogue=lambda y: (y, y.mean((1, 2), keepdims=True), y.max(0))
    )
    y = layer.stock("conv2d", *factors)
    for result, expected in zip(results, (y, y.mean((1, 2), True), y.amax(0)), strict=True):
        check_near(result, expected)


@each_op
@pytest.mark.parametrize("name", [*LAYERS, "unbatched"])
def test_gradients_match_pytorchs(where, op, name):
    layer = LAYERS.get(name, SMALL._replace(images=()))
    ours = partial(layer.ours, op, alpha=0.5)
    check_with_gradients(
        ours, lambda *pair: layer.stock(op, *pair) / 2, layer.factors(op, device=where)
    )


@each_op
def test_gradients_through_an_epilogue(where, op):
    shape = SMALL.result(op)
    operands = shape, (shape[1], 1, 1), (shape[0], 1, 1, 1)
    tensors = [*SMALL.factors(op, device=where), *(coarse(*x, device=where) for x in operands)]

    def function(acc, scale, shift):
        h = m.relu(acc * scale + shift)
        return h, (h * h).sum(axis=(0, 2, 3))

    def ours(a, b, c, *args):
        return SMALL.ours(op, a, b, c=c, epilogue=function, args=args, out_dtype="float32")

    check_with_gradients(
        ours, lambda a, b, c, *args: function(SMALL.stock(op, a, b) + c, *args), tensors, 1e-2
    )


@pytest.mark.parametrize("name", ["dense", "depthwise"])
def test_the_stride_0_gradient_of_a_sum(device, name):
    layer = LAYERS[name]
    leaves = [x.requires_grad_() for x in layer.factors("conv2d", device=device)]
    found, expected = (
        torch.autograd.grad(function("conv2d", *leaves).sum(), leaves)
        for function in (layer.ours, layer.stock)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("wanted", range(3), ids=["x", "weight", "bias"])
def test_one_gradient_alone(device, wanted):
    tensors = [*SMALL.factors("conv2d", device=device), coarse(8, device=device)]

    def of_one(function):
        def call(leaf):
            given = [leaf if at == wanted else x.to(leaf.dtype) for at, x in enumerate(tensors)]
            return function(*given, padding=1)

        return call

    check_with_gradients(of_one(rl.conv2d), of_one(torch.conv2d), [tensors[wanted]])


@pytest.mark.parametrize("name", ["groups", "odd groups", "depthwise"])
@each_op
def test_nan_stays_in_its_group_and_image(where, op, name):
    layer = LAYERS[name]._replace(images=(3,))
    clean, (inputs, outputs) = layer.factors(op, device=where), layer.channels
    a, b = (x.clone() for x in clean)
    spoiled = torch.zeros(layer.result(op), dtype=torch.bool, device=where)
    if op == "conv2d_wgrad":
        a[:, inputs : 2 * inputs] = b[:, outputs : 2 * outputs] = torch.nan
        spoiled[outputs : 2 * outputs] = True
    else:
        x, weight, read, made = (
            (a, b, inputs, outputs) if op == "conv2d" else (b, a, outputs, inputs)
        )
        x[1] = x[:, read : 2 * read] = weight[outputs : 2 * outputs] = torch.nan
        spoiled[1] = spoiled[:, made : 2 * made] = True
    result = layer.ours(op, a, b)
    assert result[spoiled].isnan().any()
    check_near(result[~spoiled], layer.stock(op, *clean)[~spoiled])


@each_op
@pytest.mark.parametrize("name", ["strided", "depthwise"])
def test_split_k_gives_the_same_result(where, op, name):
    layer = LAYERS[name]._replace(images=(5,))
    factors = layer.factors(op, device=where)
    for splits in (3, 256):
        check_near(layer.ours(op, *factors, split_k=splits), layer.stock(op, *factors))


@each_op
@pytest.mark.parametrize("layout", ["channels last", "cropped", "misaligned"])
def test_out_is_filled_and_may_be_the_addend(where, op, layout):
    factors = SMALL.factors(op, device=where)
    out = image(coarse(*SMALL.result(op), device=where), layout)
    expected = SMALL.stock(op, *factors) + out
    assert SMALL.ours(op, *factors, c=out, out=out) is out
    check_near(out, expected)
    assert untouched(out)


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 8, 5, 5), (8, 8, 3, 3), (0, 8, 5, 5)],
        [(2, 0, 5, 5), (8, 0, 3, 3), (2, 8, 5, 5)],
        [(2, 8, 5, 5), (0, 8, 3, 3), (2, 0, 5, 5)],
        [(2, 8, 0, 5), (8, 8, 1, 3), (2, 8, 2, 5)],
    ],
    ids=["images", "channels in", "channels out", "rows"],
)
def test_sums_of_nothing(device, shapes):
    x, weight, gradient = (coarse(*shape, device=device) for shape in shapes)
    bias = coarse(len(weight), device=device)
    leaves = [leaf.requires_grad_() for leaf in (x, weight, bias)]
    y = rl.conv2d(*leaves, padding=1)
    assert torch.equal(y, bias[:, None, None].expand(shapes[2]))
    expected = torch.zeros_like(x), torch.zeros_like(weight), gradient.sum((0, 2, 3))
    torch.testing.assert_close(torch.autograd.grad(y, leaves, gradient), expected, rtol=0, atol=0)


def test_a_warm_call_follows_its_window(device):
    """All of these have factors of the same shapes."""
    x, weight = SMALL.factors("conv2d", device=device)
    for change in ({}, {"stride": 2}, {"padding": [0, 1]}, {"dilation": 2}, {"flip": True}, {}):
        layer = SMALL._replace(**change)
        check_near(layer.ours("conv2d", x, weight), layer.stock("conv2d", x, weight))
    for size in ((5, 7), (6, 8)):
        layer = SMALL._replace(size=size, stride=2)
        factors = layer.factors("conv2d_dgrad", device=device)
        check_near(layer.ours("conv2d_dgrad", *factors), layer.stock("conv2d_dgrad", *factors))


@pytest.mark.gpu
@each_op
def test_a_graph_repeats_a_call_bit_for_bit(op):
    layer = Layer(images=(16,), size=(28, 28), stride=2)
    factors, fresh = (layer.factors(op, draw, device="cuda") for _ in range(2))
    expected = layer.ours(op, *fresh)
    check_near(expected, layer.stock(op, *fresh))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer.ours(op, *factors)
    for factor, values in zip(factors, fresh, strict=True):
        factor.copy_(values)
    for _ in range(5):
        result.fill_(torch.nan)
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cuda", "portable"], indirect=True)
def test_an_input_may_exceed_4_gb(where):
    """https://github.com/NVIDIA/cutlass/issues/1262"""
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("it needs 10 GiB of GPU memory")
    ones = partial(torch.ones, device=where, dtype=torch.float16)
    x, weight = ones(2, 5120, 8192, 32).permute(0, 3, 1, 2), ones(8, 3, 3, 32).permute(0, 3, 1, 2)
    down, across = 3 * ones(5120), 3 * ones(8192)
    down[[0, -1]] = across[[0, -1]] = 2
    expected = 32 * down[:, None] * across
    assert (rl.conv2d(x, weight, padding=1) == expected).all()
    x[1] *= 2  # an address that wrapped round would read the first image's ones
    assert (rl.conv2d(x, weight, padding=1)[1] == 2 * expected).all()


@pytest.mark.parametrize("groups", [1, 2])
def test_a_filters_gradient_from_one_pixel_of_one_channel(where, groups):
    layer = Layer((8, 1), groups, images=(1,), size=(3, 3), padding=0)
    factors = layer.factors("conv2d_wgrad", device=where)
    check_near(layer.ours("conv2d_wgrad", *factors), layer.stock("conv2d_wgrad", *factors))


@each_op
@pytest.mark.parametrize("name", ["dense", "few channels", "depthwise"])
def test_a_stride_far_past_the_image(where, op, name):
    layer = LAYERS[name]._replace(stride=2000)
    factors = layer.factors(op, device=where)
    check_near(layer.ours(op, *factors), layer.stock(op, *factors))
