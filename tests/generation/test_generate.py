"""`generate` of a kernelized model, beside that of its stock twin."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import transformers
from torch import nn

import ridgeline as rl
from ridgeline.accuracy import check_no_worse
from ridgeline.generation import choosing, entry, loop, text, tracing
from ridgeline.integrations.generation import cache_name
from tests.integrations.transformers.test_experts import FAMILIES as MIXTURES
from tests.support.twins import tiny

GREEDY = {"do_sample": False, "max_new_tokens": 9}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
EXPERTS = {
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 8},
    **{x: MIXTURES[x] for x in ("qwen2_moe", "olmoe", "granitemoe", "glm4_moe", "deepseek_v3")},
}


@cache
def _made(family):
    stock = tiny("cpu", family, **EXPERTS.get(family, {})).eval()
    return stock, rl.kernelize(copy.deepcopy(stock))


def twins(device="cpu", family="llama", dtype=torch.float32):
    return [copy.deepcopy(model).to(device, dtype) for model in _made(family)]


def prompts(device="cpu", rows=3, length=7, padding=3):
    tokens = torch.randint(1, 131, (rows, length), generator=torch.Generator().manual_seed(length))
    tokens[0, :padding] = 0
    return {"input_ids": tokens.to(device), "attention_mask": (tokens != 0).long().to(device)}


def outcome(model):
    (found,) = (x for x in rl.kernel_report(model) if x.path.endswith("generate"))
    assert found.swapped == found.reason.startswith("the fast loop")
    return found.reason


def check_same(ours, stock):
    if isinstance(stock, torch.Tensor):
        assert torch.equal(ours, stock)
        assert ours.is_contiguous() or not stock.is_contiguous()
        return
    assert (type(ours), ours.keys()) == (type(stock), stock.keys())
    check_same(ours.sequences, stock.sequences)
    for name in {"logits", "scores"} & stock.keys():
        torch.testing.assert_close(ours[name], stock[name], rtol=1e-4, atol=1e-4)
    if (name := cache_name()) in stock:
        check_caches(ours[name], stock[name])


def check_caches(ours, stock):
    assert type(ours) is type(stock)
    for own, theirs in zip(ours.layers, stock.layers, strict=True):
        assert own.get_seq_length() == theirs.get_seq_length()
        # What a padded position holds is no one's concern, and it comes first.
        for name in ("keys", "values"):
            pair = [getattr(x, name) for x in (own, theirs)]
            assert pair[0].shape == pair[1].shape
            torch.testing.assert_close(*(x[:, :, 3:] for x in pair), rtol=1e-4, atol=1e-4)


def both(stock, ours, expected="the fast loop", **options):
    options = prompts(ours.device) | GREEDY | options
    theirs = stock.generate(**options)
    check_same(ours.generate(**options), theirs)
    assert expected in outcome(ours)
    return theirs


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """A CPU then runs ahead too, and short texts fill several tails."""
    monkeypatch.setitem(text.MOST_AHEAD, "cpu", 3)
    for module in (loop, choosing):
        monkeypatch.setattr(module, "LONGEST_TAIL", 5)


FAMILIES = [
    "llama",
    *(
        pytest.param(x, marks=pytest.mark.long)
        for x in ("gemma2", "gemma3_text", "gpt2", "deepseek_v3")
    ),
    *(
        pytest.param(x, marks=pytest.mark.slow)
        for x in """cohere glm4 gpt_neox gpt_oss granite mistral mixtral olmo2 opt phi phi3 qwen2
        qwen3 qwen3_moe smollm3 stablelm starcoder2 glm4_moe granitemoe olmoe qwen2_moe""".split()  # noqa: SIM905
    ),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_logits_and_the_cache_are_stocks(device, family):
    stock, ours = twins(device, family)
    for given in ({}, prompts(device, 1, 11, 0), {}):
        both(stock, ours, **given, **EVERYTHING, max_new_tokens=13)


def test_a_layer_takes_five_steps():
    ours = twins()[1]
    ours.generate(**prompts(rows=1), **GREEDY)
    ((_, step),) = entry._state_of(ours).idle
    assert (step.operations.count("project"), step.operations.count("attend")) == (2 * 4 + 1, 2)
    assert not {"linear", "normalize", "add", "rotary"} & {*step.operations}


@pytest.mark.long
@pytest.mark.parametrize("family", ["mixtral", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_experts_take_three_more(family):
    stock, ours = twins("cpu", family)
    both(stock, ours, **EVERYTHING)
    ((_, step),) = entry._state_of(ours).idle
    assert (step.operations.count("route"), step.operations.count("mix")) == (2, 2)
    assert not {"moe", "topk", "softmax"} & {*step.operations}


def test_layers_that_share_a_weight_keep_their_own_inputs():
    models = twins()
    for model in models:
        first, second = model.model.layers
        second.mlp.down_proj.weight = first.mlp.down_proj.weight
    both(*models, **EVERYTHING)


def forced_logits(model, sequences, given):
    """Of each new token's step, one token at a time as in `generate`."""
    chosen = iter(sequences[:, given["input_ids"].shape[1] :].T)

    def force(_, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, next(chosen)[:, None], 0)

    count = sequences.shape[1] - given["input_ids"].shape[1]
    output = model.generate(**given, **EVERYTHING, max_new_tokens=count, logits_processor=[force])
    return torch.stack(output.logits)


