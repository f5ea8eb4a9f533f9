"""One call of every op. `make(*shape)` gives floats, `given` takes a NumPy array as it is."""

import ml_dtypes
import numpy

import ridgeline as rl


def _norm_of_rows(acc):
    return acc, rl.math.sqrt((acc * acc).sum(axis=-1)).max() * 0.5


def _loss(reduction):
    return lambda make, given, **on: rl.linear_cross_entropy(
        *(make(6, 64), make(64, 64), given(TARGETS)),
        weight=given(WEIGHTS),
        reduction=reduction,
        **on,
    )


TARGETS = numpy.array([3, -100, 0, 63, 7, 7])
WEIGHTS = numpy.linspace(0.5, 2, 64, dtype="float32")
CALLS = {
    "rms_norm": lambda make, _, **on: rl.rms_norm(make(6, 64), make(64), **on),
    "layer_norm": lambda make, _, **on: rl.layer_norm(make(6, 64), make(64), make(64), **on),
    "add_rms_norm": lambda make, _, **on: rl.add_rms_norm(make(6, 64), make(6, 64), **on),
    "add_layer_norm": lambda make, _, **on: rl.add_layer_norm(make(6, 64), make(6, 64), **on),
    "softmax": lambda make, _, **on: rl.softmax(make(64, 2, 3), 0, **on),
    "log_softmax": lambda make, _, **on: rl.log_softmax(make(6, 64)[::-1, ::-1], **on),
    "cross_entropy": lambda make, given, **on: rl.cross_entropy(make(6, 64), given(TARGETS), **on),
    "rotary": lambda make, _, **on: rl.rotary((make(6, 64), make(6, 64)), make(32), make(32), **on),
    "swiglu": lambda make, _, **on: rl.swiglu(make(6, 64), make(6, 64), **on),
    "geglu": lambda make, _, **on: rl.geglu(make(6, 64), make(6, 64), **on),
    "silu_and_mul": lambda make, _, **on: rl.silu_and_mul(make(6, 128), **on),
    "gelu_and_mul": lambda make, _, **on: rl.gelu_and_mul(make(6, 128), **on),
    "linear_cross_entropy": _loss("mean"),
    "unreduced_linear_cross_entropy": _loss("none"),
    "linear_log_probs": lambda make, given, **on: rl.linear_log_probs(
        make(6, 64), make(64, 64), given(TARGETS), temperature=2.0, entropy=True, **on
    ),
    "linear_divergence": lambda make, given, **on: rl.linear_divergence(
        make(6, 64), make(64, 64), make(6, 32), make(64, 32), mask=given(TARGETS >= 0), **on
    ),
    "attention": lambda make, given, **on: rl.attention(
        *(make(2, 6, 4, 64), make(2, 9, 2, 64), make(2, 9, 2, 64)),
        causal=True,
        key_end=given(numpy.int32([9, 7])),
        **on,
    ),
    "topk": lambda make, _, **on: rl.topk(make(6, 64), 3, **on)[0],
    "moe": lambda make, given, **on: rl.moe(
        *(make(6, 64), make(3, 128, 64), make(3, 64, 64)),
        *(given(numpy.arange(12).reshape(6, 2) % 4), make(6, 2)),
        down_bias=make(3, 64),
        **on,
    ),
    "gemm": lambda make, _, **on: rl.gemm(make(128, 64)[::-1], make(64, 64), **on),
    "epilogue": lambda make, _, **on: rl.gemm(
        make(128, 64), make(64, 64), epilogue=_norm_of_rows, **on
    ),
    "linear": lambda make, _, **on: rl.linear(make(2, 64, 64), make(64, 64), make(64), **on),
    "grouped_gemm": lambda make, given, **on: rl.grouped_gemm(
        make(128, 64),
        make(2, 64, 64),
        bias=make(2, 64),
        offsets=given(numpy.int32([40, 128])),
        **on,
    ),
    "list": lambda make, _, **on: rl.grouped_gemm([make(128, 64)] * 2, [make(64, 64)] * 2, **on),
    "split_k_reduce": lambda make, _, **on: rl.split_k_reduce(make(3, 128, 64), **on),
}
CONVOLUTIONS = {
    "conv2d": lambda make, _, **on: rl.conv2d(make(1, 8, 6, 6), make(8, 8, 3, 3), make(8), **on),
    "conv2d_dgrad": lambda make, _, **on: rl.conv2d_dgrad(
        (1, 8, 6, 6), make(8, 8, 3, 3), make(1, 8, 4, 4), **on
    ),
    "conv2d_wgrad": lambda make, _, **on: rl.conv2d_wgrad(
        make(1, 8, 6, 6), (8, 8, 3, 3), make(1, 8, 4, 4), **on
    ),
}


def results_of(call, given, **on):
    """Always on the same values."""
    random = numpy.random.default_rng(0)

    def make(*shape):
        return given((0.5 * random.standard_normal(shape)).astype(ml_dtypes.bfloat16))

    results = call(make, given, **on)
    return list(results) if isinstance(results, tuple | list) else [results]
