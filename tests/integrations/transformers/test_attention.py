"""Attention and its masks against stock, at padded positions too."""

import copy
import importlib
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn import functional

import ridgeline as rl
from ridgeline.blocks import host
from ridgeline.integrations.attention import meaning_of
from tests.support.attending import FAMILIES, compare, model_of, padded, trained
from tests.support.twins import (
    DTYPES,
    SIZES,
    check_alike,
    gradients,
    run,
    untouched,
)

LENGTH = 20
SPANS = {
    "right": [(0, 20), (0, 14), (0, 17)],
    "left": [(0, 20), (5, 20), (1, 20)],
    "both": [(3, 7), (0, 20), (0, 0)],
}


def batch_of(device, kind):
    given = padded(device, SPANS.get(kind, [(0, LENGTH)] * 3), LENGTH)
    if kind == "hardly padded":
        given = padded(device, [(0, 100), (0, 90), (0, 100)], 100)
    if kind == "holes":
        given["attention_mask"][1, 5] = 0
    if kind in ("plain", "packed"):
        del given["attention_mask"]
    if kind == "packed":
        periods = torch.tensor([[11], [LENGTH], [3]])
        given["position_ids"] = (torch.arange(LENGTH) % periods).to(device)
    return given


def training_on(given):
    return lambda model, kernelize: trained(kernelize(model), given)


def cases(quick, *lists):
    every = [(x, y) for x in lists[0] for y in lists[1]]
    return [x if x in quick else pytest.param(*x, marks=pytest.mark.long) for x in every]


QUICK = [("llama", "left"), ("gemma3", "packed"), ("gemma2 eager", "right"), ("gpt_oss", "both")]


@pytest.mark.parametrize(("name", "kind"), cases(QUICK, FAMILIES, ["plain", "packed", *SPANS]))
def test_training(device, name, kind, calls):
    compare(training_on(batch_of(device, kind)), model_of(device, name))
    if "eager" in name and kind in ("left", "both"):  # it spreads a blind query over all keys
        assert not calls
    elif kind == "plain" and name in ("llama", "gemma3"):  # PyTorch may be as fast with no mask
        assert len(calls) >= (name == "gemma3")
        assert not calls.matrices
    else:
        assert (len(calls), calls.matrices) == (2, 0)


@pytest.mark.skipif(not transformers.Gemma2Model._supports_sdpa, reason="this release refuses it")
def test_sdpa_ignores_a_soft_cap(device, calls):
    model = model_of(device, "gemma2", attn_logit_softcapping=0.5)
    compare(training_on(batch_of(device, "right")), model)
    assert [options["softcap"] for _, options in calls] == [None, None]


@pytest.mark.parametrize("cause", ["holes", "4-D mask", "dropout", "own function"])
def test_what_has_no_ranges_goes_to_the_models_function(device, cause, calls, monkeypatch):
    given, seen = batch_of(device, "holes" if cause == "holes" else "right"), []
    if cause == "4-D mask":
        given["attention_mask"] = (torch.rand(3, 1, LENGTH, LENGTH) < 0.7).to(device)
    stock = transformers.AttentionInterface()["sdpa"]

    def own(module, q, k, v, mask, **options):
        seen.append(mask.clone())
        return stock(module, q, k, v, mask, **options)

    def scenario(model, kernelize):
        kernelize(model)
        with monkeypatch.context() as patch:
            if cause == "own function":
                patch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", own)
            return trained(model, given)

    model = model_of(device, attention_dropout=0.2 * (cause == "dropout")).to(DTYPES[device])
    if cause == "dropout" and device == "cuda":  # float32 would drop other weights
        losses = [run(scenario, model, x)["loss"] for x in (rl.kernelize, untouched)]
        torch.testing.assert_close(*losses, rtol=2e-3, atol=0)
    else:
        compare(scenario, model)
    assert not calls
    assert bool(seen) == (cause == "own function")
    assert all(torch.equal(mask, seen[0]) for mask in seen)


