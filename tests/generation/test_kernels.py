"""Each kernel against float64, where its own formula in 16 bits sets the allowed error."""

import math

import pytest
import torch
from torch.nn import functional

from ridgeline.accuracy import check_no_worse
from ridgeline.generation.cache import Cache
from ridgeline.generation.graph import with_tensors
from ridgeline.generation.kernels import attention, experts, launching, products, rows
from ridgeline.system import cuda

pytestmark = pytest.mark.usefixtures("poisoned")
BF16, FP16 = torch.bfloat16, torch.float16


def draw(*shape, scale=1.0, dtype=BF16):
    return (torch.randn(shape) * scale).to(dtype)


def norm(width, kind, dtype=BF16):
    weight, bias = draw(width, dtype=dtype), draw(width, dtype=dtype)
    return {
        None: None,
        "rms": (weight, None, 1e-5, 0.0, False),
        "gemma": (weight, None, 1e-6, 1.0, False),
        "layer": (weight, bias, 1e-5, 0.0, True),
        "bare": (None, None, 1e-5, 0.0, True),
    }[kind]


def layer(outputs, width, has_bias=False, rank=0, dtype=BF16, factors=torch.float32):
    weight = draw(outputs, width + 8, scale=width**-0.5, dtype=dtype)[:, :width]
    bias = draw(outputs, dtype=dtype) if has_bias else None
    a, b = draw(rank, width, scale=width**-0.5, dtype=factors), draw(outputs, rank, dtype=factors)
    return (weight, bias, a, b, 0.3) if rank else (weight, bias)


def check(function, device, *args):
    def run(change):
        found = function(*with_tensors(args, change))
        return [None if y is None else y.cpu() for y in found]

    ours = run(
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launching, "gpu_of", lambda x: None)
        theirs, exact = run(lambda x: x), run(lambda x: x.float())
    assert ours[0] is not None
    for at, y in enumerate(ours):
        if y is not None:
            assert y.dtype == theirs[at].dtype
            shape = -1, y.shape[-1]
            for own in zip(*(x.reshape(shape) for x in (y, theirs[at], exact[at])), strict=True):
                check_no_worse(*own, f"result {at}")


PROJECTIONS = {
    # tokens, width, each layer's outputs, and options
    "one token": (1, 1024, [200], {}),
    "a short last step and tile": (1, 520, [131], {"has_bias": True}),
    "three layers": (2, 256, [72, 40, 40], {"has_bias": True, "second": "rms"}),
    "a sum and a norm": (1, 2560, [128], {"second": "rms", "adds": True}),
    "two norms": (3, 1152, [96], {"first": "gemma", "second": "gemma", "adds": True}),
    "a norm before the sum alone": (4, 264, [96], {"first": "rms", "adds": True}),
    "layer norm": (7, 768, [96], {"second": "layer", "ending": ("gelu",)}),
    "no norm weight": (1, 64, [96], {"second": "bare", "ending": ("relu",)}),
    "gated": (1, 512, [100, 100], {"second": "rms", "ending": ("silu", True)}),
    "gated halves": (5, 512, [208], {"ending": ("gelu_tanh", True), "has_bias": True}),
    "soft cap": (2, 128, [333], {"ending": (None, False, 0.5, 2.0)}),
    "adapters": (3, 264, [72, 40, 40], {"rank": 5}),
    "gated adapters": (9, 256, [208], {"rank": 16, "factors": BF16, "ending": ("silu", True)}),
    "float16": (2, 512, [96], {"second": "rms", "adds": True, "dtype": FP16}),
    "13 tokens": (13, 1032, [400, 40], {}),
    "32 tokens": (32, 520, [300, 300], {"ending": ("silu", True)}),
    "32 tokens of a small layer": (27, 264, [48], {"has_bias": True}),
    "64 tokens": (50, 264, [500], {}),
}


