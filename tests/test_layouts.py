"""Any strides, any offset, and `out=`, for every op."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import check_op
from hypothesis import given
from hypothesis import strategies as st

import ridgeline as rl
from ridgeline.accuracy import check_close, random_rows, references

OPS = ["rms_norm", "swiglu", "silu_and_mul"]


def operands(op, shape, make):
    """Arguments that give a result of `shape`."""
    if op == "silu_and_mul":
        return [make((*shape[:-1], 2 * shape[-1]))]
    return [make(shape), make(shape[-1:] if op == "rms_norm" else shape)]


def strided(draw, shape, dtype, device):
    """Memory full of NaN, and a view of it with a random order of axes, gaps and offset."""
    axes = range(len(shape))
    order = draw(st.one_of(st.just(list(axes)), st.permutations(axes)))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis] + draw(st.sampled_from([0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 4, 8]))
    memory = torch.full((offset + step + 16,), torch.nan, dtype=dtype, device=device)
    return memory, memory.as_strided(shape, strides, offset)


@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
def test_random_layouts(device, op, data):
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float32]))
    leading = data.draw(st.lists(st.integers(1, 4), max_size=3))
    shape = (*leading, data.draw(st.sampled_from([1, 3, 8, 40, 129])))

    def make(shape):
        return strided(data.draw, shape, dtype, device)[1].copy_(random_rows(shape, dtype, device))

    arrays = operands(op, shape, make)
    check_op(op, *arrays, dy=make(shape))
    memory, out = strided(data.draw, shape, dtype, device)
    assert getattr(rl, op)(*arrays, out=out) is out
    check_close(out, getattr(references, op)(*arrays)[0])
    assert (~memory.isnan()).sum() == out.numel()


@pytest.mark.parametrize("op", OPS)
def test_r40_one_shape_in_changing_layouts(device, op):
    first, *rest = operands(op, (128, 128), lambda shape: torch.randn(shape, device=device))
    shifted = torch.cat([first.new_zeros(1), first.flatten()])[1:].view_as(first)
    layouts = [first.T.contiguous().T, shifted, torch._neg_view(-first), first[:1].expand_as(first)]
    for layout in layouts:
        for x in (first, layout, first.bfloat16()):
            check_close(getattr(rl, op)(x, *rest), getattr(references, op)(x, *rest)[0])


@pytest.mark.parametrize("width", [64, 65536, 300001])
def test_out_may_be_the_input_or_its_neighbouring_columns(device, width):
    memory = torch.randn(3, 2 * width, device=device)
    x, beside = memory[:, :width], memory[:, width:]
    expected = references.rms_norm(x.clone())[0]
    check_close(rl.rms_norm(x, out=beside), expected)
    check_close(rl.rms_norm(x, out=x), expected)


def test_r26_autograd_notices_an_overwritten_tensor(device):
    saved = torch.randn(2, 8, device=device, requires_grad=True).exp()
    with torch.no_grad():
        rl.rms_norm(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kind", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy(op, kind):
    def as_torch(array):
        return torch.tensor(array.astype(np.float32)).to(getattr(torch, array.dtype.name))

    rng = np.random.default_rng(0)
    first, *rest = operands(op, (6, 20), lambda shape: rng.normal(size=shape).astype(kind))
    for x in (first, first[::-1], first[:, ::-1], np.broadcast_to(first[0], first.shape)):
        y = getattr(rl, op)(x, *rest)
        assert (type(y), y.dtype) == (np.ndarray, kind)
        check_close(as_torch(y), getattr(references, op)(*map(as_torch, (x, *rest)))[0])