def hide_a_key(module, args, kwargs):
    kwargs["attention_mask"][..., 2] = torch.finfo(kwargs["attention_mask"].dtype).min


def test_a_mask_that_is_written_to_loses_its_ranges(device, calls):
    model = model_of(device, "llama eager")
    model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    compare(training_on(batch_of(device, "right")), model)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("gemma2 eager", marks=pytest.mark.long)])
@pytest.mark.parametrize("is_asked", [False, True])
def test_the_weights_are_there_and_take_a_gradient(device, name, is_asked, calls):
    def scenario(model, kernelize):
        kept, layer = [], kernelize(model).model.layers[1].self_attn
        layer.register_forward_hook(lambda _, __, output: kept.append(output[1]))
        output = model(**batch_of(device, "right"), output_attentions=is_asked)
        weights = output.attentions[1] if is_asked else kept[0]
        (output.loss + weights.square().sum()).backward()
        return {"weights": weights.detach(), **gradients(model)}

    compare(scenario, model_of(device, name))
    assert len(calls) == (0 if is_asked else 2)


def weights_kept_by_a_hook(model):
    kept = []
    model.model.layers[0].self_attn.register_forward_hook(lambda _, __, y: kept.append(y[1]))
    return kept


@pytest.mark.parametrize("written", ["cache", "mask"])
def test_weights_that_are_read_later_are_those_of_the_forward(device, written, calls):
    def scenario(model, kernelize):
        kept, given = weights_kept_by_a_hook(kernelize(model)), batch_of(device, "right")
        cache = transformers.StaticCache(model.config, 2 * LENGTH)
        if written == "mask":
            model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
        with torch.no_grad():
            model(**given | {"past_key_values": cache if written == "cache" else None})
        cache.reset()
        return {"weights": kept[0].detach()}

    compare(scenario, model_of(device, "llama eager"))
    assert calls


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt_oss", marks=pytest.mark.long)])
@pytest.mark.parametrize("is_asked", [False, True])
def test_the_weights_have_stocks_dtype_under_autocast(device, name, is_asked, calls):
    def scenario(model, kernelize):
        kept = weights_kept_by_a_hook(kernelize(model))
        for implementation in (model.config._attn_implementation, "eager"):
            model.set_attn_implementation(implementation)
            with torch.autocast(device, torch.bfloat16):
                model(**batch_of(device, "right"), output_attentions=is_asked)
        return kept[-1].detach()

    ours, stock = (run(scenario, model_of(device, name), x) for x in (rl.kernelize, untouched))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("name", "cache"),
    cases([("gemma3", "dynamic"), ("gemma3", "static")], FAMILIES, ["dynamic", "static"]),
)
@pytest.mark.parametrize("kind", ["left", pytest.param("plain", marks=pytest.mark.long)])
def test_caches(device, name, cache, kind, calls):
    given = batch_of(device, kind)

    def scenario(model, kernelize):
        kernelize(model.eval())
        held, logits = transformers.DynamicCache(config=model.config), []
        if cache == "static":
            held = transformers.StaticCache(config=model.config, max_cache_len=LENGTH + 4)
        for start, end in [(0, 6), (6, 7), (7, 12), (12, 13), (13, 14)]:
            mask = given["attention_mask"][:, :end] if kind == "left" else None
            with torch.inference_mode():
                output = model(given["input_ids"][:, start:end], mask, None, held)
            logits.append(output.logits)
        return {"logits": torch.cat(logits, 1)}

    compare(scenario, model_of(device, name))
    assert len(calls) >= (8 if kind == "left" else 2)
    assert not calls.matrices or ("eager" in name and kind == "left")


