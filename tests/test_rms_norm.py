import pytest
import torch
from helpers import check_op

import ridgeline as rl
from ridgeline.accuracy import check_close, random_rows, references
from ridgeline.ops.rows import norm

# On a GPU these take each path: lanes of a warp, a block, a cluster, streaming; vector and scalar.
WIDTHS = [1, 7, 8, 64, 576, 1023, 4096, 5120, 16384, 40000, 50257, 131072, 300000, 300001]


def operands(shape, dtype, device, weight_dtype=None):
    weight, bias = torch.randn(2, shape[-1], device=device).to(weight_dtype or dtype)
    return random_rows(shape, dtype, device), weight.clone(), bias.clone()


@pytest.mark.parametrize("width", WIDTHS)
def test_every_width(device, dtype, width):
    x, weight, _ = operands((37 if width > 5000 else 301, width), dtype, device)
    check_op("rms_norm", x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [576, 16384, 32768, 50257, 131072])
def test_the_paths_of_gpus_without_clusters(monkeypatch, width):
    monkeypatch.setattr(norm, "has_clusters", lambda plan: False)
    check_op("rms_norm", *operands((11, width), torch.bfloat16, "cuda"))


@pytest.mark.parametrize("shape", [(70001, 8), (20000, 128), (3000, 2048), (300, 32768)])
def test_many_rows_for_each_team(device, shape):
    check_op("rms_norm", *operands(shape, torch.bfloat16, device))


@pytest.mark.parametrize("width", [24, 1001])
def test_options(device, width):
    x, weight, bias = operands((2, 3, 5, width), torch.bfloat16, device, torch.float32)
    check_op("rms_norm", x)
    check_op("rms_norm", x, None, bias)
    check_op("rms_norm", x, weight, bias, eps=1e-2, weight_offset=1.0)
    check_op("rms_norm", x, weight, out_dtype=torch.float32)
    check_op("rms_norm", x.float(), weight.half(), out_dtype=torch.bfloat16)
    check_op("rms_norm", x[0, 0, 0], weight, eps=0)


@pytest.mark.parametrize("trained", range(3))
def test_frozen_operands(device, trained):
    arrays = operands((5, 64), torch.float32, device)
    dy = torch.randn_like(arrays[0])
    rl.rms_norm(*[array.requires_grad_(i == trained) for i, array in enumerate(arrays)]).backward(
        dy
    )
    check_close(arrays[trained].grad, references.rms_norm(*arrays, dy=dy)[1 + trained])
    assert sum(array.grad is not None for array in arrays) == 1


def test_r1_more_than_2_to_the_31_elements(device):
    x = torch.ones(4194305, 512, dtype=torch.float16, device=device)
    x[-1] = -3
    rl.rms_norm(x, x[0].clone(), out=x)
    assert x[-1].eq(-1).all()
    assert [bound.item() for bound in x[:-1].view(torch.int16).aminmax()] == [0x3C00] * 2  # 1.0


def test_r3_a_row_stride_beyond_int32(device):
    x = torch.ones(128, dtype=torch.bfloat16, device=device).as_strided((1, 128), (2**31, 1))
    assert rl.rms_norm(x, x[0]).eq(1).all()


def test_r6_one_huge_row(device):
    assert rl.rms_norm(torch.ones(1, 2**28, dtype=torch.bfloat16, device=device)).eq(1).all()


def test_r8_r9_r11_offset_views_and_awkward_widths(device):
    ones = torch.ones(4097, dtype=torch.bfloat16, device=device)
    for x, weight in (
        (ones[1:].view(4, 1024), ones[:1024]),
        (ones[:4096].view(4, 1024), ones[1:1025]),
        (ones[:4092].view(4, 1023), ones[:1023]),
        (ones[:3584].half(), ones[:3584].half()),
    ):
        assert rl.rms_norm(x, weight).eq(1).all()


