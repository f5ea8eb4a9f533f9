"""Bad arguments get an error that names the cause. On a GPU, bad ranges give NaN."""

import math

import numpy as np
import pytest
import torch

import ridgeline as rl
from tests.support.attention import draw, run


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


Q, K, ENDS = half(2, 5, 4, 16), half(2, 7, 2, 16), torch.tensor([3, 5])
PACKED = {"q": Q[0], "k": Q[0], "v": Q[0], "offsets": ENDS}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q: expected a torch"),
        ({"q": Q.double()}, TypeError, "q.dtype"),
        ({"v": K.half()}, TypeError, "v.dtype: expected bfloat16, got float16"),
        ({"q": Q[0]}, ValueError, r"q.shape: expected \[batch, tokens, heads, width\]"),
        ({"offsets": ENDS}, ValueError, "since there are offsets"),
        ({"v": half(2, 7, 2, 12)}, ValueError, "a multiple of 8 from 8 to 256, got 12"),
        ({"v": half(2, 7, 2, 264)}, ValueError, "got 264"),
        ({"k": half(2, 7, 2, 8)}, ValueError, r"k.shape: expected \[2, 7, 2, 16\]"),
        ({"k": K[:1]}, ValueError, r"k.shape: expected \[2, 7, 2, 16\]"),
        ({"v": K[:, :6]}, ValueError, r"v.shape: expected \[2, 7, 2, 16\]"),
        ({"k": half(2, 7, 3, 16), "v": half(2, 7, 3, 16)}, ValueError, "divides q's 4, got 3"),
        ({"k": K[:, :, :0]}, ValueError, "at least one head"),
        ({"q": Q[:, :1].expand(2, 2**29 + 1, 4, 16)}, ValueError, r"at most 2\*\*29 tokens"),
        (PACKED | {"k": Q[0, :4]}, ValueError, r"k.shape: expected \[5, 4, 16\]"),
        (PACKED | {"offsets": ENDS[None]}, ValueError, "offsets.shape"),
        (PACKED | {"offsets": [3, 5]}, TypeError, "offsets: expected a torch"),
        (PACKED | {"key_end": ENDS[:1]}, ValueError, r"key_end.shape: expected \[2\]"),
        ({"key_start": ENDS.float()}, TypeError, "key_start.dtype: expected int32 or int64"),
        ({"key_end": 3}, TypeError, "key_end: expected a torch"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks.shape: expected \[4\]"),
        ({"window": 0}, ValueError, "window: expected 1 or more"),
        ({"window": 2.0}, TypeError, "window: expected an int"),
        ({"window": (3, 0)}, TypeError, "window: expected an int"),
        ({"causal": 1}, TypeError, "causal: expected True or False"),
        ({"causal": np.True_}, TypeError, "expected True or False, got numpy.bool"),
        ({"scale": math.nan}, ValueError, "scale: expected None or a finite number"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale: expected a Python float"),
        ({"softcap": 0.0}, ValueError, "softcap: expected None or a finite number above 0"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        rl.attention(**{"q": Q, "k": K, "v": K} | changes)


@pytest.mark.gpu
def test_float32_on_a_gpu_is_refused_unless_autocast_rounds_it():
    q = torch.randn(1, 5, 2, 64, device="cuda")
    with pytest.raises(TypeError, match="float16 or bfloat16 on a GPU"):
        rl.attention(q, q, q)
    with torch.autocast("cuda", torch.bfloat16):
        found = rl.attention(q, q, q)
    assert torch.equal(found, rl.attention(*[q.bfloat16()] * 3))


BAD = {
    "key_end.1.: expected 0 to 200, got 201": {"key_end": [200, 201]},
    "key_end.1.: expected 0 to 200, got 4294967297": {"key_end": [200, 2**32 + 1]},
    "key_start.1.: expected 0 to 200, got -1": {"key_start": [0, -1]},
    "key_start.1.: expected 0 to 50, got 60": {"key_start": [0, 60], "key_end": [9, 50]},
    "offsets.1.: expected 150 to 290, .* got 140": {"lengths": [150, -10], "tokens": 150},
    "offsets.1.: expected 150 to 200, .* got 240": {"lengths": [150, 90], "tokens": -40},
    "offsets.0.: expected 0 to 100, .* got -1": {"lengths": [-1, 101], "tokens": 0},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_ranges(place, where, message):
    q, k, v, options = draw(where, causal=True, return_lse=True, **BAD[message])
    if place == "cpu":
        with pytest.raises(ValueError, match=message):
            rl.attention(q, k, v, **options)
        return
    for name, x in run(q, k, v, options)[0].items():
        assert (x if "offsets" in options else x[1]).isnan().all(), name
        assert "offsets" in options or not x[0].isnan().any(), name