@pytest.mark.parametrize(
    "family", ["bert", *(pytest.param(x, marks=pytest.mark.long) for x in ("modernbert", "bart"))]
)
def test_encoders_and_cross_attention(device, family, calls):
    hidden, given = SIZES[device]["hidden_size"], batch_of(device, "right")
    settings = {"vocab_size": SIZES[device]["vocab_size"], "pad_token_id": 0}
    if family == "bart":
        sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
        settings |= {f"{side}_{x}": n for side in ("encoder", "decoder") for x, n in sizes.items()}
        settings |= {"d_model": hidden, "dropout": 0.0, "init_std": hidden**-0.5}
        given["labels"] = given["labels"][:, :9].contiguous()
        given["decoder_attention_mask"] = torch.ones_like(given["labels"])
    else:
        settings |= {"hidden_size": hidden, "intermediate_size": 128, "local_attention": 6}
        settings |= {"num_hidden_layers": 2, "num_attention_heads": 4}
        settings |= {"initializer_range": hidden**-0.5}
        del given["use_cache"]
    auto = transformers.AutoModelForSeq2SeqLM
    auto = auto if family == "bart" else transformers.AutoModelForMaskedLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings))

    def scenario(model, kernelize):
        found = trained(kernelize(model), given)
        return {
            name: x for name, x in found.items() if not name.endswith(("y.bias", "k_proj.bias"))
        }

    compare(scenario, model.to(device).eval())
    assert len([x for _, x in calls if x["key_end"] is not None and not x["causal"]]) == 2


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("gpt2", marks=pytest.mark.long)])
def test_checkpointing(device, name, is_reentrant, calls):
    def scenario(model, kernelize):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return trained(kernelize(model), batch_of(device, "left"))

    compare(scenario, model_of(device, name))
    assert (len(calls), calls.matrices) == (4, 0)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "gemma2 eager"])
def test_autocast(device, name, calls):
    def scenario(model, kernelize, is_on=True):
        with torch.autocast(device, torch.bfloat16, enabled=is_on):
            loss = kernelize(model)(**batch_of(device, "right")).loss
        loss.backward()
        return gradients(model)

    model = model_of(device, name)
    exact = scenario(copy.deepcopy(model), untouched, False)
    check_alike(run(scenario, model, rl.kernelize), run(scenario, model, untouched), exact)
    assert len(calls) == 2


@pytest.mark.long
def test_second_derivatives(device, calls):
    def scenario(model, kernelize):
        loss = kernelize(model)(**batch_of(device, "right")).loss
        first = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        sum(x.square().sum() for x in first).backward()
        return gradients(model)

    compare(scenario, model_of(device, "gemma2 eager"))
    assert len(calls) == 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("gemma3", "model"),
        ("mistral", "layers"),
        ("gemma2 eager", "written mask"),
        pytest.param("llama eager", "written between graphs", marks=pytest.mark.slow),
    ],
)
def test_compiled(device, name, part, compiled, monkeypatch):
    monkeypatch.setattr("ridgeline.recipes.attention.is_faster", lambda *_: True)
    given = batch_of(device, "right" if part == "layers" else "plain")

    def scenario(model, kernelize):
        if "written" in part:
            hook = torch.compiler.disable(hide_a_key) if "between" in part else hide_a_key
            model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
        if kernelize(model) and kernelize is untouched:
            return trained(model, given)
        for layer in model.model.layers if part == "layers" else [model]:
            layer.compile(fullgraph="between" not in part, backend="aot_eager")
        return trained(model, given)

    compare(scenario, model_of(device, name))


@pytest.mark.parametrize("kind", ["plain", "packed", "right", "hardly padded"])
def test_a_forward_reads_its_inputs_at_most_once(device, kind, monkeypatch):
    model, given = (
        rl.kernelize(model_of(device, "gemma3").to(DTYPES[device])),
        batch_of(device, kind),
    )
    model(**given)
    waits, wait = [], host._wait_for
    monkeypatch.setattr(host, "_wait_for", lambda x: (waits.append(x), wait(x)))
    model(**given)
    assert len(waits) == (kind != "plain")


