"""In training, padding is skipped where that changes nothing that is trained on."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ridgeline as rl
from ridgeline.errors import UnsupportedError
from ridgeline.recipes import padding
from tests.support.attending import EXPERTS, FAMILIES, compare, model_of, padded, trained
from tests.support.twins import DTYPES, check_alike, gradients, run, untouched

LENGTH = 96
SPANS = {
    "right": [(0, 96), (0, 5), (0, 40), (0, 21)],
    "left": [(0, 96), (91, 96), (56, 96), (96, 96)],
    "both": [(7, 30), (50, 90), (0, 3), (60, 61)],
}


def batch_of(device, side="right"):
    return padded(device, SPANS[side], LENGTH)


def on_real_tokens(model, given):
    found = trained(model, given)
    assert found["logits"].isfinite().all()
    return found | {"logits": found["logits"][given["attention_mask"].bool()]}


def check(model, given):
    compare(lambda model, kernelize: on_real_tokens(kernelize(model), given), model)


def rows_of(calls):
    """The length of the one row, for each call that had one."""
    return [shape[0] for shape, options in calls if options["offsets"] is not None]


QUICK = [("llama", "left"), ("gemma3", "both"), ("gpt_oss", "right")]
EVERY = [
    (name, side) for name in FAMILIES for side in SPANS if side == "right" or "eager" not in name
]
EVERY += [(name, "right") for name in ("qwen2", "qwen3", "phi3", "olmo2", "gemma")]


@pytest.mark.parametrize(
    ("name", "side"), [x if x in QUICK else pytest.param(*x, marks=pytest.mark.long) for x in EVERY]
)
def test_the_loss_the_gradients_and_the_real_tokens_are_stocks(device, name, side, calls):
    check(model_of(device, name), batch_of(device, side))
    assert rows_of(calls) == [128 if side == "both" else 256] * 2


def test_padding_with_a_label_is_computed(device, calls):
    given = batch_of(device, "both")
    given["labels"][0, [2, 45]] = given["labels"][2, 70] = 9
    check(model_of(device, "mistral"), given)
    assert rows_of(calls) == [256] * 2


@pytest.mark.long
@pytest.mark.parametrize("extra", ["positions", "embeddings", "shifted", "ignored", "experts"])
def test_other_arguments(device, extra, calls):
    given, model = batch_of(device, "left"), model_of(device)
    if extra == "positions":
        given["position_ids"] = (given["attention_mask"].cumsum(1) * 2).clamp(min=1)
    if extra == "embeddings":
        given["inputs_embeds"] = model.get_input_embeddings()(given.pop("input_ids")).detach()
    if extra == "shifted":
        given |= {"shift_labels": given["labels"], "labels": given["input_ids"]}
    if extra == "ignored":
        given |= {"labels": given["labels"].clamp(min=0), "ignore_index": 0}
        given["num_items_in_batch"] = torch.tensor(50, device=device)
    if extra == "experts":
        model = model_of(device, "mixtral", **EXPERTS)

    def scenario(model, kernelize):
        cast = {name: x.to(model.dtype) for name, x in given.items() if name == "inputs_embeds"}
        return on_real_tokens(kernelize(model), given | cast)

    compare(scenario, model)
    assert rows_of(calls) == [256] * 2


@pytest.mark.long
def test_rotary_tables_that_follow_the_length(device, calls):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = model_of(device, rope_parameters=rope, max_position_embeddings=16)
    check(model, padded(device, [(0, 30), (0, 5), (0, 40), (0, 21)], LENGTH))
    assert rows_of(calls) == [128] * 2


@pytest.mark.parametrize("is_reentrant", [False, pytest.param(True, marks=pytest.mark.long)])
def test_checkpointing_which_turns_the_cache_off(device, is_reentrant, calls):
    def scenario(model, kernelize):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return on_real_tokens(kernelize(model), batch_of(device) | {"use_cache": None})

    compare(scenario, model_of(device))
    assert rows_of(calls) == [256] * 4


@pytest.mark.long
def test_lora_under_autocast(device, calls):
    peft = pytest.importorskip("peft")

    def scenario(model, kernelize, is_on=True):
        with torch.autocast(device, torch.bfloat16, enabled=is_on):
            loss = kernelize(model)(**batch_of(device)).loss
        loss.backward()
        return gradients(model)

    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model_of(device), config)
    exact = scenario(copy.deepcopy(model), untouched, False)
    check_alike(run(scenario, model, rl.kernelize), run(scenario, model, untouched), exact)
    assert rows_of(calls) == [256] * 2


class Then(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner(x))


class Keeping(Then):
    def forward(self, x):
        self.kept = x
        return self.inner(x)


CHANGES = {
    "pointwise": lambda x: x.sigmoid() * x[..., :1] + x.softmax(-1).mean(-1, keepdim=True),
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "mean of the batch": lambda x: x - x.mean(0),
    "softmax": lambda x: x.transpose(1, 2).softmax(-1).transpose(1, 2),
    "shift": lambda x: x + 0 * x.roll(1, 1),
    "length": lambda x: x / x.shape[1],
    "long only": lambda x: x * 2 if x.shape[1] > 200 else x,
    "cut": lambda x: torch.cat([x[:, :100], 2 * x[:, 100:]], 1),
    "scrambled": lambda x: x.transpose(1, 2).reshape(x.shape),
    "position": lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None],
    "dropout": nn.Dropout(0.1),
    "kept": None,
}


@pytest.mark.parametrize(
    "change", [pytest.param(x, marks=[pytest.mark.long] * (i > 3)) for i, x in enumerate(CHANGES)]
)
def test_a_layer_that_is_changed_later_is_proved_again(change, calls):
    model, given = model_of("cpu", num_hidden_layers=1), batch_of("cpu")
    rl.kernelize(model, check=False)(**given)
    layer = model.model.layers[0]
    layer.mlp = (Keeping if change == "kept" else Then)(layer.mlp, CHANGES[change])
    model(**given)
    assert rows_of(calls) == [256] * (2 if change == "pointwise" else 1)
    assert ("padding is computed" in str(rl.kernel_report(model))) == (change != "pointwise")


CAUSES = {
    "cache": {"use_cache": None},
    "hidden states": {"output_hidden_states": True},
    "all labels": {},
    "hook": {},
    "evaluation": {},
    "attention excluded": {},
    "excluded": {},
}


@pytest.mark.parametrize(
    "cause",
    [x if x in ("cache", "hook") else pytest.param(x, marks=pytest.mark.long) for x in CAUSES],
)
def test_padding_that_can_be_seen_has_stocks_values(device, cause, calls):
    given = batch_of(device) | CAUSES[cause]
    given["labels"] = given["input_ids" if cause == "all labels" else "labels"]
    exclude = {"excluded": "Padding", "attention excluded": "*.1.self_attn"}.get(cause, ())

    def scenario(model, kernelize):
        if kernelize is not untouched:
            kernelize(model, exclude=exclude)
        if cause == "hook":
            model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
        return trained(model.train(cause != "evaluation"), given)

    compare(scenario, model_of(device))
    assert len(rows_of(calls)) == (cause == "attention excluded")  # one try, up to that layer


@pytest.mark.slow
def test_a_hook_that_follows_an_adapter_sees_the_whole_batch(calls):
    peft = pytest.importorskip("peft")

    def scenario(model, kernelize):
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        tuned = kernelize(peft.get_peft_model(model, lora))
        model.model.norm.register_forward_hook(lambda _, __, y: y - y[:, :1])
        return trained(tuned, batch_of("cpu"))

    compare(scenario, model_of("cpu"))
    assert rows_of(calls) == []


def test_a_second_loss_on_the_logits(device, calls):
    given = batch_of(device)

    def scenario(model, kernelize, weights=given["attention_mask"]):
        output = kernelize(model)(**given)
        (output.loss + (output.logits.float().square().mean(-1) * weights).mean()).backward()
        return gradients(model)

    compare(scenario, model := model_of(device))
    assert rows_of(calls) == [256] * 2
    with pytest.raises(UnsupportedError, match=r'padded positions.*exclude="Padding"'):
        scenario(model.to(DTYPES[device]), rl.kernelize, 1)


def test_a_checkpoint_around_a_model_that_turns_out_to_need_its_padding(device, calls):
    def scenario(model, kernelize):
        given = batch_of(device, "left")
        checkpoint(kernelize(model), **given, use_reentrant=False).loss.backward()
        return gradients(model)

    compare(scenario, model_of(device, "llama eager"))


@pytest.mark.long
def test_batched_gradients(device, calls):
    def scenario(model, kernelize, reads_padding=False):
        output, weight = kernelize(model)(**batch_of(device)), model.model.norm.weight
        loss = output.loss + (output.logits.mean() if reads_padding else 0)
        factors = torch.tensor([1.0, -2.0], device=device)
        return {"norm": torch.autograd.grad(loss, weight, factors, is_grads_batched=True)[0]}

    compare(scenario, model := model_of(device))
    assert rows_of(calls) == [256] * 2
    assert scenario(model, rl.kernelize, True)["norm"].isnan().all()


class Predicting(nn.Module):
    """The loss pairs these hidden states with those labels."""

    def __init__(self, model, states, labels):
        super().__init__()
        self.body, self.head, self.states, self.labels = model.model, model.lm_head, states, labels

    def forward(self, labels, input_ids, attention_mask, use_cache):
        hidden = self.body(
            input_ids, attention_mask=attention_mask, position_ids=None, use_cache=use_cache
        ).last_hidden_state
        logits = self.head(hidden[:, self.states[0] : self.states[1]]).flatten(0, 1).float()
        targets = labels[:, self.labels[0] : self.labels[1]].flatten()
        return nn.functional.cross_entropy(logits, targets)


@pytest.mark.parametrize(
    ("side", "states", "labels"), [("left", (0, -2), (2, None)), ("right", (1, None), (0, -1))]
)
def test_a_loss_with_another_shift(device, side, states, labels, calls):
    def scenario(model, kernelize):
        loss = kernelize(Predicting(model, states, labels))(**batch_of(device, side))
        loss.backward()
        return {"loss": loss.detach(), **gradients(model)}

    compare(scenario, model_of(device))
    assert rows_of(calls) == [256] * 2


def test_a_second_loss_on_each_real_tokens_prediction(device, calls):
    given = batch_of(device, "left")
    given["labels"][:, :-3] = -100

    def scenario(model, kernelize):
        output = kernelize(model)(**given)
        each = output.logits[:, :-1].float().square().mean(-1)
        (output.loss + (each * given["attention_mask"][:, 1:]).mean()).backward()
        return gradients(model)

    compare(scenario, model_of(device))
    assert rows_of(calls) == [256] * 2


@pytest.fixture
def varying(monkeypatch):
    """Every shape is a new one, and a CPU counts as a GPU that waits for the host."""
    monkeypatch.setattr(padding, "is_small", lambda *_: True)
    monkeypatch.setattr(padding, "_PLAIN_SHAPES", 0)


def unmasked(device, length=21):
    given = padded(device, [(0, length)] * 3, length)
    del given["attention_mask"]
    return given


def check_whole(model, given):
    compare(lambda model, kernelize: trained(kernelize(model), given), model)


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma3", marks=pytest.mark.long)])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_small_batch_of_a_new_shape_keeps_all_its_tokens(device, name, has_mask, calls, varying):
    given = padded(device, [(0, 21), (0, 4), (0, 17)], 21) if has_mask else unmasked(device)
    check_whole(model_of(device, name), given)
    assert rows_of(calls) == [128] * 2


def test_the_first_shapes_stay_as_they_are(device, calls, varying, monkeypatch):
    monkeypatch.setattr(padding, "_PLAIN_SHAPES", 2)
    model, rows = rl.kernelize(model_of(device).to(DTYPES[device])), []
    for length in 20, 21, 22, 20, 50, 21:
        calls.clear()
        model(**unmasked(device, length)).loss.backward()
        rows.append(rows_of(calls)[:1])
    assert rows == [[], [], [128], [], [256], []]


def test_positions_with_no_mask_still_part_sequences(device, varying):
    given = unmasked(device)
    given["position_ids"] = torch.arange(21, device=device).repeat(3, 1) % 8
    check_whole(model_of(device), given)


def test_deterministic_runs_do_not_depend_on_earlier_shapes(calls, varying):
    model = rl.kernelize(model_of("cpu"))
    torch.use_deterministic_algorithms(True)
    try:
        model(**unmasked("cpu")).loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not rows_of(calls)


@pytest.mark.parametrize("has_mask", [False, True])
def test_attention_that_is_causal_only_by_its_mask(device, has_mask, calls, varying):
    """With no padding transformers makes no mask, and the layer's own flag decides."""
    given = padded(device, [(0, 21)] * 3, 21) if has_mask else unmasked(device)
    check_whole(model_of(device, "gemma", use_bidirectional_attention=True), given)


class DoubledWithNoMask(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden_states, attention_mask, **kwargs):
        if attention_mask is None:
            hidden_states = 2 * hidden_states
        return self.inner(hidden_states, attention_mask=attention_mask, **kwargs)


def test_a_layer_that_does_something_else_with_no_mask(device, calls, varying):
    model = model_of(device)
    model.model.layers[1].self_attn = DoubledWithNoMask(model.model.layers[1].self_attn)
    check_whole(model, unmasked(device))


def test_a_checkpoint_repeats_its_row_after_another_batch_met_an_obstacle(device, calls):
    def scenario(model, kernelize):
        first = checkpoint(kernelize(model), **batch_of(device), use_reentrant=False)
        (first.loss + model(**batch_of(device, "left")).loss).backward()
        return gradients(model)

    compare(scenario, model_of(device, "llama eager"))


def test_a_hook_that_goes_before_a_checkpoint_runs_the_model_again(device, calls, varying):
    def scenario(model, kernelize):
        with kernelize(model).model.norm.register_forward_hook(lambda *_: None):
            loss = checkpoint(model, **unmasked(device), use_reentrant=False).loss
        loss.backward()
        return gradients(model)

    compare(scenario, model_of(device))
