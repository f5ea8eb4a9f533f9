import pytest
import torch
from helpers import check_op

import ridgeline as rl
from ridgeline.accuracy import check_close, random_rows, references


@pytest.mark.parametrize(
    "shape", [(1,), (5, 7), (2, 3, 8), (300, 1536), (3, 50257), (0, 8), (4, 0)]
)
def test_shapes(device, dtype, shape):
    x = random_rows((*shape[:-1], 2 * shape[-1]), dtype, device)
    gate, up = x[..., : shape[-1]], x[..., shape[-1] :]
    check_op("silu_and_mul", x)
    check_op("swiglu", gate, up)
    check_op("swiglu", gate.contiguous(), up.contiguous())


def test_scalars_and_mixed_dtypes(device):
    gate, up = torch.randn(2, 5, 64, device=device)
    check_op("swiglu", gate[0, 0], up[0, 0])
    check_op("swiglu", gate.bfloat16(), up)
    check_op("swiglu", gate, up.half())
    check_op("silu_and_mul", gate.half(), out_dtype=torch.float32)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_16_bit_gate(device, half):
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(half)[:, None]
    up = torch.full_like(gate, 0.75)
    check_close(rl.swiglu(gate, up), references.swiglu(gate, up)[0])


def test_float32_is_accurate_element_by_element(device):
    gate = torch.linspace(-60, 100, 200_000, device=device)[:, None]
    check_op("swiglu", gate, torch.randn_like(gate))


def test_r1_more_than_2_to_the_31_elements(device):
    x = torch.full((2**31 + 64,), 32.0, dtype=torch.float16, device=device)
    rl.swiglu(x, x, out=x)
    assert [bound.item() for bound in x.view(torch.int16).aminmax()] == [0x6400] * 2  # 1024.0


def test_bad_arguments(device):
    x = torch.ones(2, 3, 4, device=device)
    rl.swiglu(x, x)
    with pytest.raises(ValueError, match=r"up.shape: expected \[2, 3, 4\], got \[3, 2, 4\]"):
        rl.swiglu(x, x.view(3, 2, 4))
    with pytest.raises(ValueError, match="expected an even last axis, got 3"):
        rl.silu_and_mul(x[..., :3])
    with pytest.raises(TypeError, match=r"up\.dtype"):
        rl.swiglu(x, x.long())