def projection(tokens, width, outputs, options):
    options = {"ending": (), "dtype": BF16, "first": None, "second": None, "adds": False} | options
    ending, first, second, adds = (options.pop(x) for x in ("ending", "first", "second", "adds"))
    dtype = options["dtype"]
    x, residual = (draw(tokens, 1, width, scale=3, dtype=dtype) + 1 for _ in range(2))
    before = residual if adds else None, norm(width, first, dtype), norm(width, second, dtype)
    layers = [layer(count, width, **options) for count in outputs]
    return x, layers, ending, before if first or second else None


@pytest.mark.parametrize("name", PROJECTIONS)
def test_projections(kernels, name):
    x, *rest = projection(*PROJECTIONS[name])
    if len(x) > products.heuristics.most_tokens(products.gpu_of(x.to(kernels)), True):
        pytest.skip("this GPU leaves so many tokens to the framework")
    check(products.project, kernels, x, *rest)


@pytest.mark.parametrize(
    ("tokens", "width", "outputs"), [(6, 520, 64), (20, 2056, 72), (32, 4104, 64)]
)
def test_a_split_product_and_its_norm(kernels, tokens, width, outputs):
    before = draw(tokens, 1, outputs), norm(outputs, "gemma"), norm(outputs, "rms")
    given = draw(tokens, 1, width), layer(outputs, width, True, 4), 0.5, before
    check(products.project_and_normalize, kernels, *given)


@pytest.mark.parametrize("width", [8, 1152, 8200])
def test_norms(kernels, width):
    before = draw(3, width), norm(width, "rms"), norm(width, "layer")
    check(rows.normalize, kernels, draw(3, width), before)


@pytest.mark.parametrize(("tokens", "width", "inner"), [(1, 264, 768), (3, 1024, 40)])
def test_experts(kernels, tokens, width, inner):
    gate_up, down = draw(9, 2 * inner, width, scale=width**-0.5), draw(9, width, inner, scale=0.1)
    ids = torch.rand(tokens, 9).topk(3).indices

    def mix(x, gate_up, down, shares):
        return experts.mix(x, gate_up, down, ids.to(x.device), shares, "silu")

    check(mix, kernels, draw(tokens, width), gate_up, down, torch.rand(tokens, 3))


@pytest.mark.parametrize(("count", "is_renormalized"), [(8, True), (70, False)])
def test_routing(kernels, count, is_renormalized):
    logits = torch.stack([torch.randperm(count) / 8 - 6 for _ in range(3)]).to(BF16)
    logits[1, 0] = -math.inf
    shares, ids = experts.route(logits.to(kernels), 8, is_renormalized)
    expected = logits.float().softmax(-1).topk(8)
    assert torch.equal(ids.cpu(), expected.indices)
    total = expected.values.sum(-1, keepdim=True) if is_renormalized else 1
    torch.testing.assert_close(shares.cpu(), expected.values / total)
    shares, ids = experts.route(torch.full_like(logits, math.nan).to(kernels), 8, is_renormalized)
    assert shares.isnan().all()
    assert ids[0].tolist() == [*range(8)]


ATTENTIONS = {
    # heads, key heads, width, keys in the head and in the tail, and options
    "a short text": (8, 2, 64, 21, 3, {}),
    "an empty tail": (4, 4, 64, 16, 0, {"rotation": None}),
    "split keys": (4, 1, 64, 1100, 37, {}),
    "many heads for a key": (20, 2, 32, 40, 17, {"rotation": (16, True, False)}),
    "norms": (4, 2, 128, 70, 5, {"norm": "gemma", "rotation": (128, True, True)}),
    "a window in the head": (2, 1, 256, 90, 9, {"window": 40, "rotation": (64, False, False)}),
    "a window in the tail": (2, 1, 72, 30, 40, {"window": 18, "rotation": (24, False, True)}),
    "a window of one": (2, 1, 64, 5, 2, {"window": 1}),
    "a cap and sinks": (8, 1, 64, 900, 2, {"softcap": 2.0, "sinks": True, "tables": torch.float32}),
    "float16": (4, 2, 64, 33, 1, {"dtype": FP16}),
}