@pytest.mark.gpu
def test_a_graph_captures_a_windowed_model(calls):
    model = rl.kernelize(model_of("cuda", "gemma3").bfloat16().eval())
    tokens, graph = batch_of("cuda", "plain")["input_ids"], torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = model(tokens.flip(0), use_cache=False).logits
        with torch.cuda.graph(graph):
            found = model(tokens, use_cache=False).logits
        tokens.copy_(tokens.flip(0))
        graph.replay()
    assert not calls.matrices
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_nothing_else_shows_a_trace(calls):
    model, given = model_of("cpu", "mistral"), batch_of("cpu", "right")
    sharing, before = type(model)(model.config), copy.deepcopy(vars(model.config))
    rl.kernelize(model)(**given)
    sharing(**given)
    assert (len(calls), vars(model.config)) == (2, before)
    pickle.loads(pickle.dumps(model))(**given)
    assert (len(calls), calls.matrices) == (4, 0)
    rl.restore(model)(**given)
    rl.kernelize(model, exclude="Attention")(**given)
    assert len(calls) == 4
    assert "forward" not in vars(model.model)


@pytest.mark.slow
def test_each_eager_function_that_is_taken_computes_attention():
    q, k, v = torch.randn(3, 2, 2, 9, 16)
    module = SimpleNamespace(num_key_value_groups=1, training=True, sinks=torch.randn(2))
    mask, taken = torch.full((9, 9), -1e30).triu(1).expand(2, 1, 9, 9), 0
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if "def eager_attention_forward" not in path.read_text(encoding="utf-8"):
            continue
        try:
            code = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        except ImportError:
            continue
        function = getattr(code, "eager_attention_forward", None)
        if meaning := function and meaning_of(function):
            options = {"softcap": 2.0} if meaning.has_softcap else {}
            theirs = function(module, q, k, v, mask, scaling=0.4, **options)[0]
            options |= {"sinks": module.sinks} if meaning.has_sinks else {}
            heads = (x.transpose(1, 2) for x in (q, k, v))
            ours = rl.attention(*heads, causal=True, scale=0.4, **options)
            torch.testing.assert_close(ours, theirs, msg=path.stem)
            taken += 1
    assert taken > 200


class Own(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.q, self.kv, self.options = torch.nn.Linear(64, 256), torch.nn.Linear(64, 256), options

    def forward(self, x, context):
        q = self.q(x).unflatten(-1, (4, 64)).transpose(1, 2)
        k, v = self.kv(context).unflatten(-1, (4, 64)).transpose(1, 2).chunk(2, 1)
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **self.options)


@pytest.mark.parametrize(
    ("keys", "options", "is_ours"),
    [
        (10, {"is_causal": True}, True),
        (15, {"is_causal": True, "scale": 0.3}, True),
        (15, {"is_causal": False}, True),
        (6, {"is_causal": True}, False),
    ],
)
@pytest.mark.parametrize("is_faster", [False, True])
def test_a_module_that_calls_pytorchs_attention(
    device, keys, options, is_ours, is_faster, calls, monkeypatch
):
    monkeypatch.setattr("ridgeline.recipes.attention.is_faster", lambda *_: is_faster)
    x, context = torch.randn(2, 10, 64), torch.randn(2, keys, 64)

    def scenario(model, kernelize):
        y = kernelize(model)(*(t.bfloat16().to(model.q.weight) for t in (x, context)))
        y.square().sum().backward()
        return {"y": y, "q": model.q.weight.grad, "kv": model.kv.weight.grad}

    model = Own(**options).to(device)
    model.device = torch.device(device)
    compare(scenario, model)
    assert len(calls) == (is_ours and is_faster)


def test_a_softmax_that_is_replaced_after_kernelize(monkeypatch):
    def scenario(model, kernelize):
        kernelize(model)
        with monkeypatch.context() as patch:
            patch.setattr("torch.nn.functional.softmax", lambda x, **_: x.sigmoid())
            return trained(model, batch_of("cpu", "right"))

    compare(scenario, model_of("cpu", "llama eager"))