def check_each_step(stock, ours, given):
    output = ours.generate(**given, **GREEDY, **EVERYTHING)
    assert "the fast loop" in outcome(ours)
    assert ("one CUDA graph" in outcome(ours)) == given["input_ids"].is_cuda
    assert torch.equal(ours.generate(**given, **GREEDY), output.sequences)
    theirs = forced_logits(stock, output.sequences, given)
    exact = forced_logits(copy.deepcopy(stock).float(), output.sequences, given)
    for step in zip(output.logits, theirs, exact, strict=True):
        check_no_worse(*step, "a step's logits")


@pytest.mark.parametrize("rows", [1, 3, 12, 40, 70])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_each_step_in_16_bits(kernels, family, rows):
    dtype = torch.float16 if rows == 3 else torch.bfloat16
    check_each_step(*twins(kernels, family, dtype), prompts(kernels, rows, padding=3 * (rows > 1)))


@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_neox", "gpt_oss", "olmo2", "phi3", "qwen2", "qwen3"]
)
def test_other_families_in_16_bits(kernels, family):
    check_each_step(*twins(kernels, family, torch.bfloat16), prompts(kernels))


def latent_twins(device="cpu", dtype=torch.float32):
    options = MIXTURES["deepseek_v3"] | {"first_k_dense_replace": 2}
    stock = tiny("cpu", "deepseek_v3", **options).eval().to(device, dtype)
    return stock, rl.kernelize(copy.deepcopy(stock))


@pytest.mark.gpu
def test_latent_attention_in_16_bits():
    check_each_step(*latent_twins("cuda", torch.bfloat16), prompts("cuda"))


@pytest.mark.long
@pytest.mark.parametrize("change", ["other values", "a factor", "a bias", "the length"])
def test_another_expansion_of_the_latents_keeps_the_stock_loop(monkeypatch, change):
    kind = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention
    real = kind.expand_kv

    def expand(self, latents, shared):
        if change == "the length":
            self.scaling = 1 / latents.shape[2]
        keys, values = real(self, latents * 2 if change == "a factor" else latents, shared)
        return keys, keys[..., :16] if change == "other values" else values

    monkeypatch.setattr(kind, "expand_kv", expand)
    monkeypatch.setattr(tracing, "stranger_in", lambda *_: None)
    models = latent_twins()
    for model in models if change == "a bias" else ():
        model.model.layers[1].self_attn.kv_b_proj.bias = nn.Parameter(torch.arange(96.0) / 96)
    both(*models, "the stock loop", **EVERYTHING)


@pytest.mark.long
def test_a_model_with_a_vision_tower(device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    text = _made("gemma3_text")[0].config.to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=130
    )
    stock = transformers.Gemma3ForConditionalGeneration(config).eval().to(device)
    given = prompts(device)
    tokens = given["input_ids"].clamp_(max=129)
    tokens[1, 1:5] = 130
    image = {"token_type_ids": (tokens == 130).long(), "pixel_values": torch.randn(1, 3, 16, 16)}
    image = {name: x.to(device) for name, x in image.items()}
    both(stock, rl.kernelize(copy.deepcopy(stock)), **given, **image, **EVERYTHING)


