"""What attention would run on each GPU. None is needed."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from ridgeline.arrays.plan import Array, Copy, Launch, dense_strides
from ridgeline.blocks.attention import is_faster
from ridgeline.jit import build
from ridgeline.ops.sdpa import api, reshaping
from ridgeline.ops.sdpa.arguments import Call
from ridgeline.system import Device, cuda
from tests.ops.sdpa.test_results import CASES
from tests.support.attention import check, draw

ORDINALS = {gpu.capability: ordinal for ordinal, gpu in reversed(cuda.MODELS.items())}


def calls(capability=90, batch=8, tokens=2048, keys=None, heads=(32, 8), widths=(128, 128), **more):
    """Of the forward and the backward, as their plans see them."""
    device, keys = Device("cuda", ORDINALS[capability]), tokens if keys is None else keys

    def array(name, *shape, dtype="bfloat16"):
        shape = batch, *shape
        return Array(Call._fields.index(name), shape, dense_strides(shape), dtype, device)

    options = {"causal": True, "prescales": "softcap" in more, "return_lse": False, **more}
    forward = Call(*[None] * len(Call._fields))._replace(
        q=array("q", tokens, heads[0], widths[0]),
        k=array("k", keys, heads[1], widths[0]),
        v=array("v", keys, heads[1], widths[1]),
        **options,
    )
    saved = {name: array(name, tokens, heads[0], widths[1]) for name in ("out", "dout")}
    lse = array("lse", tokens, heads[0], dtype="float32")
    return forward, forward._replace(**saved, lse=lse, repeats=False)


def plan_of(call):
    return (api._backward if call.dout else api._forward).plan_on(call.q.device, call)


def kernels(call):
    launches = (step for step in plan_of(call).steps if isinstance(step, Launch))
    return [(step.load.func.__self__, step.load.args[1]) for step in launches]


def names(call):
    return [code.interface.name.removeprefix("attention_") for code, _ in kernels(call)]


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_every_pair_of_widths_fits_shared_memory(capability):
    widths = (8, 64, 72, 128, 136, 192, 200, 256)
    for pair, tokens in product(product(widths, widths), (1, 8192)):
        for call in calls(capability, tokens=tokens, keys=8192, widths=pair):
            for code, _ in kernels(call):
                assert (
                    code._geometry.shared_bytes <= cuda.gpu(ORDINALS[capability]).block_shared_bytes
                )


def test_few_queries_split_their_keys():
    assert names(calls(batch=1, tokens=1, keys=32768)[0]) == ["attention", "merge_parts"]
    assert names(calls(batch=256, tokens=1, keys=512)[0]) == ["attention"]


def test_only_a_long_backward_adds_in_any_order_and_only_if_it_may():
    long = calls(batch=1, tokens=16384)[1]
    assert "backward" in names(long)
    assert names(long._replace(repeats=True))[:2] == ["dq", "dkv"]
    assert names(calls(tokens=1024)[1]) == ["dq", "dkv"]


@pytest.mark.parametrize(
    ("capability", "tokens", "expected"), [(90, 300, True), (90, 1, False), (80, 300, False)]
)
def test_where_kernelize_takes_a_call_with_no_mask(monkeypatch, capability, tokens, expected):
    monkeypatch.setattr(cuda, "gpu", lambda _: cuda.MODELS[ORDINALS[capability]])
    with FakeTensorMode():
        assert is_faster(torch.empty(1, 8, tokens, 64, device="cuda:0"), None) is expected


def test_heads_before_tokens_cost_no_copy():
    call = calls()[0]
    _, tokens, heads, width = call.q.shape
    q = replace(call.q, strides=(heads * tokens * width, width, tokens * width, 1))
    assert not any(isinstance(step, Copy) for step in plan_of(call._replace(q=q)).steps)


LENGTHS = st.integers(0, 17).flatmap(lambda power: st.integers(2**power // 2, 2**power))


@given(
    st.sampled_from([80, 90]),
    st.integers(1, 70),
    LENGTHS,
    LENGTHS,
    st.sampled_from([(32, 8), (7, 1), (12, 12)]),
    st.sampled_from([(64, 64), (128, 128)]),
    st.sampled_from([None, 128, 4096]),
)
def test_a_pack_holds_the_kernels_of_every_size(
    capability, batch, tokens, keys, heads, widths, window
):
    fixed = {"heads": heads, "widths": widths, "window": window}
    pairs = zip(
        calls(capability, **fixed), calls(capability, batch, tokens, keys, **fixed), strict=True
    )
    for seen, other in pairs:
        missing = {code for code, _ in kernels(other)}
        for call in reshaping.other_sizes(*seen):
            missing -= {code for code, _ in kernels(call)}
            if not missing:
                break
        assert not missing


HOPPER = [
    *({"widths": widths} for widths in ((64, 64), (128, 128), (192, 128), (256, 256))),
    {"widths": (64, 64), "tokens": 512, "softcap": 9.0},
    {"batch": 1, "tokens": 16384},
    {"batch": 1, "tokens": 1, "keys": 8192},
]


@pytest.mark.long
@pytest.mark.parametrize("sizes", HOPPER, ids=str)
def test_hopper_kernels_neither_serialize_nor_spill_beyond_their_loaders(sizes):
    for code, dtypes in (kernel for call in calls(**sizes) for kernel in kernels(call)):
        found = build.build(code.unit("sm_90a", dtypes)).resources
        assert "serialized" not in found, code._constants
        assert found["stack_bytes"] <= (80 if code._constants.get("OF_KEYS") else 8), (
            code._constants
        )


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "width"), [(80, 128), (86, 256), (89, 64), (100, 64), (120, 128)]
)
def test_portable_kernels_compile(capability, width):
    for call in calls(capability, widths=(width, width)):
        for code, dtypes in kernels(call):
            assert (
                build.build(code.unit(f"sm_{capability}", dtypes)).resources["stack_bytes"] <= 128
            )


@pytest.mark.long
@pytest.mark.parametrize("gpu", ["emulated", "emulated portable"])
@pytest.mark.parametrize("case", ["packed and padded", "one query in a cache"])
def test_the_kernels_in_the_emulator(emulate, gpu, case):
    """The slow tests run every case so."""
    emulate(gpu)
    check(*draw("cpu", **CASES[case]))
