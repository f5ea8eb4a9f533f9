"""The casts to float8: against their definition, and the kernel against the CPU's bits."""

import pytest
import torch

import ridgeline as rl
from ridgeline.arrays.routine import forget_plans
from ridgeline.kernel.code import Code
from ridgeline.ops.matmul.routines import quantize as casts
from ridgeline.ops.matmul.routines.quantize import (
    ACTIVATIONS,
    GATED,
    GATED_GRADIENTS,
    GRADIENTS,
    WEIGHTS,
)
from ridgeline.system import cuda
from tests.ops.matmul.test_plans import GPUS, check_compiles
from tests.support import emulator

BF16 = torch.bfloat16
# The mode, the activation, whether it lies and turns, the sources' shapes, and their dtype.
CASES = [
    (ACTIVATIONS, None, True, True, [(141, 256)], BF16),
    (GRADIENTS, None, True, True, [(141, 256), (141, 128), (141, 128)], BF16),
    (ACTIVATIONS, None, True, False, [(5, 128), (5, 256)], torch.float16),
    (WEIGHTS, None, True, False, [(256, 256), (128, 256), (128, 256)], torch.float32),
    (WEIGHTS, None, False, True, [(128, 256), (256, 256)], BF16),
    (GATED, "gelu_tanh", True, False, [(130, 512)], BF16),
    (GATED_GRADIENTS, "silu", True, True, [(130, 512), (130, 256)], BF16),
    (GATED_GRADIENTS, "gelu", True, False, [(9, 256), (9, 128)], torch.float16),
]


def run(*args):
    """For gradients, it makes up an input of which every third token is all zeros."""
    scales = None
    if args[0] == GRADIENTS:
        scales = torch.full((18, len(args[4])), 2.0**-126, device=args[4].device)
        scales[17, 1::3] = scales[3, 2::3] = 1
    return casts.quantize(*args[:4], scales, *args[4:], *[None] * (13 - len(args)))


def sources_of(shapes, dtype):
    return [(torch.randn(x) * 10 ** (3 * torch.rand(x[0], 1) - 2)).to(dtype) for x in shapes]


def values_of(lying, lying_scales, turned, turned_scales, product, product_scales):
    def scaled(values, scales):
        scales = scales.repeat_interleave(len(values) // len(scales), 0)
        return values.cpu().float() * scales.repeat_interleave(128, 1).cpu()

    return (
        None if lying is None else scaled(lying, lying_scales.T),
        None if turned is None else scaled(turned, turned_scales).T,
        None if product is None else scaled(product, product_scales).T,
    )


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.long),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def by_kernel(request):
    if request.param == "cuda":
        return lambda *args: run(*args[:4], *[x.cuda() for x in args[4:]])
    if not emulator.COMPILER:
        pytest.skip("no g++")

    def record(plan, *args):
        casts.record_launch(plan, casts._Call(*args))

    def emulated(*args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cuda, "gpu", lambda ordinal: GPUS[90])
            patch.setattr(
                Code, "_load", lambda code, _, dtypes, __: emulator.launcher(code, dtypes)
            )
            patch.setattr(casts.quantize, "record", record)
            forget_plans()
            try:
                return run(*args)
            finally:
                forget_plans()

    return emulated


def test_each_value_is_rounded_to_four_bits_under_the_smallest_scale_that_fits():
    x = sources_of([(200, 256)], BF16)[0]
    x[0, :128], x[1, 0], x[2, 0] = 0, 448 * 2.0**10, 450 * 2.0**10
    _, scales, turned, turned_scales, *_ = found = run(ACTIVATIONS, None, True, True, x)
    largest = x.double().view(200, 2, 128).abs().amax(2)
    assert torch.equal(scales.T.double(), (2 ** (largest / 448).log2().ceil()).clamp(min=2**-126))
    by_rows, by_tiles, _ = values_of(*found)
    assert turned.shape == (256, 256) and not by_tiles[200:].any()
    for values, scale in ((by_rows, scales.T), (by_tiles[:200], turned_scales.max())):
        least = scale.expand(200, 2).repeat_interleave(128, 1) * 2**-10
        assert ((values - x).abs() <= torch.maximum(x.abs() / 16, least)).all()


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case[:4])))
def test_the_kernel_gives_the_bits_of_the_cpu(by_kernel, case):
    args = *case[:4], *sources_of(*case[4:])
    found, expected = by_kernel(*args), run(*args)
    if case[0] < GATED:
        for ours, theirs in zip(found, expected, strict=True):
            assert ours is theirs or torch.equal(ours.cpu().float(), theirs.float())
    for ours, theirs in zip(values_of(*found), values_of(*expected), strict=True):
        if theirs is not None:  # the hardware's exponential may tip a value over
            apart = (ours - theirs).abs() > 1e-5 * theirs.abs().amax(1, keepdim=True)
            assert ours.isfinite().all() and apart.float().mean() < 2e-3
            assert (ours - theirs).norm() < 1e-2 * theirs.norm()


def check_keeps_what_is_not_finite(cast):
    x = torch.randn(141, 256).to(BF16)
    x[3, 5], x[140, 130] = torch.nan, -torch.inf
    by_rows, by_tiles, _ = values_of(*cast(ACTIVATIONS, None, True, True, x))
    assert by_rows.isfinite().all(1).logical_not().nonzero().flatten().tolist() == [3, 140]
    assert by_tiles[3, 5].isnan() and not by_tiles[140, 130].isfinite()


def test_nan_and_infinity_survive_on_a_cpu():
    check_keeps_what_is_not_finite(run)


def test_nan_and_infinity_survive_in_the_kernel(by_kernel):
    check_keeps_what_is_not_finite(by_kernel)


def test_a_width_of_no_whole_tiles_is_refused():
    with pytest.raises(
        rl.RidgelineError, match=r"second\.shape: expected widths in multiples of 128"
    ):
        run(ACTIVATIONS, None, True, True, torch.ones(4, 128), torch.ones(4, 64), torch.ones(4, 64))


@pytest.mark.long
@pytest.mark.parametrize(
    "capability", [90, *(pytest.param(x, marks=pytest.mark.slow) for x in (89, 100, 120))]
)
def test_the_kernels_compile_and_spill_only_a_few_words(capability):
    check_compiles(
        lambda: [run(*x[:4], *sources_of(*x[4:])) for x in CASES],
        capability,
        64 if capability < 100 else 128,
    )