@pytest.mark.gpu
def test_experts_in_16_bits():
    """Each token takes all experts, so that its choice cannot depend on rounding."""
    options = {"num_hidden_layers": 1, "num_experts": 8, "num_experts_per_tok": 8}
    stock = tiny("cpu", "qwen3_moe", moe_intermediate_size=40, **options).eval().cuda().bfloat16()
    ours = rl.kernelize(copy.deepcopy(stock))
    check_each_step(stock, ours, prompts("cuda", 1, padding=0))
    ((_, step),) = entry._state_of(ours).idle
    assert {"route", "mix"} <= {*step.operations}


def ends_of(stock, device):
    """End tokens at which the rows stop one after the other, short of the limit."""
    new = stock.generate(**prompts(device), **GREEDY)[:, 7:].tolist()
    return [new[0][1], new[1][3], new[2][6]]


@pytest.mark.parametrize("outputs", [{}, EVERYTHING])
def test_rows_end_and_are_padded(device, outputs):
    stock, ours = twins(device)
    ends = ends_of(stock, device)
    for options in ({}, {"min_new_tokens": 4}, {"min_length": 9}, {"max_new_tokens": 10**6}):
        if "max_new_tokens" in options or not options:
            found = both(stock, ours, eos_token_id=ends, **options, **outputs)
            assert getattr(found, "sequences", found).shape[1] <= 14
        else:
            both(stock, ours, eos_token_id=ends, **options, **outputs)
    first = stock.generate(**prompts(device), **GREEDY)[:, 7].tolist()
    both(stock, ours, eos_token_id=first, **outputs)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repetition_penalty": 1.7, "suppress_tokens": [5, 6], **EVERYTHING}, "the fast loop"),
        ({"forced_eos_token_id": 9, "max_new_tokens": None, "max_length": 10}, "the fast loop"),
        ({"do_sample": True, "top_k": 1, "num_return_sequences": 2}, "the fast loop"),
        ({"cache_implementation": "static", "disable_compile": True}, "the fast loop"),
        ({"attention_mask": None}, "the fast loop"),
        ({"no_repeat_ngram_size": 1, **EVERYTHING}, "each token waits for the host"),
        ({"max_time": 1000.0}, "each token waits for the host"),
        ({"logits_processor": [lambda _, x: x.double() + 1e9]}, "the fast loop"),
        ({"logits_processor": [lambda _, x: x.argsort().argsort()]}, "the fast loop"),
        ({"do_sample": True, "top_k": 10**30, "top_p": 0.0}, "the fast loop"),
        ({"num_beams": 2}, "beams"),
        ({"use_cache": False}, "there is no cache"),
        ({"max_new_tokens": 1}, "one new token"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "`output_hidden_states`"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1]] * 3)}, "not all on the left"),
        ({"position_ids": torch.arange(7)[None] / 4, **EVERYTHING}, "not integers"),
    ],
    ids=lambda x: ",".join(x) if isinstance(x, dict) else "",
)
def test_options(device, options, expected):
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    both(*twins(device), expected, **options)


@pytest.mark.parametrize("limit", [10.5, int(1e30), float("inf")])
def test_a_limit_need_not_be_a_size(limit):
    stock, ours = twins()
    both(stock, ours, eos_token_id=ends_of(stock, "cpu"), max_new_tokens=None, max_length=limit)


@pytest.mark.parametrize(("rows", "expected"), [(1, "the fast loop"), (2, "the pad token")])
def test_a_pad_token_that_stock_never_looks_up(rows, expected):
    stock, ours = twins()
    given = {name: x.repeat(rows, 1) for name, x in prompts(rows=1).items()}
    end = stock.generate(**given, **GREEDY)[0, 8].item()
    both(stock, ours, expected, **given, eos_token_id=end, pad_token_id=50256)


def test_a_static_cache_brings_the_configs_window():
    static = {"cache_implementation": "static", "disable_compile": True}
    models = twins()
    for model in models:
        model.config.sliding_window = 4  # which Llama's own mask knows nothing of, as Moshi's
    both(*models, "other windows", **static)