def test_r14_the_gradient_of_a_sum(device):
    x = torch.tensor([[1.0, 2, 3, 4]], device=device, requires_grad=True)
    rl.rms_norm(x).sum().backward()
    assert x.grad[0].tolist() == pytest.approx([0.2434, 0.1217, 0, -0.1217], abs=1e-4)


@pytest.mark.parametrize("shape", [(3, 0, 2520), (3, 0)])
def test_r22_empty_input(device, shape):
    x, weight, bias = (a.requires_grad_() for a in operands(shape, torch.bfloat16, device))
    y = rl.rms_norm(x, weight, bias)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert weight.grad.tolist() == bias.grad.tolist() == [0] * shape[-1]


def test_r31_gradients_are_summed_in_float32(device):
    x = torch.ones(1024, 64, dtype=torch.bfloat16, device=device)
    weight = x[0].clone().requires_grad_()
    rl.rms_norm(x, weight).sum().backward()
    assert weight.grad.eq(1024).all()


def test_squares_are_taken_in_float32(device):
    assert rl.rms_norm(torch.full((2, 64), 300.0, dtype=torch.float16, device=device)).eq(1).all()


def test_nan_and_infinity_stay_in_their_rows(device, dtype):
    x = torch.randn(4, 16, device=device).to(dtype)
    x[1, 3], x[2, 5] = torch.nan, torch.inf
    check_close(rl.rms_norm(x), references.rms_norm(x)[0])


def test_results_do_not_depend_on_run_threads_or_batch(device):
    x, weight, _ = (a.requires_grad_() for a in operands((999, 2048), torch.float32, device))

    def results(threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            y = rl.rms_norm(x, weight)
            return y, *torch.autograd.grad(y, (x, weight), x.detach())
        finally:
            torch.set_num_threads(before)

    assert all(map(torch.equal, results(1), results(3)))
    assert torch.equal(results(1)[0][5], rl.rms_norm(x[5], weight))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: rl.rms_norm(x.double()),
            TypeError,
            "x.dtype: expected float16, bfloat16 or float32, got float64",
        ),
        (lambda x: rl.rms_norm([1.0]), TypeError, "x: expected a torch, NumPy or JAX array"),
        (lambda x: rl.rms_norm(x[0, 0]), ValueError, "x: expected at least one axis"),
        (
            lambda x: rl.rms_norm(x, x[0, :3]),
            ValueError,
            r"weight.shape: expected \[8\], got \[3\]",
        ),
        (
            lambda x: rl.rms_norm(x, x[:1]),
            ValueError,
            r"weight.shape: expected \[8\], got \[1, 8\]",
        ),
        (lambda x: rl.rms_norm(x, None, 1e-5), TypeError, "bias: expected a torch"),
        (lambda x: rl.rms_norm(x, x[0].cpu().numpy()), TypeError, "weight: expected a PyTorch"),
        (lambda x: rl.rms_norm(x, eps=None), TypeError, "eps: expected a Python float, got None"),
        (lambda x: rl.rms_norm(x, out_dtype=torch.int8), TypeError, "out_dtype: expected"),
        (lambda x: rl.rms_norm(x, out=x.half()), TypeError, "out.dtype: expected float32"),
        (lambda x: rl.rms_norm(x, out=x[:2]), ValueError, "out.shape: expected"),
        (lambda x: rl.rms_norm(x, out=x[:1].expand(4, 8)), ValueError, "out: expected distinct"),
        (lambda x: rl.rms_norm(x[:3], out=x[1:]), ValueError, "partial overlap"),
        (lambda x: rl.rms_norm(x, x[1], out=x), ValueError, "elements of weight"),
        (lambda x: rl.rms_norm(x.clone().requires_grad_(), out=x), NotImplementedError, "out="),
    ],
)
def test_bad_arguments(device, call, error, message):
    x = torch.full((4, 8), 2.0, device=device)
    rl.rms_norm(x), rl.rms_norm(x, x[0])  # so the bad call meets warm plans
    with pytest.raises(error, match=message) as raised:
        call(x)
    assert isinstance(raised.value, rl.RidgelineError)
    assert x.eq(2).all()