def attending(q, k, v, cached, earlier, softmax, norms, rotation):
    (keys, values), in_tail = cached, softmax[0]
    cache, in_head = Cache(len(q), 2, q.shape[1], q.device), keys.shape[2] - in_tail
    cache.open(
        {1: (keys[:, :, :in_head], values[:, :, :in_head])}, in_tail + 2, q.dtype == torch.float32
    )
    tails = [part.tail for part in cache.layers[1]]
    is_formula = not launching.has_kernels(q)
    for tail, x in zip(tails, cached, strict=True):
        tail.fill_(0 if is_formula else math.nan)[:, :, :in_tail] = x[:, :, in_head:]
    if not is_formula:  # it must not read the padding
        for item, count in enumerate(earlier):
            for part in cache.layers[1]:
                part.head[item, :, : keys.shape[2] - count] = math.nan
    cache.in_tail.fill_(in_tail)
    cache.earlier.copy_(torch.tensor(earlier))
    options = 1, q.dtype, *softmax[1:]
    (y,) = attention.attend(cache, (q, k, v), options, norms, rotation)
    assert not cache.arrivals.any()
    return y, *(tail[:, :, in_tail] for tail in tails)


def heads(count, key_heads, width, in_head, in_tail, options):
    dtype, keys = options.get("dtype", BF16), in_head + in_tail
    joined = draw(2, count + 2 * key_heads, 1, width, dtype=dtype)
    cached = [draw(2, key_heads, keys, width, dtype=dtype) for _ in range(2)]
    sinks = draw(count, scale=3) + 4 if options.get("sinks") else None
    softmax = in_tail, options.get("window"), 0.2, options.get("softcap"), sinks
    if rotation := options.get("rotation", (width, False, True)):
        shape = 2, 1, 1, rotation[0] // (1 if rotation[2] else 2)
        rotation = (
            *(draw(*shape, dtype=options.get("tables", dtype)) for _ in range(2)),
            *rotation[1:],
        )
    norms = [norm(width, options.get("norm")) for _ in range(2)]
    q, k, v = joined.split([count, key_heads, key_heads], 1)
    return q, k, v, cached, [keys, in_tail + 3], softmax, norms, rotation


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(kernels, name):
    check(attending, kernels, *heads(*ATTENTIONS[name]))


def test_the_formula_of_attention_is_pytorchs():
    given = with_tensors(heads(4, 2, 16, 9, 2, {"window": 8, "rotation": None}), torch.Tensor.float)
    q, k, v, cached, earlier, *_ = given
    for item, y in enumerate(attending(*given)[0]):
        seen = min(8, earlier[item] + 1)
        every = (torch.cat(pair, 2)[item, :, -seen:] for pair in zip(cached, (k, v), strict=True))
        expected = functional.scaled_dot_product_attention(
            q[item], *every, scale=0.2, enable_gqa=True
        )
        torch.testing.assert_close(y, expected[:, 0])


@pytest.mark.long
def test_a_product_and_an_attention_in_the_emulator(emulate):
    check(products.project, "cpu", *projection(*PROJECTIONS["two norms"]))
    check(attending, "cpu", *heads(*ATTENTIONS["split keys"]))


@pytest.mark.parametrize(
    "capability",
    [
        *(pytest.param(x, marks=pytest.mark.long) for x in (86, 90)),
        *(pytest.param(x, marks=pytest.mark.slow) for x in (80, 89, 100, 120)),
    ],
)
def test_they_compile_without_spills(pretend, monkeypatch, capability):
    gpu, variants = next(x for x in cuda.MODELS.values() if x.capability == capability), []
    pretend(gpu)
    monkeypatch.setattr(launching, "run", lambda variant, *_: variants.append(variant))
    for name in ("a sum and a norm", "gated adapters"):
        products.project(*projection(*PROJECTIONS[name]))
    rows.normalize(draw(3, 4096), (None, None, norm(4096, "rms")))
    for name in ("a short text", "a window in the head"):
        attending(*heads(*ATTENTIONS[name]))
    assert len(variants) == 6
    for variant in variants:
        found = launching.kernel(variant).compile(gpu.architecture)
        assert not found["spill_bytes"], variant
        dynamic = dict(variant.constants).get("SHARED_BYTES", 0)
        assert found["shared_bytes"] + dynamic <= gpu.block_shared_bytes