def test_a_prompt_of_embeddings_and_positions_of_its_own(device):
    stock, ours = twins(device)
    embeds = stock.get_input_embeddings()(prompts(device)["input_ids"]).detach()
    both(stock, ours, input_ids=None, inputs_embeds=embeds)
    both(stock, ours, position_ids=3 * torch.arange(7, device=device)[None], **EVERYTHING)


def test_a_conversation_goes_on_from_the_users_cache(device):
    found = []
    for model in twins(device):
        cache, tokens = transformers.DynamicCache(), prompts(device, padding=0)["input_ids"]
        for _ in range(2):
            mask = torch.ones_like(tokens)
            tokens = model.generate(tokens, attention_mask=mask, **{cache_name(): cache}, **GREEDY)
            tokens = torch.cat([tokens, tokens[:, :2]], 1)
        found.append((tokens, cache))
    assert "the fast loop" in outcome(model)
    check_same(found[1][0], found[0][0])
    check_caches(found[1][1], found[0][1])


class Streamer(list):
    def put(self, tokens):
        assert tokens.is_cpu
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_streamers_processors_and_criteria_see_what_they_would(device):
    models = twins(device)
    ends, logs = ends_of(models[0], device), []
    for model in models:
        log = Streamer()

        def process(tokens, scores, log=log):
            log.append(("process", tokens.view(-1).tolist(), scores.dtype))
            return scores.roll(1, -1)

        def stop(tokens, scores, log=log):
            log.append(("stop", tokens.tolist(), scores))
            return torch.arange(3, device=device) + 9 < tokens.shape[1]

        for options in ({}, {}, {"logits_processor": [process], "stopping_criteria": [stop]}):
            given = prompts(device) | GREEDY | options
            log.append(model.generate(**given, eos_token_id=ends, streamer=log).tolist())
        logs.append(log)
    assert logs[0] == logs[1]
    assert "each token waits" in outcome(model)


def test_stop_strings():
    tokenizers = pytest.importorskip("tokenizers")
    words = [*"abcdef", *(f"<{n}>" for n in range(6, 131))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(words)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    stock, ours = twins()
    options = {
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=core),
        "stop_strings": [words[x] for x in ends_of(stock, "cpu")],
    }
    assert both(stock, ours, "each token waits", **options).shape[1] <= 14


def test_processors_and_criteria_may_edit_the_text():
    def process(tokens, scores):
        tokens[:, 8:9] = 4
        return scores

    def stop(tokens, _):
        tokens[:, -1] //= 2
        return False

    both(*twins(), logits_processor=[process], stopping_criteria=[stop], **EVERYTHING)


def test_a_seed_repeats_a_sample_on_each_path(device):
    ours = twins(device)[1]

    def sampled(seed, **more):
        torch.manual_seed(seed)
        filters = {"do_sample": True, "temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
        return ours.generate(**prompts(device), **filters, max_new_tokens=9, **more)

    first = sampled(1)
    assert torch.equal(first, sampled(1))
    assert not torch.equal(first, sampled(2))
    output = sampled(1, **EVERYTHING)
    assert torch.equal(first, output.sequences)
    assert torch.stack(output.scores, 1).gather(2, first[:, 7:, None]).isfinite().all()
    ours.model.layers[0].self_attn.scaling *= 3  # the call starts on the old step, and again
    assert torch.equal(sampled(1), sampled(1))


def halve_the_norms(model):
    model.model.norm.weight.data[::2] *= 0.1


def load_other_weights(model):
    flipped = {name: x.flip(0) for name, x in model.state_dict().items()}
    model.load_state_dict(flipped, assign=True)


CHANGES = {
    "a write": (halve_the_norms, "the fast loop"),
    "new tensors": (load_other_weights, "the fast loop"),
    "a move": (lambda model: model.half().float(), "the fast loop"),
    "a setting": (
        lambda model: setattr(model.model.norm, "variance_epsilon", 9.0),
        "the fast loop",
    ),
    "fewer layers": (lambda model: model.model.layers.pop(1), "loop"),
    "no first layer": (lambda model: model.model.layers.pop(0), "a layer that does not run"),
    "an activation": (
        lambda model: setattr(model.model.layers[1].mlp, "act_fn", nn.Tanh()),
        "the fast loop",
    ),
    "a hook": (
        lambda model: model.model.layers[1].register_forward_hook(lambda _, __, y: y.flip(-1)),
        "model.layers.1 has hooks",
    ),
}


@pytest.mark.filterwarnings("ignore::ridgeline.RidgelineWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_is_seen(device, name):
    if (name, device) == ("no first layer", "cuda"):
        pytest.skip("PyTorch's own attention refuses that model's mask on a GPU")
    models, (change, expected) = twins(device), CHANGES[name]
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    before = both(*models, **outputs)
    for model in models:
        change(model)
    ours, stock = (model.generate(**prompts(device), **GREEDY, **outputs) for model in models[::-1])
    assert not torch.equal(stock.logits[-1], before.logits[-1])
    torch.testing.assert_close(ours.logits, stock.logits, rtol=1e-4, atol=1e-4)
    assert expected in outcome(models[1])


def grow_the_vocabulary(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(400, mean_resizing=False)
    model.lm_head.weight.data[:131] = 0


def train_with_checkpoints(model):
    model.train().gradient_checkpointing_enable()


@pytest.mark.parametrize(
    "change",
    [
        grow_the_vocabulary,
        train_with_checkpoints,
        lambda model: setattr(model.config, "num_hidden_layers", 1),
    ],
)
def test_an_old_step_does_not_run_on_what_it_cannot_read(device, change):
    models = twins(device)
    both(*models)
    kept = [*models[1].parameters()]  # as an optimizer does
    for model in models:
        change(model)
    both(*models, "loop")
    del kept


def test_a_seed_repeats_dropout_from_the_first_call_on(device):
    ours = rl.kernelize(tiny("cpu", "phi3", resid_pdrop=0.5).to(device).train())

    def text(seed):
        torch.manual_seed(seed)
        return ours.generate(**prompts(device), **GREEDY).tolist()

    assert text(1) == text(1) == text(1) != text(2)
    assert "the fast loop" in outcome(ours)


def test_methods_of_the_users_run_for_each_token():
    models = twins()
    for model in models:

        def prepare(tokens, model=model, **kwargs):
            found = type(model).prepare_inputs_for_generation(model, tokens, **kwargs)
            return found | {"position_ids": found["position_ids"] * (tokens.shape[1] % 3)}

        model.prepare_inputs_for_generation = prepare
    both(*models, "its own `prepare_inputs_for_generation`", **EVERYTHING)


def test_the_user_may_decide_when_the_loop_ends():
    models = twins()
    for model in models:
        answers = iter([True, True, True, False])
        model._has_unfinished_sequences = lambda *_, answers=answers, **__: next(answers)
    both(*models, "its own `_has_unfinished_sequences`")


def test_a_loop_of_the_users_gets_the_model_itself():
    ours = twins()[1]
    assert ours.generate(**prompts(), **GREEDY, custom_generate=lambda x, *_, **__: x) is ours
    assert "`custom_generate`" in outcome(ours)
    with pytest.raises(ValueError, match="not used by the model"):
        ours.generate(**prompts(), unheard_of=1)
    assert "beams" not in outcome(ours)


def test_a_generate_that_only_calls_a_parts_is_not_said_to_have_beams(monkeypatch):
    ours = twins()[1]
    monkeypatch.setattr(type(ours), "generate", lambda *_: None)
    ours.generate()
    assert "its own `generate`" in outcome(ours)


class Counting(nn.Module):
    """Its result depends on how often it has run."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.filterwarnings("ignore::ridgeline.RidgelineWarning")
def test_code_with_a_state_of_its_own_runs_for_each_token():
    models = twins()
    for model in models:
        model.model.layers[0].mlp.act_fn = Counting()
    both(*models, "runs code that kernelize has not recognised")


@pytest.mark.filterwarnings("ignore::ridgeline.RidgelineWarning")
def test_a_class_that_has_got_another_forward_is_not_recognised(monkeypatch):
    models = twins()
    kind = type(models[0].model.layers[0].mlp)
    monkeypatch.setattr(kind, "calls", 0, raising=False)
    monkeypatch.setattr(kind, "forward", Counting.forward)
    both(*models, "runs code that kernelize has not recognised")


class OwnMLP(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class LoggingMLP(OwnMLP):
    def forward(self, x):
        self.log.append(y := super().forward(x))
        return y


@pytest.mark.parametrize(("kind", "expected"), [(OwnMLP, "the fast loop"), (LoggingMLP, "a state")])
def test_a_recognised_layer_of_the_users(kind, expected):
    stock = twins()[0]
    (mlp := stock.model.layers[0].mlp).__class__, mlp.log = kind, []
    ours = rl.kernelize(copy.deepcopy(stock))
    (log := ours.model.layers[0].mlp.log).clear()
    both(stock, ours, expected)
    assert len(log) == len(mlp.log)


@pytest.mark.filterwarnings("ignore::ridgeline.RidgelineWarning")
def test_a_function_of_the_users_runs_for_each_token():
    models, streamer = twins(), Streamer()

    def fading(x):
        return x * 0.5 ** len(streamer)

    for model in models:
        del model.model.layers[0].mlp.act_fn
        model.model.layers[0].mlp.act_fn = fading
    found = []
    for model in models:
        streamer.clear()
        found.append(model.generate(**prompts(), **GREEDY, **EVERYTHING, streamer=streamer))
    check_same(*found[::-1])
    assert "fading`, which kernelize has not recognised" in outcome(models[1])


@pytest.mark.filterwarnings("ignore::ridgeline.RidgelineWarning")
def test_an_attention_function_of_the_users_sees_no_trace(monkeypatch):
    functions, calls = transformers.AttentionInterface._global_mapping, []
    sdpa = functions["sdpa"]
    monkeypatch.setitem(functions, "own", lambda *x, **y: calls.append(x[0]) or sdpa(*x, **y))
    models = twins()
    for model in models:
        model.set_attn_implementation("own")
    both(*models, "attention function is `own`")
    assert len(calls) == 2 * 2 * GREEDY["max_new_tokens"]


@pytest.mark.filterwarnings("ignore::ridgeline.RidgelineWarning", "ignore::DeprecationWarning")
def test_compiled_code_is_not_traced():
    stock, ours = twins()
    with torch.compiler.set_stance("force_eager"):
        ours.forward = torch.compile(ours.forward, backend="eager")
        both(stock, ours, "the model has a compiled forward")
    stock, ours = twins()
    ours.probe = torch.jit.trace(nn.Tanh(), torch.ones(1))
    check_same(*(x.generate(**prompts(), **GREEDY) for x in (ours, stock)))
    assert entry.outcome_of(ours) == (False, "the stock loop, since probe is TorchScript")


@pytest.mark.slow
def test_a_model_that_rebuilds_itself_in_its_first_forward():
    stock = tiny("cpu", "big_bird", is_decoder=True).eval()
    both(stock, rl.kernelize(copy.deepcopy(stock)), "new layers")


@pytest.mark.long
def test_rotary_tables_that_change_with_the_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock = tiny(rope_parameters=rope, max_position_embeddings=18).eval()
    ours = rl.kernelize(copy.deepcopy(stock))
    both(stock, ours, **EVERYTHING)
    both(stock, ours, "near position 18", **EVERYTHING, max_new_tokens=15)
    stock = tiny(rope_parameters=rope, max_position_embeddings=18).eval()
    both(stock, rl.kernelize(copy.deepcopy(stock)), "near position 18", **prompts(length=25))


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_error_midway_leaves_the_model_usable(device, error):
    stock, ours = twins(device)

    class Failing(Streamer):
        def put(self, tokens):
            super().put(tokens)
            if len(self) == 4:
                raise error

    caches = transformers.DynamicCache(), transformers.DynamicCache()
    for model, kept in zip((ours, stock), caches, strict=True):
        with pytest.raises(error):
            model.generate(**prompts(device), **GREEDY, streamer=Failing(), past_key_values=kept)
    check_caches(*caches)
    assert "the fast loop" in outcome(ours)
    for _ in range(2):
        with pytest.raises(error):
            ours.generate(**prompts(device), **GREEDY, streamer=Failing())
        both(stock, ours)


def test_logits_with_nothing_to_draw(device):
    ours = twins(device)[1]
    ours.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        ours.generate(**prompts(device), do_sample=True, max_new_tokens=5)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_calls_from_several_threads(device, dtype):
    ours = twins(device, dtype=dtype)[1]

    def call(length):
        return ours.generate(**prompts(device, 2 + length % 2, length), **GREEDY).tolist()

    lengths = [5, 6, 7, 8] * 2
    expected = [*map(call, lengths[:4])] * 2
    entry.forget(ours)
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(call, lengths)] == expected


def test_any_mode_of_the_caller(device):
    stock, ours = twins(device)
    with torch.inference_mode():
        both(stock, ours)
    both(stock, ours)
    with torch.autocast(device, torch.bfloat16):
        output = ours.generate(**prompts(device), **GREEDY, **EVERYTHING)
        theirs = forced_logits(stock, output.sequences, prompts(device))
    assert "the fast loop" in outcome(ours)
    exact = forced_logits(stock, output.sequences, prompts(device))
    check_no_worse(torch.stack(output.logits), theirs, exact)


def test_nothing_of_a_call_or_of_the_model_is_kept(device):
    ours = twins(device)[1]
    gc.collect()
    gc.disable()
    try:
        output = ours.generate(**prompts(device), **GREEDY, **EVERYTHING)
        kept = [weakref.ref(x) for x in (output[cache_name()].layers[0].keys, ours.lm_head.weight)]
        del output
        assert kept[0]() is None
        del ours
        assert kept[1]() is None
    finally:
        gc.enable()


def test_weights_that_a_forward_makes_are_not_all_kept(monkeypatch):
    monkeypatch.setattr(tracing, "_LARGE", 64 * 64)
    models, made, alive = twins(), [], []

    def spy(v, g, dim, real=torch._weight_norm):
        alive.append(sum(x() is not None for x in made))
        made.append(weakref.ref(weight := real(v, g, dim)))
        return weight

    for model in models:
        for layer in model.model.layers:
            nn.utils.parametrizations.weight_norm(layer.self_attn.o_proj)
    monkeypatch.setattr(torch, "_weight_norm", spy)
    monkeypatch.setattr(tracing, "stranger_in", lambda *_: None)
    both(*models, **EVERYTHING)
    assert max(alive) == 0


@pytest.mark.gpu
def test_the_cache_is_free_after_the_call(monkeypatch):
    monkeypatch.setattr(loop, "LONGEST_TAIL", 256)
    ours = twins("cuda", dtype=torch.bfloat16)[1]
    ours.generate(**prompts("cuda", 64), **GREEDY)
    before = torch.cuda.memory_allocated()
    ours.generate(**prompts("cuda", 64, 900), do_sample=False, max_new_tokens=300)
    assert torch.cuda.memory_allocated() == before


def test_it_passes_for_the_method_and_goes_with_the_patch():
    stock, ours = twins()
    assert inspect.signature(ours.generate) == inspect.signature(stock.generate)
    assert ours.generate.__wrapped__ is stock.generate.__wrapped__
    assert ours.generate.__qualname__ == stock.generate.__qualname__
    both(stock, ours)
    both(stock, pickle.loads(pickle.dumps(ours)))
    both(stock, rl.kernelize(ours, exclude="LinearLoss"))
    both(stock, rl.kernelize(ours, exclude="Generate"), "it is excluded")
    kept = ours.generate
    assert vars(rl.restore(ours)).keys() == vars(stock).keys()
    check_same(kept(**prompts(), **GREEDY), stock.generate(**prompts(), **GREEDY))
    assert not rl.kernel_report(ours)


def with_lora(models, **options):
    peft = pytest.importorskip("peft")
    found = []
    for model in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, init_lora_weights=False, **options)
        found.append(peft.get_peft_model(model, config).eval())
    return found


def adapted(device, dtype):
    peft = pytest.importorskip("peft")
    models = with_lora(twins(device, dtype=dtype), target_modules="all-linear")
    for model in models:
        torch.manual_seed(1)
        model.add_adapter(
            "other", peft.LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False)
        )
    return [model.eval() for model in models]


@pytest.mark.long
def test_adapters_are_fused_and_switched(device):
    models = adapted(device, torch.float32)
    texts = [both(*models).tolist()]
    ((_, step),) = entry._state_of(models[1].get_base_model()).idle
    # On a GPU, float32 stays PyTorch's.
    assert device == "cuda" or not {"linear", "adapted", "matmul"} & {*step.operations}
    with models[0].disable_adapter(), models[1].disable_adapter():
        texts.append(both(*models).tolist())
    for active in ("other", ["other", "default"]):
        for model in models:
            model.base_model.set_adapter(active)
        texts.append(both(*models).tolist())
    for model in models:
        model.merge_adapter()
    assert both(*models).tolist() == texts[-1]
    assert len({str(x) for x in texts}) == 4


@pytest.mark.slow
def test_adapters_on_the_experts():
    """PEFT adds them to the weights for each forward, and has to get to take them off again."""
    targets = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    models = with_lora(twins(family="mixtral"), **targets)
    for _ in range(2):
        both(*models, **EVERYTHING)


@pytest.mark.slow
def test_what_a_model_keeps_from_a_trace_is_right():
    models = with_lora(twins(), target_modules=["v_proj"], use_dora=True)
    with pytest.importorskip("peft.helpers").DoraCaching():
        for _ in range(2):
            both(*models, **EVERYTHING)


@pytest.mark.long
def test_a_merged_adapter_that_is_disabled_leaves_the_weights_whole():
    models = adapted("cpu", torch.float32)
    for model in models:
        model.merge_adapter()
    with models[0].disable_adapter(), models[1].disable_adapter():
        both(*models, "has yet to unmerge")
        both(*models)
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("rows", [1, 20])
def test_adapters_in_16_bits(kernels, rows):
    check_each_step(*adapted(kernels, torch.bfloat16), prompts(kernels, rows))


@pytest.mark.long
def test_a_model_that_accelerate_has_prepared(device):
    accelerate = pytest.importorskip("accelerate")
    stock, ours = twins(device, dtype=torch.bfloat16)
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare(ours)
    accelerate.state.AcceleratorState._reset_state(True)
    check_each_step(stock, ours, prompts(device))


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt2", pytest.param("opt", marks=pytest.mark.slow)])
def test_a_text_may_reach_the_last_learned_position(device, family):
    stock = tiny("cpu", family, max_position_embeddings=15).eval().to(device)
    ours = rl.kernelize(copy.deepcopy(stock))
    new = both(stock, ours)[:, 7:]
    both(stock, ours, eos_token_id=new[:, -1].tolist(), max_new_tokens=50)
    embeds = stock.get_input_embeddings()(prompts(device)["input_ids"]).detach()
    end = {
        "eos_token_id": 9,
        "logits_processor": [transformers.ForcedEOSTokenLogitsProcessor(9, 9)],
    }
    entry.forget(ours)  # a first call is always as far ahead as it may be
    both(stock, ours, input_ids=None, inputs_embeds=embeds, **end, max_new_tokens=50)


@pytest.mark.long
@pytest.mark.parametrize("warm_up", ["before a capture", "a rehearsal"])
def test_a_warm_up_does_not_go_on_from_the_last_calls_position(monkeypatch, warm_up):
    stock = tiny("cpu", "opt", max_position_embeddings=15).eval()
    ours = rl.kernelize(copy.deepcopy(stock))
    both(stock, ours)
    ((_, step),) = entry._state_of(ours).idle
    if warm_up == "a rehearsal":
        monkeypatch.setattr(step, "_has_table", True)
        monkeypatch.setattr(step, "_compute_aside", lambda: None)
        step.rehearse()
        assert not step.cache.counts.any()
        return
    step.can_capture = True
    monkeypatch.setattr(step, "_captured", lambda: None)
    both(stock, ours)


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_runs_as_it_is(monkeypatch):
    stock, ours = twins("cuda")
    advance = entry.Step._advance
    monkeypatch.setattr(entry.Step, "_advance", lambda x: (x.tokens.sum().item(), advance(x)))
    both(stock, ours, "no CUDA graph")
    assert torch.rand(9, device="cuda").unique().numel() == 9
    monkeypatch.undo()
    both(stock, rl.kernelize(ours), "one CUDA graph")
    torch.cuda.empty_cache()
